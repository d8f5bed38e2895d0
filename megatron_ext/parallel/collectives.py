"""The collectives of tensor parallelism, as operators that torch.compile traces without a graph break."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from megatron_ext.parallel.operators import operator


def tp_size() -> int:
    return parallel_state.get_tensor_model_parallel_world_size()


def sendable(x: Tensor) -> Tensor:
    """gloo knows no FP8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _all_reduced(x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
    total = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, op, parallel_state.get_tensor_model_parallel_group())
    return total


@operator(torch.empty_like)
def max_over_ranks(x: Tensor) -> Tensor:
    return _all_reduced(x, dist.ReduceOp.MAX)


@torch.library.custom_op("megatron_ext::sum", mutates_args=())
def sum_partials(partial: Tensor, split_sequence: bool) -> Tensor:
    """Back to the residual stream: the sum over the ranks, for all tokens or for this rank's share of them."""
    if split_sequence:
        return mappings.reduce_scatter_to_sequence_parallel_region(partial.detach())
    return _all_reduced(partial)


@torch.library.custom_op("megatron_ext::gather", mutates_args=())
def gather_tokens(x: Tensor) -> Tensor:
    return mappings.gather_from_sequence_parallel_region(sendable(x.detach())).view(x.dtype)


@torch.library.custom_op("megatron_ext::share", mutates_args=())
def sum_for_all(x: Tensor) -> Tensor:
    """A sum that each rank goes on to use in its own way, so that its gradient is summed too."""
    return _all_reduced(x)


@torch.library.custom_op("megatron_ext::sum_over_sample", mutates_args=())
def sum_over_sample(counts: Tensor) -> Tensor:
    """Over all the ranks that have tokens of the same samples. It has no gradient."""
    dist.all_reduce(total := counts.clone(), group=parallel_state.get_tensor_and_context_parallel_group())
    return total


@torch.library.custom_op("megatron_ext::copy", mutates_args=())
def copy_for_all(x: Tensor) -> Tensor:
    """A value that all ranks have, and that each goes on to use in its own way, so that its gradient is summed."""
    return x.clone()


@torch.library.custom_op("megatron_ext::gather_channels", mutates_args=())
def gather_channels(x: Tensor) -> Tensor:
    return mappings.all_gather_last_dim_from_tensor_parallel_region(x.detach())


@torch.library.custom_op("megatron_ext::scatter_channels", mutates_args=())
def _scatter_channels(x: Tensor) -> Tensor:
    return mappings.reduce_scatter_last_dim_to_tensor_parallel_region(x.detach()).contiguous()


sum_partials.register_fake(lambda x, split: x.new_empty(len(x) // (tp_size() if split else 1), *x.shape[1:]))
gather_tokens.register_fake(lambda x: x.new_empty(len(x) * tp_size(), *x.shape[1:]))
sum_for_all.register_fake(lambda x: x.new_empty(x.shape))
sum_over_sample.register_fake(lambda x: x.new_empty(x.shape))
copy_for_all.register_fake(lambda x: x.new_empty(x.shape))
gather_channels.register_fake(lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] * tp_size()))
_scatter_channels.register_fake(lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // tp_size()))


def _remember_split(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.split = inputs[1]


sum_partials.register_autograd(
    lambda ctx, grad: (gather_tokens(grad) if ctx.split else grad, None), setup_context=_remember_split
)
gather_tokens.register_autograd(lambda ctx, grad: sum_partials(grad, True))
sum_for_all.register_autograd(lambda ctx, grad: sum_for_all(grad))
copy_for_all.register_autograd(lambda ctx, grad: sum_for_all(grad))
gather_channels.register_autograd(lambda ctx, grad: _scatter_channels(grad))
