"""The product of two operands, by the kernel that the card has for their scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.backends.local.operand import Operand, factors, spread
from megatron_ext.parallel.operators import operator
from megatron_ext.runtime import device as devices
from megatron_ext.runtime import host_matmul

HOPPER, BLACKWELL = 9, 10
# Blackwell has a scale for so many values of a row, and reads the scales in tiles of so many rows and columns.
MX_BLOCK, TILE_ROWS, TILE_COLUMNS = 32, 128, 4


@torch.compiler.assume_constant_result
def generation(device: torch.device) -> int:
    return devices.generation(device)


def matmul(a: Operand, b: Operand, dtype: torch.dtype, out: Tensor | None = None, fast: bool = False) -> Tensor:
    """`a @ b.T`. A CPU multiplies the same FP8 values in fp32. If `fast`, whole matrices in FP8 sum in fewer bits."""
    if a.scale is None or b.scale is None:
        return host_matmul.product(a.values, b.values) if out is None else torch.mm(a.values, b.values.T, out=out)
    if not devices.is_gpu(a.values.device):
        if a.has_blocks:
            product = _widened(a.values, a.scale) @ _widened(b.values, b.scale).T
        else:
            product = a.values.float() @ b.values.float().T * (a.scale * b.scale)
        return product.to(dtype) if out is None else out.copy_(product)
    if not a.has_blocks:  # the public `F.scaled_mm` cannot write into a part of a larger tensor, as the overlap needs
        into = {} if out is None else {"out": out}
        return torch._scaled_mm(a.values, b.values.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=fast, **into)
    arranged = _for_hopper if generation(a.values.device) == HOPPER else for_blackwell
    operands = a.values, arranged(a.values, a.scale), b.values, arranged(b.values, b.scale)
    return block_matmul(*operands, dtype) if out is None else _multiply_blocks(*operands, out)


def _widened(values: Tensor, scale: Tensor) -> Tensor:
    return values.float() * spread(factors(scale), *values.shape)


def _padded(scale: Tensor, rows: int, columns: int) -> Tensor:
    """To multiples of those."""
    below, beside = -scale.shape[-2] % rows, -scale.shape[-1] % columns
    return F.pad(scale, (0, beside, 0, below)) if below or beside else scale


def _for_hopper(values: Tensor, scale: Tensor) -> Tensor:
    """cuBLAS reads the scales of runs column by column, and those of squares in rows of a multiple of 16 bytes."""
    return (factors(scale).t() if len(scale) == len(values) else _padded(factors(scale), 1, 4)).contiguous()


def for_blackwell(values: Tensor, scale: Tensor) -> Tensor:
    """[..., tiles down, tiles across, 512]. In a tile, the scales of rows that lie 32 apart follow each other.

    Since all scales of blocks are powers of two, any recipe's can be spelled out as MXFP8's.
    """
    scale = _padded(spread(scale, values.shape[-2], values.shape[-1] // MX_BLOCK), TILE_ROWS, TILE_COLUMNS)
    *experts, rows, columns = scale.shape
    down, across = rows // TILE_ROWS, columns // TILE_COLUMNS
    tiles = scale.reshape(*experts, down, 4, 32, across, TILE_COLUMNS).transpose(-2, -4)
    return tiles.contiguous().view(*experts, down, across, TILE_ROWS * TILE_COLUMNS)


def _multiply_blocks(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Tensor) -> Tensor:
    if not a_scale.is_floating_point():
        a_scale, b_scale = (scale.view(-1).view(torch.float8_e8m0fnu) for scale in (a_scale, b_scale))
        return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=out.dtype, out=out)
    runs, squares = F.ScalingType.BlockWise1x128.value, F.ScalingType.BlockWise128x128.value
    of_b = runs if b_scale.numel() * 128 == b.numel() else squares
    return torch._scaled_mm_v2(a, b.T, [a_scale.T], [runs], [], [b_scale.T], [of_b], [], None, out.dtype, out=out)


@operator(lambda a, a_scale, b, b_scale, dtype: a.new_empty(len(a), len(b), dtype=dtype))
def block_matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """An operator, so that the compiler leaves the scales as they lie, and never meets their type."""
    return _multiply_blocks(a, a_scale, b, b_scale, a.new_empty(len(a), len(b), dtype=dtype))
