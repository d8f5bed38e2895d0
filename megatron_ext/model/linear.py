"""Calls to megatron-core's parallel linear layers that torch.compile can trace without a graph break."""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, mappings
from torch import Tensor

from megatron_ext.runtime import patches


def column_product(layer: ColumnParallelLinear, x: Tensor) -> Tensor:
    """This rank's columns of the output, bias added, for all tokens."""
    if layer.output_size == layer.output_size_per_partition:
        return F.linear(x, layer.weight, layer.bias)
    output = _column(x, layer.weight, layer.sequence_parallel)
    return output if layer.bias is None else output + layer.bias


def row_sum(layer: RowParallelLinear, partial: Tensor) -> Tensor:
    """Sum the ranks' products with `layer.weight`, and add the bias."""
    if layer.input_size != layer.input_size_per_partition:
        partial = _sum(partial, layer.sequence_parallel)
    return partial if layer.bias is None else partial + layer.bias


def _tp() -> int:
    return parallel_state.get_tensor_model_parallel_world_size()


@torch.library.custom_op("megatron_ext::column", mutates_args=())
def _column(x: Tensor, weight: Tensor, split_sequence: bool) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    return patches.column_linear_forward(x.contiguous(), weight, split_sequence, group)


@torch.library.custom_op("megatron_ext::column_backward", mutates_args=())
def _column_backward(grad: Tensor, x: Tensor, weight: Tensor, split_sequence: bool) -> tuple[Tensor, Tensor]:
    group = parallel_state.get_tensor_model_parallel_group()
    return patches.column_linear_backward(grad.contiguous(), x.contiguous(), weight, split_sequence, group)


@torch.library.custom_op("megatron_ext::sum", mutates_args=())
def _sum(partial: Tensor, split_sequence: bool) -> Tensor:
    if split_sequence:
        return mappings.reduce_scatter_to_sequence_parallel_region(partial.detach())
    total = partial.detach().clone(memory_format=torch.contiguous_format)
    torch.distributed.all_reduce(total, group=parallel_state.get_tensor_model_parallel_group())
    return total


@torch.library.custom_op("megatron_ext::gather", mutates_args=())
def _gather(x: Tensor) -> Tensor:
    return mappings.gather_from_sequence_parallel_region(x.detach())


_column.register_fake(lambda x, w, split: x.new_empty(len(x) * (_tp() if split else 1), x.shape[1], len(w)))
_column_backward.register_fake(lambda grad, x, w, split: (x.new_empty(x.shape), w.new_empty(w.shape)))
_sum.register_fake(lambda x, split: x.new_empty(len(x) // (_tp() if split else 1), *x.shape[1:]))
_gather.register_fake(lambda x: x.new_empty(len(x) * _tp(), *x.shape[1:]))


def _remember(ctx: torch.autograd.function.FunctionCtx, inputs: tuple, output: Tensor) -> None:
    ctx.split = inputs[-1]  # type: ignore[attr-defined]
    if len(inputs) == 3:
        ctx.save_for_backward(*inputs[:2])


_column.register_autograd(
    lambda ctx, grad: (*_column_backward(grad, *ctx.saved_tensors, ctx.split), None), setup_context=_remember
)
_sum.register_autograd(lambda ctx, grad: (_gather(grad) if ctx.split else grad, None), setup_context=_remember)
