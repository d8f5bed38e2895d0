"""The recurrent layers' scan on a GPU, by fla-core's public functions. Their backward pass repeats the forward one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_ext.nn.mixers.chunked_scan import FORGOTTEN


def _for_kernels(inputs: Sequence[Tensor], corrects: bool) -> list[Tensor]:
    """A text's start is a decay that leaves nothing. Lists of lengths would have the host wait for the device."""
    query, key, value, log_decay, step = inputs
    log_decay = log_decay.clamp(min=FORGOTTEN)
    if corrects:
        return [query, key, value, log_decay, step]
    heads = value.shape[2] // key.shape[2]
    query, key = (x[:, :, :, None].expand(-1, -1, -1, heads, -1).flatten(2, 3) for x in (query, key))
    return [query, key, _times(value, step), log_decay]


def _times(x: Tensor, step: Tensor) -> Tensor:
    return torch.mul(x, step[..., None], out=x.new_empty(x.shape))


def _run(inputs: Sequence[Tensor], corrects: bool) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    return (chunk_gated_delta_rule if corrects else chunk_simple_gla)(*inputs, scale=1.0)[0]


def forward(inputs: Sequence[Tensor], corrects: bool) -> Tensor:
    with torch.no_grad():
        return _run(_for_kernels(inputs, corrects), corrects)


def backward(grad: Tensor, inputs: Sequence[Tensor], corrects: bool) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in _for_kernels(inputs, corrects)]
    with torch.enable_grad():
        gradients = list(torch.autograd.grad(_run(leaves, corrects), leaves, grad))
    if corrects:
        return gradients
    del leaves
    _, key, value, _, step = inputs
    of_query, of_key = (x.unflatten(2, (key.shape[2], -1)).sum(3) for x in gradients[:2])
    of_step = (gradients[2] * value).sum(-1, dtype=step.dtype)
    return [of_query, of_key, _times(gradients[2], step), gradients[3], of_step]
