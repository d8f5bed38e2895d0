"""Values for Transformer Engine, at its binding to Python. All above that is real.

The real call runs first, muted, for its checks and its outputs. The function of the same name here then takes a
`Kernel`, what the real call has returned, and that call's arguments. It writes the values.
"""

import sys

from tests.dry_run.emulated_gpu import device, norms
from tests.dry_run.emulated_gpu.transformer_engine_attention import fused_attn_bwd, fused_attn_fwd
from tests.dry_run.emulated_gpu.transformer_engine_tensors import Kernel

_CALLS = [fused_attn_fwd, fused_attn_bwd]


def _call(function):
    _CALLS.append(function)
    return function


# Casts to and from FP8, and copies of its bytes.


@_call
def quantize(kernel, result, tensor, quantizer, output=None, noop=None):
    kernel.require(noop is None, "with a flag that may skip it")
    kernel.write_in_fp8(result, kernel.read(tensor), quantizer)


@_call
def split_quantize(kernel, results, tensor, sizes, quantizers, disable_bulk_allocation=False):
    for result, part, quantizer in zip(results, kernel.read(tensor).split(sizes), quantizers, strict=True):
        kernel.write_in_fp8(result, part, quantizer)


@_call
def bgrad_quantize(kernel, results, grad, quantizer):
    grad = kernel.read(grad)
    kernel.write(results[0], grad.float().flatten(0, -2).sum(0))
    kernel.write_in_fp8(results[1], grad, quantizer)


@_call
def dequantize(kernel, result, tensor, dtype):
    kernel.write(result, kernel.read_matrix(tensor))


@_call
def fp8_transpose(kernel, result, data, dtype, out):
    kernel.write(result, kernel.read_dense(data).flatten(0, -2).T)


@_call
def swap_first_dims(kernel, result, tensor, out):
    kernel.write(result, kernel.read(tensor).transpose(0, 1))


# Matmuls.


def _product(kernel, a, turns_a, b, turns_b):
    """cuBLAS counts by columns, so the sides are swapped."""
    a, b = kernel.read_matrix(a, by_columns=not turns_a), kernel.read_matrix(b, by_columns=turns_b)
    return (b.T if turns_b else b) @ (a.T if turns_a else a)


@_call
def generic_gemm(kernel, results, a, turns_a, b, turns_b, out, quantizer, dtype, bias, *rest, alpha, beta, **_):
    """In a backward pass `bias` asks for its gradient."""
    _, has_gelu, _, is_backward, _, _, accumulates, _ = rest
    kernel.require(not has_gelu and quantizer is None, "with a GELU or a result in FP8")
    product = alpha * _product(kernel, a, turns_a, b, turns_b)
    if bias is not None and is_backward:
        kernel.write(results[1], kernel.read_matrix(b, by_columns=turns_b).sum(0))
    elif bias is not None:
        product += kernel.read(bias)
    if accumulates:
        product += beta * kernel.read_matrix(out)
    kernel.write(results[0], product)


@_call
def te_general_grouped_gemm(kernel, biases, all_a, turns_a, all_b, turns_b, outputs, *rest):
    _, _, _, _, has_one_output, before_gelu, _, _, _, accumulates, _, _ = rest
    is_plain = not accumulates and not any(one.numel() for one in (*biases, *before_gelu))
    kernel.require(is_plain, "with a bias, a GELU or accumulation")
    products = [_product(kernel, a, turns_a, b, turns_b) for a, b in zip(all_a, all_b, strict=True)]
    if has_one_output:
        outputs = outputs[0].flatten(0, -2).split([len(product) for product in products])
    for output, product in zip(outputs, products, strict=True):
        kernel.write(output, product)


# Norms. An RMS norm has no bias and no mean.


@_call
def layernorm_fwd(kernel, results, x, weight, bias, eps, out, quantizer, dtype, sm_margin, adds_one):
    kernel.require(quantizer is None, "with a result in FP8")
    weight, bias = kernel.read_dense(weight).float() + adds_one, None if bias is None else kernel.read_dense(bias)
    values = norms.forward(kernel.read_dense(x), weight, bias, eps, centers=bias is not None)
    for result, value in zip(results, values, strict=True):
        if result is not None:
            kernel.write(result, value)


@_call
def rmsnorm_fwd(kernel, results, x, weight, *rest):
    layernorm_fwd(kernel, results, x, weight, None, *rest)


@_call
def layernorm_bwd(kernel, results, grad, x, mean, inverse, weight, sm_margin, adds_one):
    weight, mean = kernel.read(weight).float() + adds_one, None if mean is None else kernel.read(mean)
    values = norms.backward(kernel.read(grad), kernel.read(x), weight, mean, kernel.read(inverse))
    for result, value in zip(results, values[: len(results)], strict=True):
        kernel.write(result, value)


@_call
def rmsnorm_bwd(kernel, results, grad, x, *rest):
    layernorm_bwd(kernel, results, grad, x, None, *rest)


def _with_values(real, give_values):
    def call(*arguments, **options):
        with device.muted():
            results = real(*arguments, **options)
        give_values(Kernel(give_values.__name__), results, *arguments, **options)
        return results

    return call


def install(_):
    binding = sys.modules["transformer_engine_torch"]
    # Some of its modules have imported a function by name.
    modules = [module for name, module in sys.modules.items() if name.startswith("transformer_engine")]
    for function in _CALLS:
        real = getattr(binding, function.__name__)
        for module in modules:
            if vars(module).get(function.__name__) is real:
                setattr(module, function.__name__, _with_values(real, function))
