"""The three matmuls of a linear layer, or of a rank's experts, in FP8, each held to its own rounding.

The reference rounds the same operands to FP8 and multiplies them in fp64. What remains is the result's rounding to
bf16, which is a tenth of what FP8 itself changes. No whole run can be compared so closely.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.mcore.loading import import_megatron

# Rounding to bf16 gives 1.7e-3, and TP rounds each rank's share before it adds them.
TOLERANCE = 5e-3
TOKENS, INPUTS, OUTPUTS = 256, 768, 256
# The rows of each expert.
COUNTS = (3, 0, 130, 123, 0)
# A prime over a power of 2. Scaled by that, no value of bf16 falls halfway between two of FP8.
_LARGEST = 251 / 32
_E4M3 = torch.float8_e4m3fn
# By recipe: the values of a row that share a scale, and the rows of a weight that do.
_BLOCKS = {"blockwise": (128, 128), "mxfp8": (32, 1)}


class Products(NamedTuple):
    output: Tensor
    input_gradient: Tensor
    weight_gradient: Tensor


def operands(device: str, recipe: str = "tensorwise", experts: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """The input, the weight and the output's gradient. Each, and each half of the tokens, has a scale of its own.

    Where blocks or experts have scales, those differ from their neighbours' too.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int, columns: int, size: float | Tensor) -> Tensor:
        values = (3 * torch.randn(rows, columns, generator=generator)).clamp(-_LARGEST, _LARGEST)
        if recipe in _BLOCKS or experts > 1:
            for height, width in ((1, 32), (32, 1), (128, 128), (128, columns)):
                powers = torch.randint(3, (rows // height, columns // width), generator=generator)
                values /= 2.0 ** powers.repeat_interleave(height, 0).repeat_interleave(width, 1)
        return (values * size).to(device, torch.bfloat16)

    by_token = torch.tensor([1, 1 / 2]).repeat_interleave(TOKENS // 2)[:, None]
    x, weight = draw(TOKENS, INPUTS, by_token), draw(experts * OUTPUTS, INPUTS, 2**-6)
    return x, weight, draw(TOKENS, OUTPUTS, by_token * 2**-12)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    scale = x.double().abs().max() / torch.finfo(dtype).max
    return (x.double() / scale).to(dtype).double() * scale


def _by_powers_of_two(x: Tensor, height: int, width: int) -> Tensor:
    if not x.numel():
        return x.double()
    maxima = F.max_pool2d(x.double().abs()[None], (height, width), ceil_mode=True)[0]
    scales = (maxima / torch.finfo(_E4M3).max).log2().ceil().exp2()
    scales = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(x), : x.shape[1]]
    return (x.double() / scales).to(_E4M3).double() * scales


def _products(x: Tensor, weight: Tensor, grad: Tensor, recipe: str) -> Products:
    def product(a: Tensor, b: Tensor, is_weight: bool) -> Tensor:
        if recipe not in _BLOCKS:
            return _by_powers_of_two(a, *a.shape) @ _by_powers_of_two(b, *b.shape).T
        width, height = _BLOCKS[recipe]
        return _by_powers_of_two(a, 1, width) @ _by_powers_of_two(b, height if is_weight else 1, width).T

    return Products(product(x, weight, True), product(grad, weight.T, True), product(grad.T, x.T, False))


def expected(recipe: str = "tensorwise") -> Products:
    """By --fp8-format hybrid."""
    if recipe in _BLOCKS:
        return _products(*operands("cpu", recipe), recipe)
    x, weight, grad = map(_rounded, operands("cpu"), (_E4M3, _E4M3, torch.float8_e5m2))
    return Products(x @ weight.T, grad @ weight, grad.T @ x)


def expected_of_experts(recipe: str) -> Products:
    x, weight, grad = operands("cpu", recipe, len(COUNTS))
    experts = zip(x.split(COUNTS), weight.split(OUTPUTS), grad.split(COUNTS), strict=True)
    return Products(*map(torch.cat, zip(*(_products(*expert, recipe) for expert in experts), strict=True)))


def errors(products: Products, reference: Products) -> dict[str, float]:
    """The norm of each difference over the reference's."""
    ratios = (
        float((ours.detach().cpu().double() - theirs).norm() / theirs.norm())
        for ours, theirs in zip(products, reference, strict=True)
    )
    return {
        name: math.inf if math.isnan(ratio) else ratio for name, ratio in zip(Products._fields, ratios, strict=True)
    }


def ours(device: str, recipe: str, compiles: bool) -> dict[str, float]:
    """The errors of a dense layer and of experts."""
    import_megatron(on_gpu=device != "cpu")
    from megatron_ext.backends.local.grouped_fp8 import grouped_fp8, padded_rows
    from megatron_ext.backends.local.linear import LinearForm, linear

    form = LinearForm(ranks=1, splits_inputs=False, sequence_parallel=False, fp8="hybrid", recipe=recipe)
    counts = torch.tensor(COUNTS, device=device)

    def dense(x: Tensor, weight: Tensor) -> Tensor:
        return linear(x, weight, None, form)

    def experts(x: Tensor, weight: Tensor) -> Tensor:
        layout = padded_rows(counts, counts if device == "cpu" else None, len(x), recipe)
        return layout.unpadded(grouped_fp8(layout.padded(x), weight.view(-1, OUTPUTS, INPUTS), layout, None))

    found: dict[str, float] = {}
    for layer, count, reference in ((dense, 1, expected), (experts, len(COUNTS), expected_of_experts)):
        x, weight, grad = operands(device, recipe, count)
        output = torch.compile(layer, disable=not compiles)(x.requires_grad_(), weight.requires_grad_())
        products = Products(output, *torch.autograd.grad(output, (x, weight), grad))
        found |= {f"{recipe}_{layer.__name__}_{name}": x for name, x in errors(products, reference(recipe)).items()}
    return found


def ours_in_each_recipe() -> dict[str, float]:
    """Those that the card has. Compiled, as in a block."""
    from megatron_ext.runtime.device import compute_capability
    from megatron_ext.validation.kernels import FP8_CARDS

    recipes = [recipe for recipe, (least, _) in FP8_CARDS.items() if compute_capability(torch.device("cuda")) >= least]
    return {name: error for recipe in recipes for name, error in ours("cuda", recipe, compiles=True).items()}


def transformer_engines() -> dict[str, float]:
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    x, weight, grad = operands("cuda")
    layer = te.Linear(INPUTS, OUTPUTS, bias=False, params_dtype=weight.dtype)
    layer.weight.detach().copy_(weight)
    with te.autocast(recipe=Float8CurrentScaling()):
        output = layer(x.requires_grad_())
    return errors(Products(output, *torch.autograd.grad(output, (x, layer.weight), grad)), expected())
