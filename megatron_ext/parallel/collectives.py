"""The collectives of tensor parallelism, as operators that torch.compile traces without a graph break.

Each takes its group by `groups.name_of`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.mcore.public import mappings
from megatron_ext.parallel.groups import named
from megatron_ext.parallel.operators import operator


def sendable(x: Tensor) -> Tensor:
    """gloo knows no FP8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _all_reduced(x: Tensor, group: str, op: Any = dist.ReduceOp.SUM) -> Tensor:
    total = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, op, named(group))
    return total


@operator(lambda x, group: torch.empty_like(x))
def max_over_ranks(x: Tensor, group: str) -> Tensor:
    return _all_reduced(x, group, dist.ReduceOp.MAX)


@torch.library.custom_op("megatron_ext::sum", mutates_args=())
def sum_partials(partial: Tensor, group: str) -> Tensor:
    """Back to the residual stream, which all ranks then use alike."""
    return _all_reduced(partial, group)


@torch.library.custom_op("megatron_ext::scatter", mutates_args=())
def scatter_tokens(partial: Tensor, group: str) -> Tensor:
    """The sum over the ranks, for this rank's share of the tokens."""
    return mappings.reduce_scatter_to_sequence_parallel_region(partial.detach(), group=named(group))


@torch.library.custom_op("megatron_ext::gather", mutates_args=())
def gather_tokens(x: Tensor, group: str) -> Tensor:
    return mappings.gather_from_sequence_parallel_region(sendable(x.detach()), group=named(group)).view(x.dtype)


@torch.library.custom_op("megatron_ext::share", mutates_args=())
def sum_for_all(x: Tensor, group: str) -> Tensor:
    """A sum that each rank goes on to use in its own way, so that its gradient is summed too."""
    return _all_reduced(x, group)


@torch.library.custom_op("megatron_ext::copy", mutates_args=())
def copy_for_all(x: Tensor, group: str) -> Tensor:
    """A value that all ranks have, and that each goes on to use in its own way, so that its gradient is summed."""
    return x.clone()


@torch.library.custom_op("megatron_ext::gather_channels", mutates_args=())
def gather_channels(x: Tensor, group: str) -> Tensor:
    return mappings.all_gather_last_dim_from_tensor_parallel_region(x.detach(), group=named(group))


@torch.library.custom_op("megatron_ext::scatter_channels", mutates_args=())
def _scatter_channels(x: Tensor, group: str) -> Tensor:
    return mappings.reduce_scatter_last_dim_to_tensor_parallel_region(x.detach(), group=named(group)).contiguous()


def _remember_group(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group = inputs[1]


def describe(
    collective: Any,
    shape: Callable[[torch.Size, int], tuple[int, ...]],
    transpose: Callable[[Tensor, str], Tensor],
) -> None:
    """Tells the compiler the result's shape, from the input's and the ranks, and tells autograd its gradient."""
    collective.register_fake(lambda x, group: x.new_empty(shape(x.shape, named(group).size())))
    collective.register_autograd(lambda ctx, grad: (transpose(grad, ctx.group), None), setup_context=_remember_group)


describe(sum_partials, lambda shape, ranks: shape, lambda grad, group: grad)
describe(scatter_tokens, lambda shape, ranks: (shape[0] // ranks, *shape[1:]), gather_tokens)
describe(gather_tokens, lambda shape, ranks: (shape[0] * ranks, *shape[1:]), scatter_tokens)
describe(sum_for_all, lambda shape, ranks: shape, sum_for_all)
describe(copy_for_all, lambda shape, ranks: shape, sum_for_all)
describe(gather_channels, lambda shape, ranks: (*shape[:-1], shape[-1] * ranks), _scatter_channels)
describe(_scatter_channels, lambda shape, ranks: (*shape[:-1], shape[-1] // ranks), gather_channels)
