"""Documents and windows through FlashAttention's variable-length form, where that is faster than FlexAttention."""

import inspect
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as kernels
from torch.nn.attention.varlen import varlen_attn

from megatron_ext.architecture import Attention, architecture_of
from megatron_ext.architecture.mixers.attention import HEAD_ALIGNMENT
from megatron_ext.backends.boundaries import Boundaries
from megatron_ext.backends.local import attention
from megatron_ext.common.errors import complain
from megatron_ext.config.schema import Config
from megatron_ext.runtime import device as devices
from megatron_ext.validation.kernels import sparse_mask_flag

# PyTorch's own kernel is FlashAttention 2, which beats FlexAttention on Ampere and Ada and on no later card.
_OWN_KERNELS_GENERATION = 8
# For the later generations: PyTorch's name for each kernel that does, and its distribution. The faster comes first.
_LIBRARIES = {9: {"FA3": "flash-attn-3", "FA4": "flash-attn-4"}, 10: {"FA4": "flash-attn-4"}}
# All of them take heads up to this width.
_WIDEST_HEAD = 128
# Each text takes a block of 128 queries, and as many rows of scratch space. Shorter ones share FlexAttention's blocks.
_SHORTEST_MEAN_TEXT = 64
# Rounding to bf16 gives an error of about 3e-3.
_TRIAL_TOKENS, _TRIAL_TOLERANCE = 256, 2e-2
# torch 2.11 takes grouped heads without being told.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass(frozen=True, eq=False)
class Texts:
    """In place of a mask."""

    # As in `Boundaries`. None where a text is a sample, so that it serves any number of those.
    cu_seqlens: Tensor | None
    window: int | None


def texts_of(boundaries: Boundaries, window: int | None) -> Texts | None:
    """None where they are too short to gain."""
    if boundaries.samples * boundaries.length < _SHORTEST_MEAN_TEXT * boundaries.texts:
        return None
    if boundaries.documents is None:
        return Texts(None, window)
    torch._dynamo.maybe_mark_dynamic(boundaries.cu_seqlens, 0)
    return Texts(boundaries.cu_seqlens, window)


def attend(query: Tensor, key: Tensor, value: Tensor, texts: Texts, scale: float | None) -> Tensor:
    """Inputs and output are [samples, tokens, heads, channels]."""
    samples, length = query.shape[:2]
    edges, window = texts.cu_seqlens, (-1 if texts.window is None else texts.window, 0)
    if edges is None:
        edges = torch.arange(0, (samples + 1) * length, length, dtype=torch.int32, device=query.device)
    query, key, value = (x.flatten(0, 1) for x in (query, key, value))
    # The sample's length stands for the longest text's, which would be compiled in.
    output: Any = varlen_attn(
        query, key, value, edges, edges, length, length, scale=scale, window_size=window, **_GROUPED
    )
    return output.unflatten(0, (samples, length))


def choose(config: Config, device: torch.device) -> bool:
    """Whether the run has a kernel that wins. One from a library becomes PyTorch's FlashAttention in this process."""
    architecture = architecture_of(config)
    parts: list[Any] = [block.mixer for block, _ in architecture.kinds if block.attends]
    if not sparse_mask_flag(config) or config.precision.name == "fp32" or architecture.has_plugin_parts:
        return False
    if not all(isinstance(p, Attention) and p.channels in range(0, _WIDEST_HEAD + 1, HEAD_ALIGNMENT) for p in parts):
        return False
    generation = devices.generation(device)
    installed = (name for name, library in _LIBRARIES.get(generation, {}).items() if any(distributions(name=library)))
    dtype = torch.bfloat16 if config.precision.bf16 else torch.float16
    return generation == _OWN_KERNELS_GENERATION or any(_activate(name, parts, dtype, device) for name in installed)


def _trial_error(part: Attention, dtype: torch.dtype, device: torch.device) -> float:
    """The largest of the output's and the gradients', against attention in fp32 under a dense mask."""
    generator, window = torch.Generator(device).manual_seed(0), part.window and min(part.window, _TRIAL_TOKENS // 4)
    shapes = [(2, _TRIAL_TOKENS, heads, part.channels) for heads in (part.heads, part.groups, part.groups, part.heads)]
    *inputs, slope = (torch.randn(s, generator=generator, dtype=dtype, device=device).requires_grad_() for s in shapes)
    query, key, value = inputs
    mask = attention.causal_mask(_TRIAL_TOKENS, None, window, device, sparse=False)
    found = attend(query, key, value, Texts(None, window), None)
    expected = attention.attend(query.float(), key.float(), value.float(), mask, 0, None)
    results = ((output, *torch.autograd.grad(output, inputs, slope.to(output.dtype))) for output in (found, expected))
    errors = [(ours.float() - theirs).norm() / theirs.float().norm() for ours, theirs in zip(*results, strict=True)]
    return float(torch.stack(errors).detach().max())


def _activate(name: str, parts: list[Attention], dtype: torch.dtype, device: torch.device) -> bool:
    """PyTorch calls private functions of these libraries, so only a trial shows that their releases fit each other."""
    try:
        kernels.activate_flash_attention_impl(name)
        for part in parts:
            if not (error := _trial_error(part, dtype, device)) <= _TRIAL_TOLERANCE:
                raise ArithmeticError(f"its results are off by {error:.1e}")
    except Exception as failure:
        if kernels.current_flash_attention_impl():
            kernels.restore_flash_attention_impl()
        if device.index == 0:
            complain(f"warning: {name} is installed, but fails under this torch, and is not used: {failure!r}")
        return False
    return True
