"""What a user should know beside a plan: what was held fixed and at what cost, and how far its speed is backed."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron_ext.common.notes import Note, warning
from megatron_ext.config.flag import spell
from megatron_ext.planner import published, report, search
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.search import Plan

# A smaller gain is not worth a line.
_MUCH = 1.1


def _best(given: Mapping[str, Any], like: Plan, machine: Machine) -> Plan | None:
    plans = search.ranked(given, like.config.vocab, like.config.world_size, machine)
    return plans[0] if plans and plans[0].fits else None


def choices(given: Mapping[str, Any], best: Plan, machine: Machine) -> Iterator[Note]:
    """`best` need not fit."""
    if held := [name for name in search.LAYOUT_FLAGS if name in given]:
        yield Note(f"held fixed, as given: {' '.join(map(spell, held))}")
        freed = _best({name: value for name, value in given.items() if name not in held}, best, machine)
        if freed and not best.fits:
            yield Note(f"without them this would fit: {report.flags_of(freed)}")
        elif freed and (gain := freed.tokens_per_s_per_gpu / best.tokens_per_s_per_gpu) > _MUCH:
            yield Note(f"without them it could be {gain:.2f} times as fast: {report.flags_of(freed)}")
    in_fp32 = best.config.precision.name == "fp32" and machine.on_gpu
    if in_fp32 and (faster := _best({**given, **best.flags, "bf16": True}, best, machine)):
        gain = faster.tokens_per_s_per_gpu / best.tokens_per_s_per_gpu
        result = f"the same layout would be {gain:.1f} times as fast" if best.fits else "it would fit"
        yield Note(f"in fp32 a GPU's tensor cores stand idle; with --bf16 {result}")


def backing(best: Plan, machine: Machine) -> Iterator[Note]:
    if best.held_back > 1:
        speed = published.best_speed(best.config, machine.gpu)
        yield Note(
            f"speeds are held to the best published run of this job, {speed:,.0f} tokens/s per GPU; "
            f"the model alone gives {best.held_back - 1:.0%} more"
        )
    if not published.backs(machine.gpu):
        yield Note(f"no published run backs the speeds on {machine.gpu.name}: they come from its data sheet alone")
    if best.config.precision.fp8_format and not machine.gpu.fp8_tflops:
        yield warning(f"{machine.gpu.name} is not known to have FP8 (`fp8_tflops`), so it is given no gain")
