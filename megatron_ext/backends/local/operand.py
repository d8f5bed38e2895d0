"""One side of a matmul: a matrix as it is, or rounded to FP8 with one scale for the whole of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ext.runtime import device as devices

# For each --fp8-format: the type of activations and weights, and that of gradients.
FP8_TYPES = {
    "e4m3": (torch.float8_e4m3fn, torch.float8_e4m3fn),
    "hybrid": (torch.float8_e4m3fn, torch.float8_e5m2),
}
# A matrix of zeros still needs a scale whose inverse is finite.
_LEAST_MAXIMUM = 1e-30


class Operand(NamedTuple):
    values: Tensor
    # In FP8, what the values are multiplied by.
    scale: Tensor | None = None

    def transposed(self) -> "Operand":
        """FP8 kernels read both sides along the summed axis, so there this is a copy."""
        # Not `.T`, which torch 2.13 compiles into the forward pass. It then recomputes the values in the backward one.
        return Operand(self.values.t() if self.scale is None else self.values.t().contiguous(), self.scale)


def scale_for(maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """The one that puts the largest magnitude at the end of the type's range."""
    return maximum.float().clamp(min=_LEAST_MAXIMUM) / torch.finfo(dtype).max


def rounded(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Operand:
    return Operand((x.float() / scale).to(dtype), scale)


def matmul(a: Operand, b: Operand, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """`a @ b.T`. A CPU multiplies the same FP8 values in fp32."""
    if a.scale is None or b.scale is None:
        return a.values @ b.values.T if out is None else torch.mm(a.values, b.values.T, out=out)
    if not devices.is_gpu(a.values.device):
        product = a.values.float() @ b.values.float().T * (a.scale * b.scale)
        return product.to(dtype) if out is None else out.copy_(product)
    if out is None:  # the public `F.scaled_mm` cannot write into a part of a larger tensor, as the overlap needs
        return torch._scaled_mm(a.values, b.values.T, a.scale, b.scale, out_dtype=dtype)
    return torch._scaled_mm(a.values, b.values.T, a.scale, b.scale, out_dtype=dtype, out=out)
