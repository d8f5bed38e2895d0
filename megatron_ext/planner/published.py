"""The best published speed of some jobs, which no plan for the same job may promise to beat.

The figures are those of Megatron-LM, Megatron-Bridge, NeMo, torchtitan, nanotron and llm.c, on any number of GPUs.
"""

import math
from typing import NamedTuple

from megatron_ext.architecture import architecture_of
from megatron_ext.config.schema import Config
from megatron_ext.planner.hardware import GPU


class Best(NamedTuple):
    layers: int
    billion_parameters: float
    seq_length: int
    tokens_per_s_per_gpu: int


_BEST = {
    ("a100-80gb", "bf16"): [
        Best(24, 1.65, 2_048, 9_287),
        Best(30, 3.56, 2_048, 4_431),
        Best(36, 7.47, 2_048, 2_216),
        Best(40, 18.4, 2_048, 871),
        Best(48, 39.1, 2_048, 425),
        Best(60, 76.1, 2_048, 223),
        Best(80, 146, 2_048, 123),
        Best(96, 310, 2_048, 61),
        Best(105, 530, 2_048, 37),
        Best(128, 1010, 2_048, 20),
    ],
    ("b200-180gb", "fp8"): [
        Best(32, 8.03, 8_192, 29_521),
        Best(48, 30.5, 4_096, 27_136),
        Best(94, 235, 4_096, 3_776),
        Best(126, 406, 8_192, 661),
        Best(61, 671, 4_096, 3_328),
    ],
    ("gb200-186gb", "bf16"): [
        Best(94, 235, 4_096, 4_916),
        Best(61, 671, 4_096, 3_139),
    ],
    ("gb200-186gb", "fp8"): [
        Best(32, 8.03, 8_192, 33_099),
        Best(48, 30.5, 4_096, 40_960),
        Best(32, 46.7, 4_096, 19_275),
        Best(80, 70.6, 8_192, 4_357),
        Best(94, 235, 4_096, 7_376),
        Best(126, 406, 8_192, 864),
        Best(61, 671, 4_096, 4_969),
    ],
    ("h100-80gb", "bf16"): [
        Best(12, 0.124, 1_024, 468_000),
        Best(16, 1.34, 4_096, 40_150),
        Best(48, 1.56, 1_024, 46_800),
        Best(24, 1.75, 4_096, 36_259),
        Best(30, 7.13, 4_096, 10_239),
        Best(32, 8.03, 8_192, 10_153),
        Best(32, 8.86, 4_096, 6_555),
        Best(32, 16.1, 4_096, 4_820),
        Best(48, 30.5, 4_096, 13_011),
        Best(48, 31.5, 4_096, 2_296),
        Best(84, 69.8, 4_096, 940),
        Best(92, 119, 4_096, 561),
        Best(96, 177, 4_096, 389),
        Best(94, 235, 4_096, 1_862),
        Best(96, 314, 4_096, 243),
        Best(112, 462, 4_096, 161),
    ],
    ("h100-80gb", "fp8"): [
        Best(32, 6.74, 131_072, 2_260),
        Best(32, 6.74, 1_048_576, 318),
        Best(32, 8.03, 8_192, 14_451),
        Best(48, 30.5, 4_096, 8_960),
        Best(94, 235, 4_096, 1_712),
        Best(126, 406, 8_192, 328),
        Best(61, 671, 4_096, 1_297),
    ],
    ("h100-96gb", "bf16"): [
        Best(32, 8.03, 8_192, 6_667),
        Best(80, 70.6, 8_192, 597),
    ],
    ("h100-96gb", "fp8"): [
        Best(32, 8.03, 8_192, 8_532),
        Best(32, 8.03, 32_768, 3_890),
        Best(32, 8.03, 65_536, 2_540),
        Best(32, 8.03, 262_144, 548),
        Best(80, 70.6, 8_192, 942),
    ],
    ("h200-141gb", "fp8"): [
        Best(32, 8.03, 8_192, 10_938),
    ],
}


def _published(config: Config, gpu: GPU, precision: str) -> int:
    size, shape = architecture_of(config).parameters / 1e9, (config.model.num_layers, config.model.seq_length)
    for best in _BEST.get((gpu.name, precision), ()):
        if (best.layers, best.seq_length) == shape and math.isclose(best.billion_parameters, size, rel_tol=0.03):
            return best.tokens_per_s_per_gpu
    return 0


def best_speed(config: Config, gpu: GPU) -> float:
    """Tokens/s per GPU, and infinity for a job that nobody has published."""
    in_bf16 = _published(config, gpu, "bf16")
    if not config.precision.fp8_format:
        return in_bf16 or math.inf
    # A run in FP8 may be older than the best in bf16, and so the slower.
    return max(in_bf16, _published(config, gpu, "fp8") or math.inf)


def backs(gpu: GPU) -> bool:
    """Whether the model's speeds for this card were compared with any published run."""
    return any(card == gpu.name for card, _ in _BEST)
