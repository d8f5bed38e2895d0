"""A layer's rotary position encoding."""

import math
from dataclasses import dataclass

from megatron_ext.config.schema import Model


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    rounds_bounds: bool
    # On the rotated channels of both queries and keys.
    gain: float


@dataclass(frozen=True)
class Rope:
    # Of each head.
    channels: int
    base: int
    # At most one stretch is set: of all frequencies, as in Llama 3.1, or as in YaRN.
    linear_factor: float | None = None
    llama3_factor: float | None = None
    yarn: Yarn | None = None


def yarn_gain(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(factor)


def rope_of(model: Model, channels: int, windowed: bool) -> Rope:
    if windowed and model.window_rotary_base:
        return Rope(channels, model.window_rotary_base)
    yarn, factor = None, model.rotary_scaling_factor
    if model.yarn:
        yarn = Yarn(
            factor,
            model.yarn_original_max_position_embeddings,
            model.yarn_beta_fast,
            model.yarn_beta_slow,
            rounds_bounds=not model.no_yarn_correction_range_round_to_int,
            gain=yarn_gain(factor, model.mscale) / yarn_gain(factor, model.mscale_all_dim),
        )
    llama3 = model.rope_scaling_factor if model.use_rope_scaling else None
    return Rope(channels, model.rotary_base, model.rotary_seq_len_interpolation_factor, llama3, yarn)
