"""Transformer Engine's tensors on the host: plain ones, and those in FP8 by the `tensorwise` or `blockwise` recipe."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.dry_run.emulated_gpu import device

_FP8_TYPES = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}
# The `blockwise` recipe has a scale for so many elements of a row, or for so many of as many rows.
_BLOCK = 128


def _scale(maximum, quantizer, dtype):
    maximum = maximum.clamp(min=quantizer.amax_epsilon)
    scale = (torch.tensor(torch.finfo(dtype).max) / maximum).clamp(max=torch.finfo(torch.float32).max)
    if quantizer.force_pow_2_scales:
        scale = torch.ldexp(torch.ones_like(scale), scale.frexp().exponent - 1)
    return torch.where(maximum.isfinite() & (maximum > 0), scale, 1)


def _bytes(scaled, dtype):
    limit = torch.finfo(dtype).max
    return scaled.clamp(-limit, limit).to(dtype).view(torch.uint8)


def _spread(scales, height, like):
    """From a scale for each block, and any padding after them, to one for each element."""
    return scales.repeat_interleave(height, 0).repeat_interleave(_BLOCK, 1)[: like.shape[0], : like.shape[1]]


class Kernel:
    """The reads and writes of one call, under a name by which a race can be told."""

    def __init__(self, call):
        self.name = f"Transformer Engine's {call}"

    def require(self, condition, what):
        if not condition:
            device.fail(f"{self.name} has no values {what}")

    def read(self, tensor):
        return device.on_host(tensor, False, self.name)

    def read_dense(self, tensor):
        """For a kernel that is given an address and a shape, and no strides."""
        if not tensor.is_contiguous():
            device.fail(f"{self.name} would misread a tensor with the strides {tensor.stride()}")
        return self.read(tensor)

    def write(self, tensor, values):
        device.on_host(tensor, True, self.name).copy_(values.reshape(tensor.shape))

    def read_matrix(self, tensor, by_columns=False):
        """In fp32, with all axes but the last as one. A matmul that sums over rows reads the transposed FP8 copy."""
        if not hasattr(tensor, "_quantizer"):
            return self.read_dense(tensor).float().flatten(0, -2)
        if hasattr(tensor, "_is_2D_scaled"):
            return self._read_blocks(tensor, by_columns)
        self.require(hasattr(tensor, "_scale_inv"), f"for a {type(tensor).__name__}")
        # Blackwell multiplies in any layout, so it keeps no such copy.
        if tensor._data is None or (by_columns and tensor._transpose is not None):
            data = self.read_dense(tensor._transpose).flatten(1).T
        else:
            data = self.read_dense(tensor._data).flatten(0, -2)
        return data.view(_FP8_TYPES[tensor._fp8_dtype.name]).float() * self.read(tensor._scale_inv)

    def _read_blocks(self, tensor, by_columns):
        if by_columns:
            data, scales = self.read_dense(tensor._columnwise_data).flatten(1), tensor._columnwise_scale_inv
        else:
            data, scales = self.read_dense(tensor._rowwise_data).flatten(0, -2), tensor._rowwise_scale_inv
        scales, height = (self.read(scales), _BLOCK) if tensor._is_2D_scaled else (self.read(scales).T, 1)
        values = data.view(_FP8_TYPES[tensor._fp8_dtype.name]).float() * _spread(scales, height, data)
        return values.T if by_columns else values

    def write_in_fp8(self, tensor, values, quantizer):
        kind = type(quantizer).__name__
        self.require(kind in ("Float8CurrentScalingQuantizer", "Float8BlockQuantizer"), f"for a {kind}")
        if values.numel():
            write = self._write_blocks if kind == "Float8BlockQuantizer" else self._write_whole
            write(tensor, values.float().flatten(0, -2), quantizer, _FP8_TYPES[tensor._fp8_dtype.name])

    def _write_whole(self, tensor, values, quantizer, dtype):
        maximum = values.abs().amax()
        if quantizer.with_amax_reduction:
            self.write(shared := torch.empty((), dtype=torch.float32, device="cuda"), maximum)
            dist.all_reduce(shared, dist.ReduceOp.MAX, quantizer.amax_reduction_group)
            maximum = self.read(shared)
        scale = _scale(maximum, quantizer, dtype)
        data = _bytes(values * scale, dtype)
        self.write(tensor._scale_inv, 1 / scale)
        if tensor._data is not None:
            self.write(tensor._data, data)
        if tensor._transpose is not None:
            self.write(tensor._transpose, data.T)

    def _write_blocks(self, tensor, values, quantizer, dtype):
        height = _BLOCK if tensor._is_2D_scaled else 1
        for data, inverses, matrix in (
            (tensor._rowwise_data, tensor._rowwise_scale_inv, values),
            (tensor._columnwise_data, tensor._columnwise_scale_inv, values.T),
        ):
            if data is not None:
                scales = _scale(F.max_pool2d(matrix.abs()[None], (height, _BLOCK), ceil_mode=True)[0], quantizer, dtype)
                self.write(data, _bytes(matrix * _spread(scales, height, matrix), dtype))
                scales = scales if tensor._is_2D_scaled else scales.T
                self.write(inverses[:, : scales.shape[1]], 1 / scales)
