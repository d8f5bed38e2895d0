"""Large fp32 matmuls on AMD's processors, on which oneDNN uses AVX-512 and is faster than PyTorch's usual MKL."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

# With any axis shorter, a call costs more than it gains.
_SHORTEST_AXIS = 256
# Each call rearranges the weight, and for a larger one that is transposed, that takes the gain.
_LARGEST_TRANSPOSED = 2**23


def _prefers_onednn() -> bool:
    """By the kind of processor and not by a timing, so that a machine always rounds in the same way."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        with suppress(OSError), Path("/proc/cpuinfo").open() as description:
            return "AuthenticAMD" in description.read(256)
    return False


_PREFERS_ONEDNN = _prefers_onednn()


def _gains(a: Tensor, b: Tensor) -> bool:
    suits = _PREFERS_ONEDNN and a.is_cpu and a.dtype == torch.float32 and a.is_contiguous()
    return suits and min(*a.shape, len(b)) >= _SHORTEST_AXIS and (b.is_contiguous() or b.numel() <= _LARGEST_TRANSPOSED)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b.T + bias`, where autograd does not follow it."""
    if _gains(a, b):
        return _by_onednn(a, b, bias)
    return a @ b.T if bias is None else torch.addmm(bias, a, b.T)


def product_into(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return out.copy_(_by_onednn(a, b, None)) if _gains(a, b) else torch.mm(a, b.T, out=out)


@torch.library.custom_op("megatron_ext::onednn_mm", mutates_args=(), tags=(torch.Tag.flexible_layout,))
def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """An operator of ours, or the compiler would first copy a transposed weight."""
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


@_by_onednn.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return a.new_empty(len(a), len(b))
