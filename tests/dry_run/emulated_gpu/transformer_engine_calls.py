"""Values for Transformer Engine, at its binding to Python. All above that is real.

The real call runs first, muted, for its checks and its outputs. The function of the same name here then takes the
same arguments and gives values for those outputs. None leaves one as it is.
"""

import sys

import torch
import torch.distributed as dist

from tests.dry_run.emulated_gpu import device, norms
from tests.dry_run.emulated_gpu.attention import Attention

_FP8_TYPES = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}


def _require(condition, what):
    if not condition:
        device.fail(f"Transformer Engine's {what} has no values in transformer_engine_calls.py")


def _is_quantized(tensor):
    return hasattr(tensor, "_quantizer")


class Calls:
    """One is made for each call, so that a race can name it."""

    def __init__(self, name):
        self._name = f"Transformer Engine's {name}"

    def _host(self, tensor, writes=False):
        return device.on_host(tensor, writes, self._name)

    def _read(self, tensor):
        if not _is_quantized(tensor):
            return self._host(tensor)
        _require(hasattr(tensor, "_scale_inv"), type(tensor).__name__)
        data = self._host(tensor._transpose).movedim(0, -1) if tensor._data is None else self._host(tensor._data)
        return data.view(_FP8_TYPES[tensor._fp8_dtype.name]).float() * self._host(tensor._scale_inv)

    def _write(self, tensor, values):
        if not _is_quantized(tensor):
            self._host(tensor, writes=True).copy_(values.reshape(tensor.shape))
            return
        quantizer, values = tensor._quantizer, values.float()
        _require(type(quantizer).__name__ == "Float8CurrentScalingQuantizer", type(quantizer).__name__)
        _require(not quantizer.force_pow_2_scales, "scale that is a power of 2")
        self._write(quantizer.amax, values.abs().amax())
        if quantizer.with_amax_reduction:
            dist.all_reduce(quantizer.amax, dist.ReduceOp.MAX, quantizer.amax_reduction_group)
        dtype, maximum = _FP8_TYPES[tensor._fp8_dtype.name], self._read(quantizer.amax)
        limit = torch.finfo(dtype).max
        scale = torch.where(maximum == 0, 1, limit / maximum)
        data = (values * scale).clamp(-limit, limit).to(dtype).view(torch.uint8)
        self._write(tensor._scale_inv, 1 / scale)
        if tensor._data is not None:
            self._write(tensor._data, data)
        if tensor._transpose is not None:
            self._write(tensor._transpose, data.flatten(0, -2).T)

    # FP8, by the `tensorwise` recipe.

    def quantize(self, tensor, quantizer, output=None, noop=None):
        _require(noop is None, "quantization that a flag may skip")
        return [self._read(tensor)]

    def dequantize(self, tensor, dtype):
        return [self._read(tensor)]

    def bgrad_quantize(self, grad, quantizer):
        grad = self._read(grad)
        return grad.float().flatten(0, -2).sum(0), grad

    def fp8_transpose(self, data, dtype, out=None):
        return [self._read(data).flatten(0, -2).T]

    def generic_gemm(self, a, turns_a, b, turns_b, out, quantizer, dtype, bias, *rest, alpha, beta, **_):
        """cuBLAS counts by columns, so the sides are swapped. In a backward pass `bias` asks for its gradient."""
        _, has_gelu, _, is_backward, _, _, accumulates, _ = rest
        _require(not has_gelu, "matmul with a GELU")
        a, b = (self._read(side).float().flatten(0, -2) for side in (a, b))
        product = alpha * (b.T if turns_b else b) @ (a.T if turns_a else a)
        if bias is not None and not is_backward:
            product += self._read(bias)
        if accumulates:
            product += beta * self._read(out).view(product.shape)
        return product, b.sum(0) if is_backward else None, None, None

    # Norms.

    def _norm(self, x, weight, bias, eps, adds_one):
        x, weight = self._read(x), self._read(weight).float() + adds_one
        bias = None if bias is None else self._read(bias)
        output, mean, inverse = norms.forward(x, weight, bias, eps, centers=bias is not None)
        # With this recipe, an output that goes on to FP8 is first rounded to the input's type.
        return output.to(x.dtype), mean, inverse

    def layernorm_fwd(self, x, weight, bias, eps, out, quantizer, dtype, sm_margin, adds_one):
        return self._norm(x, weight, bias, eps, adds_one)

    def rmsnorm_fwd(self, x, weight, eps, out, quantizer, dtype, sm_margin, adds_one):
        return self._norm(x, weight, None, eps, adds_one)

    def layernorm_bwd(self, grad, x, mean, inverse, weight, sm_margin, adds_one):
        weight, mean = self._read(weight).float() + adds_one, None if mean is None else self._read(mean)
        return norms.backward(self._read(grad), self._read(x), weight, mean, self._read(inverse))

    def rmsnorm_bwd(self, grad, x, inverse, weight, sm_margin, adds_one):
        return self.layernorm_bwd(grad, x, None, inverse, weight, sm_margin, adds_one)[:2]

    # RoPE and attention. Tensors are [tokens, samples, heads, channels].

    def _rotate(self, sign, x, angles, starts, form, interleaved, lengths, cp_size, cp_rank):
        is_plain = form.name == "NVTE_SBHD" and starts is None and not interleaved and cp_size == 1
        _require(is_plain, "RoPE in this form")
        x, angles = self._read(x).float(), sign * self._read(angles)[: len(x)]
        half = angles.shape[-1] // 2
        first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        turned = torch.cat([first, second], -1) * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
        return [torch.cat([turned, rest], -1)]

    def fused_rope_forward(self, *arguments):
        return self._rotate(1, *arguments)

    def fused_rope_backward(self, *arguments):
        return self._rotate(-1, *arguments)

    def _heads_first(self, x, like):
        return self._read(x).view(*like.shape[:2], like.shape[2], -1).permute(1, 2, 0, 3)

    def _attention(self, inputs, scale, dropout, settings, seed):
        layout, bias, mask, softmax, window = settings
        kinds = bias.name, mask.name, softmax.name, tuple(window)
        is_plain = kinds == ("NVTE_NO_BIAS", "NVTE_CAUSAL_MASK", "NVTE_VANILLA_SOFTMAX", (-1, 0))
        _require(is_plain and layout.name.startswith("NVTE_SB"), f"attention with {layout.name} and {kinds}")
        return Attention(*(self._heads_first(x, x) for x in inputs), scale, 0, None, dropout, seed)

    def fused_attn_fwd(self, queries, keys, trains, scale, dropout, fills_zeros, *rest):
        settings, inputs, generator = rest[:5], rest[7:10], rest[19]
        generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
        seed = torch.tensor(hash((generator.initial_seed(), generator.get_offset())) % 2**31)
        output, log_sums = self._attention(inputs, scale, dropout * trains, settings, seed).forward()
        return output.permute(2, 0, 1, 3), log_sums, seed.repeat(2)

    def fused_attn_bwd(self, queries, keys, scale, dropout, fills_zeros, *rest):
        settings, inputs, (output, grad), (log_sums, seeds) = rest[:5], rest[8:11], rest[11:13], rest[15]
        attention = self._attention(inputs, scale, dropout, settings, self._read(seeds)[0])
        grad, output = (self._heads_first(x, inputs[0]) for x in (grad, output))
        gradients = attention.backward(grad, output, self._read(log_sums).flatten(2))
        return *(one.permute(2, 0, 1, 3) for one in gradients), None, None


def _with_values(name, real):
    def call(*arguments, **options):
        with device.muted():
            results = real(*arguments, **options)
        calls = Calls(name)
        values = getattr(calls, name)(*arguments, **options)
        for result, value in zip(results if isinstance(results, list | tuple) else [results], values, strict=True):
            if result is not None and value is not None:
                calls._write(result, value)
        return results

    return call


def install(_):
    binding = sys.modules["transformer_engine_torch"]
    # Some of its modules have imported a function by name.
    modules = [module for name, module in sys.modules.items() if name.startswith("transformer_engine")]
    for name in (name for name in vars(Calls) if not name.startswith("_")):
        real = getattr(binding, name)
        for module in modules:
            if vars(module).get(name) is real:
                setattr(module, name, _with_values(name, real))
