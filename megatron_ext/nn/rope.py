"""The cosines and sines of a layer's RoPE."""

import math

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from torch import Tensor

from megatron_ext.architecture.rope import Rope, Yarn
from megatron_ext.runtime.device import HOST


def tables(rope: Rope, length: int) -> tuple[Tensor, Tensor]:
    """Each is [tokens, 1, rotated channels / 2], on the host."""
    core = RotaryEmbedding(
        rope.channels,
        rotary_percent=1.0,
        seq_len_interpolation_factor=rope.linear_factor,
        rotary_base=rope.base,
        rope_scaling=rope.llama3_factor is not None,
        rope_scaling_factor=rope.llama3_factor,
        use_cpu_initialization=True,
    )
    if rope.yarn:
        core.inv_freq = torch.lerp(core.inv_freq, core.inv_freq / rope.yarn.factor, _stretched_share(rope, rope.yarn))
    cos, sin = core.get_cos_sin(length)
    gain = rope.yarn.gain if rope.yarn else 1
    return cos[:, None] * gain, sin[:, None] * gain


def _stretched_share(rope: Rope, yarn: Yarn) -> Tensor:
    """For each pair of channels, from 0 for those that turn often within the original length to 1 for the slowest."""

    def pair_that_turns(times: float) -> float:
        return rope.channels / 2 * math.log(yarn.original_length / (2 * math.pi * times), rope.base)

    first, last = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.rounds_bounds:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.channels - 1)
    return ((torch.arange(rope.channels // 2, device=HOST) - first) / (last - first or 1e-3)).clamp(0, 1)
