"""The arithmetic that Triton's interpreter lacks or has wrong. It keeps bf16 and FP8 as integers and adds those, it
truncates where a GPU rounds, it has no libdevice, and it takes a reduction's elements one at a time."""

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

# The types that NumPy lacks, by Triton's names.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
# libdevice's functions for which torch has the same name, and then those for which it has another.
_SAME_NAMES = (
    "acos asin atan atan2 ceil cos cosh erf erfc erfinv exp exp2 expm1 floor fmod isinf isnan lgamma log log10 log1p "
    "log2 pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE = {name: getattr(torch, name) for name in _SAME_NAMES.split()}
_LIBDEVICE |= {"nearbyint": torch.round, "rint": torch.round, "div_rn": torch.div, "mul_rn": torch.mul}
_LIBDEVICE |= {"fast_expf": torch.exp, "fast_logf": torch.log, "fast_log2f": torch.log2, "fast_tanhf": torch.tanh}


def _is_narrow(handle):
    return handle.dtype.scalar.name in _NARROW


def _as_torch(data):
    return torch.from_numpy(np.array(data))


def widened(handle):
    if not _is_narrow(handle):
        return handle
    return TensorHandle(_as_torch(handle.data).view(_NARROW[handle.dtype.scalar.name]).float().numpy(), tl.float32)


def converted(data, dtype):
    """To the nearest value. FP8 saturates, as it does in Triton's code for a GPU."""
    stored = interpreter._get_np_dtype(dtype := dtype.scalar)
    if not (narrow := _NARROW.get(dtype.name)):
        return TensorHandle(data.astype(stored, copy=False), dtype)
    values = _as_torch(data).float()
    if narrow.itemsize == 1:
        values.clamp_(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(values.to(narrow).view(getattr(torch, stored.name)).numpy(), dtype)


class Builder(interpreter.InterpreterBuilder):
    def cast_impl(self, source, dtype):
        return converted(widened(source).data, dtype)

    def create_fp_to_fp(self, source, dtype, rounding):
        return self.cast_impl(source, dtype)

    def get_bf16(self, value):
        return converted(np.array([value]), tl.bfloat16)

    def unary_op(self, operand, function):
        return converted(function(widened(operand).data), operand.dtype)

    def binary_op(self, left, right, function):
        result = super().binary_op(widened(left), widened(right), function)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return converted(result.data, left.dtype) if _is_narrow(left) else result

    def create_clampf(self, value, low, high, keeps_nan):
        return converted(super().create_clampf(*map(widened, (value, low, high)), keeps_nan).data, value.dtype)

    def create_fma(self, *operands):
        return converted(super().create_fma(*map(widened, operands)).data, operands[0].dtype)

    def create_erf(self, operand):
        return TensorHandle(_as_torch(operand.data).erf().numpy(), operand.dtype.scalar)

    def create_dot(self, left, right, total, *precision):
        return super().create_dot(widened(left), widened(right), total, *precision)


class Reduction(interpreter.ReduceOps):
    def apply_impl(self, inputs):
        # The interpreter's own shortcuts would take a narrow type's bits for its value.
        if any(_is_narrow(one.handle) for one in inputs):
            return self.generic_reduce(inputs)
        return super().apply_impl(inputs)

    def generic_reduce(self, inputs):
        """As a tree of neighbours. A block's sides are powers of two."""
        values, axis = self.unravel(inputs, self.axis)
        while (size := values[0].handle.data.shape[axis]) > 1:
            places = [np.arange(first, size, 2) for first in (0, 1)]
            halves = [self.to_tensor(one.handle.data.take(half, axis), one.dtype) for half in places for one in values]
            values = self.combine_fn(*halves)
            values = [values] if isinstance(values, tl.tensor) else values
        shape = np.sum(np.zeros(inputs[0].handle.data.shape, bool), self.axis, keepdims=self.keep_dims).shape
        return [self.to_tensor(one.handle.data.reshape(shape), one.dtype) for one in values]


def _through_torch(function):
    def call(*operands, **_):
        operands = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        result = function(*(_as_torch(widened(operand.handle).data) for operand in operands)).numpy()
        dtype = tl.int1 if result.dtype == bool else operands[0].dtype
        is_block = any(operand.type.is_block() for operand in operands)
        return tl.tensor(converted(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return call


def install():
    interpreter.ReduceOps = Reduction
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, _through_torch(function))
