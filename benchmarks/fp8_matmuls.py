"""A linear layer's three matmuls in FP8, each held to its own rounding.

The reference rounds the same operands to FP8 and multiplies them in fp64. What remains is the result's rounding to
bf16, which is a tenth of what FP8 itself changes. No whole run can be compared so closely.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ext.mcore.loading import import_megatron

# Rounding to bf16 gives 1.7e-3, and TP rounds each rank's share before it adds them.
TOLERANCE = 5e-3
TOKENS, INPUTS, OUTPUTS = 128, 256, 192
# A prime over a power of 2. Scaled by that, no value of bf16 falls halfway between two of FP8.
_LARGEST = 251 / 32


class Products(NamedTuple):
    output: Tensor
    input_gradient: Tensor
    weight_gradient: Tensor


def operands(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """The input, the weight and the output's gradient. Each, and each half of the tokens, has a scale of its own."""
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int, columns: int, size: float | Tensor) -> Tensor:
        values = (3 * torch.randn(rows, columns, generator=generator)).clamp(-_LARGEST, _LARGEST)
        return (values * size).to(device, torch.bfloat16)

    by_token = torch.tensor([1, 1 / 2]).repeat_interleave(TOKENS // 2)[:, None]
    return draw(TOKENS, INPUTS, by_token), draw(OUTPUTS, INPUTS, 2**-6), draw(TOKENS, OUTPUTS, by_token * 2**-12)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    scale = x.double().abs().max() / torch.finfo(dtype).max
    return (x.double() / scale).to(dtype).double() * scale


def expected() -> Products:
    """By --fp8-format hybrid."""
    types = torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2
    x, weight, grad = map(_rounded, operands("cpu"), types)
    return Products(x @ weight.T, grad @ weight, grad.T @ x)


def errors(products: Products, reference: Products) -> dict[str, float]:
    """The norm of each difference over the reference's."""
    ratios = (
        float((ours.detach().cpu().double() - theirs).norm() / theirs.norm())
        for ours, theirs in zip(products, reference, strict=True)
    )
    return {
        name: math.inf if math.isnan(ratio) else ratio for name, ratio in zip(Products._fields, ratios, strict=True)
    }


def ours(x: Tensor, weight: Tensor, grad: Tensor) -> Products:
    """Compiled, as in a block."""
    import_megatron(on_gpu=True)
    from megatron_ext.backends.local.linear import LinearForm, linear

    form = LinearForm(ranks=1, splits_inputs=False, sequence_parallel=False, fp8="hybrid")
    output = torch.compile(linear)(x.requires_grad_(), weight.requires_grad_(), None, form)
    return Products(output, *torch.autograd.grad(output, (x, weight), grad))


def transformer_engines(x: Tensor, weight: Tensor, grad: Tensor) -> Products:
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    layer = te.Linear(INPUTS, OUTPUTS, bias=False, params_dtype=weight.dtype)
    layer.weight.detach().copy_(weight)
    with te.autocast(recipe=Float8CurrentScaling()):
        output = layer(x.requires_grad_())
    return Products(output, *torch.autograd.grad(output, (x, layer.weight), grad))
