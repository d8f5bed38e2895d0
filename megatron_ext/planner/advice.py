"""What to tell a user whose job does not fit: what takes the memory, and what would help, cheapest first."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_ext.common import text
from megatron_ext.config.parse import to_argv
from megatron_ext.config.schema import SECTIONS, Config
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.memory import fullest


def _least_factor(number: int) -> int:
    return next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)


def _remedies(config: Config) -> Iterator[tuple[dict[str, Any], str]]:
    micro, parallel, memory = config.batch.micro_batch_size, config.parallel, config.memory
    if config.grid.weight_copies > 1 and memory.zero_stage == 0:
        yield {"zero_stage": 1}, "free"
    if parallel.tp > 1 and config.model.seq_length % (parallel.tp * parallel.cp) == 0:
        yield {"sequence_parallel": True}, "nearly free"
    if micro > 1:
        yield {"micro_batch_size": micro // _least_factor(micro)}, "smaller matmuls"
    if memory.recompute_granularity == "none":
        yield {"recompute_granularity": "selective"}, "a few percent of speed"
    if config.precision.name == "fp32":
        yield {"bf16": True}, "changes the rounding"
    yield from (({"zero_stage": stage}, "traffic on each microbatch") for stage in (2, 3) if stage > memory.zero_stage)
    yield {"recompute_granularity": "full"}, "a third more compute"
    moments = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}
    yield moments, "changes the update slightly"
    yield {"cpu_offload": True}, "a slow update on the host"


def _changed(config: Config, flags: dict[str, Any]) -> Config:
    if flags.get("cpu_offload"):
        flags = flags | {"zero_stage": max(2, config.memory.zero_stage) if config.memory.zero_stage else 3}
    sections = {name: getattr(config, name) for name in SECTIONS}
    return replace(
        config, **{n: replace(s, **{k: v for k, v in flags.items() if hasattr(s, k)}) for n, s in sections.items()}
    )


def advice(config: Config, machine: Machine) -> str:
    need = fullest(config, machine)
    kinds = sorted(need.by_kind().items(), key=lambda item: -item[1])
    rows = []
    for flags, cost in _remedies(config):
        saved = need.total - fullest(_changed(config, flags), machine).total
        if saved > need.total / 50:
            rows.append([f"saves {text.size(saved)}", cost, " ".join(to_argv(flags))])
    lines = [
        f"The fullest rank needs about {text.size(need.total)}: "
        + ", ".join(f"{k} {text.size(n)}" for k, n in kinds)
        + "."
    ]
    if rows:
        lines += ["These would help, cheapest first:", text.table(rows)]
    lines.append("With more GPUs, raise --tensor-model-parallel-size or --pipeline-model-parallel-size.")
    lines += ["For experts, raise --expert-model-parallel-size."] * bool(config.model.num_experts)
    lines += ["For long samples, raise --context-parallel-size."] * (need.activations > need.state)
    return "\n".join(lines)
