"""The scan of a state through each sample, as one operator of a compiled graph. It keeps only its inputs."""

from typing import Any

import torch
from torch import Tensor

from megatron_ext.nn.mixers import chunked_scan, fused_scan
from megatron_ext.runtime.device import is_gpu


def _kernels(x: Tensor) -> Any:
    return fused_scan if is_gpu(x.device) else chunked_scan


@torch.library.custom_op("megatron_ext::scan", mutates_args=())
def scan(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, step: Tensor, corrects: bool) -> Tensor:
    """Queries and keys are [samples, tokens, groups, channels], and values [samples, tokens, heads, channels].

    `log_decay` and `step` are [samples, tokens, heads], in fp32. The state restarts where `log_decay` is -inf.
    `corrects` asks for the delta rule.
    """
    return _kernels(value).forward([x.detach() for x in (query, key, value, log_decay, step)], corrects)


@torch.library.custom_op("megatron_ext::scan_backward", mutates_args=())
def _backward(grad: Tensor, inputs: list[Tensor], corrects: bool) -> list[Tensor]:
    return _kernels(grad).backward(grad, [x.detach() for x in inputs], corrects)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.corrects = inputs[-1]


scan.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))
_backward.register_fake(lambda grad, inputs, corrects: [x.new_empty(x.shape) for x in inputs])
scan.register_autograd(
    lambda ctx, grad: (*_backward(grad, list(ctx.saved_tensors), ctx.corrects), None), setup_context=_remember
)
