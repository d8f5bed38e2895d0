"""Weights that are published in FP8 or MXFP4, with their scales. They are imported in bf16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_ext.common.errors import InputError

# The values of the lower three bits of an E2M1 number. The fourth is its sign.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def from_fp8(name: str, weight: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    """A matrix has one scale, one for each row, or one for each block, of which the last may be cut short."""
    # Scales in bytes are powers of two.
    scales = torch.exp2(scales.float() - _EXPONENT_BIAS) if scales.dtype == torch.uint8 else scales.float()
    if weight.dim() == 2 and tuple(scales.shape) in ((), (1,), (1, 1), (len(weight),), (len(weight), 1)):
        return (weight.float() * scales.reshape(-1, 1)).bfloat16()
    if (
        weight.dim() != 2
        or not block
        or list(scales.shape) != [-(-n // m) for n, m in zip(weight.shape, block, strict=True)]
    ):
        raise InputError(
            f"{name} is {list(weight.shape)}, and its scales are {list(scales.shape)}, which does not suit the blocks "
            "in config.json's quantization_config; download the model again"
        )
    rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
    return (weight.float() * scales[rows][:, columns]).bfloat16()


def from_mxfp4(name: str, blocks: Tensor, exponents: Tensor) -> Tensor:
    """From [experts, outputs, blocks, bytes], two numbers to a byte, to [experts, inputs, outputs]. It is exact."""
    if blocks.dim() != 4 or blocks.shape[:3] != exponents.shape or {blocks.dtype, exponents.dtype} != {torch.uint8}:
        raise InputError(f"{name} and its scales are not MXFP4's blocks of bytes; download the model again")
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
    pairs = torch.cartesian_prod(values, values).flip(1)  # the lower half of a byte comes first
    result = torch.empty(*blocks.shape, 2, dtype=torch.bfloat16)
    for expert, packed, powers in zip(result, blocks, exponents, strict=True):
        expert.copy_(torch.ldexp(pairs[packed.int()], powers.int()[..., None, None] - _EXPONENT_BIAS))
    return result.flatten(2).mT
