"""Our linear layer, with its three matmuls and their collectives."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.architecture import Split, Weight
from megatron_ext.backends.local import overlap
from megatron_ext.backends.local.operand import FP8_TYPES, Operand, matmul, rounded, scale_for
from megatron_ext.config.schema import Config
from megatron_ext.parallel.collectives import gather_tokens, max_over_ranks, scatter_tokens, sum_partials
from megatron_ext.parallel.groups import name_of


class LinearForm(NamedTuple):
    """How a layer's three matmuls run."""

    # 1 for a weight that TP does not split.
    ranks: int
    splits_inputs: bool
    sequence_parallel: bool
    group: str = ""
    overlaps: bool = False
    # A key of `FP8_TYPES`, or none.
    fp8: str = ""
    accumulates: bool = False


class Linear(nn.Module):
    """With its outputs split it takes the residual stream, and with its inputs split it gives that."""

    def __init__(self, weight: Weight, bias: bool, config: Config, tp: dist.ProcessGroup) -> None:
        super().__init__()
        parallel, fp8 = config.parallel, config.precision.fp8_format
        self.weight = nn.Parameter(torch.empty(weight.local_shape(parallel.tp)))
        self.bias = nn.Parameter(torch.empty(len(self.weight))) if bias else None
        ranks = 1 if weight.split is Split.NONE else parallel.tp
        sequence_parallel = parallel.sequence_parallel and ranks > 1
        overlaps = sequence_parallel and parallel.tp_comm_overlap
        self._evaluating = LinearForm(
            ranks, weight.split is Split.INPUTS, sequence_parallel, name_of(tp, "tp"), overlaps
        )
        self.form = self._evaluating._replace(fp8=fp8)

    def accumulate(self) -> None:
        """Call it once the weight is registered in `accumulation`. An FP8 matmul cannot add to its result."""
        self.form = self.form._replace(accumulates=not self.form.fp8)

    def forward(self, x: Tensor) -> Tensor:
        """Evaluation leaves FP8 out, so that it measures the weights that an export has, alike on any layout."""
        return linear(x, self.weight, self.bias, self.form if self.training else self._evaluating)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, form: LinearForm) -> Tensor:
    if form.ranks == 1 and not form.fp8 and not (form.accumulates and x.requires_grad):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    a = _operand(rows.detach(), form, is_gathered=not form.splits_inputs)
    b = _operand(weight.detach(), form)
    link = _Backward.apply(rows, weight, *a, b.scale, form)
    if form.ranks == 1 and not form.fp8 and bias is not None:
        output = _Forward.apply(link, bias, *a, *b, form)
    else:
        output = _Forward.apply(link, None, *a, *b, form)
        output = output if bias is None else output + bias
    return output.view(-1, *x.shape[1:-1], len(weight))


def _operand(x: Tensor, form: LinearForm, is_gathered: bool = False, is_gradient: bool = False) -> Operand:
    """Rows that sequence parallelism gathers travel in FP8, so all ranks give them one scale."""
    if not form.fp8:
        return Operand(x)
    of_values, of_gradients = FP8_TYPES[form.fp8]
    dtype, maximum = of_gradients if is_gradient else of_values, x.abs().amax().float()
    if is_gathered and form.sequence_parallel:
        maximum = max_over_ranks(maximum, form.group)
    return rounded(x, scale_for(maximum, dtype), dtype)


def _gather_and_multiply(a: Operand, b: Operand, dtype: torch.dtype, form: LinearForm) -> tuple[Tensor, Operand]:
    """The product for all tokens, and all tokens' rows of `a`."""
    if form.overlaps:
        product, whole = overlap.gather_matmul(*a, *b, dtype, form.group)
        return product, Operand(whole, a.scale)
    if form.sequence_parallel:
        a = Operand(gather_tokens(a.values, form.group), a.scale)
    return matmul(a, b, dtype), a


class _Forward(torch.autograd.Function):
    """The output, whose gradient it hands to `link`."""

    @staticmethod
    def forward(
        ctx: Any, link: Tensor, bias: Tensor | None, x: Tensor, x_scale: Any, w: Tensor, w_scale: Any, form: LinearForm
    ) -> Tensor:
        a, b, ctx.has_bias = Operand(x, x_scale), Operand(w, w_scale), bias is not None
        if bias is not None:
            return torch.addmm(bias, x, w.T)
        if form.ranks == 1 or not form.splits_inputs:
            return _gather_and_multiply(a, b, link.dtype, form)[0]
        if form.overlaps:
            return overlap.matmul_scatter(*a, *b, link.dtype, form.group)
        return (scatter_tokens if form.sequence_parallel else sum_partials)(matmul(a, b, link.dtype), form.group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad.sum(0) if ctx.has_bias else None, None, None, None, None, None


class _Backward(torch.autograd.Function):
    """The gradients of the input and the weight. Its result has only the output's shape.

    It stands apart from `_Forward` so that it saves its tensors before the matmul runs. Recomputation stops at the
    last tensor saved, and so never repeats a matmul whose output nothing needs.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, x: Tensor, x_scale: Any, w_scale: Any, form: LinearForm
    ) -> Tensor:
        ctx.save_for_backward(weight, x, x_scale, w_scale)
        ctx.form, ctx.accumulates, count = form, form.accumulates and rows.requires_grad, len(rows)
        if form.sequence_parallel:
            count = count // form.ranks if form.splits_inputs else count * form.ranks
        return rows.new_empty_strided((count, len(weight)), (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, values, x_scale, w_scale = ctx.saved_tensors
        form, dtype, weight = ctx.form, grad.dtype, weight.detach()
        x, g = Operand(values, x_scale), _operand(grad.detach(), form, form.splits_inputs, is_gradient=True)
        # Rounded again and not kept, or ZeRO-3 would hold a copy of every layer.
        w = (rounded(weight, w_scale, values.dtype) if form.fp8 else Operand(weight)).transposed()
        splits_outputs, to_scatter = form.ranks > 1 and not form.splits_inputs, None
        if not splits_outputs:
            of_input, g = _gather_and_multiply(g, w, dtype, form)
        elif form.sequence_parallel:
            to_scatter, whole = overlap.matmul_beside_gather(*g, *w, dtype, values, form.group)
            of_input, x = grad.new_empty(values.shape), Operand(whole, x_scale)
        else:
            of_input = matmul(g, w, dtype)
        g, x = g.transposed(), x.transposed()
        if not (splits_outputs or ctx.accumulates):
            return of_input, matmul(g, x, dtype), None, None, None, None
        all_reduces = splits_outputs and not form.sequence_parallel
        of_weight = overlap.weight_gradient(
            weight, ctx.accumulates, *g, *x, of_input, all_reduces, to_scatter, form.group
        )
        return of_input, None if ctx.accumulates else of_weight, None, None, None, None
