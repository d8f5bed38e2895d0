"""What a user should know beside a plan: which flags hold it back, and how far its speed is backed."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_ext.architecture import architecture_of
from megatron_ext.common.notes import Note, warning
from megatron_ext.config.flag import spell
from megatron_ext.config.notes import layout_notes
from megatron_ext.config.parse import to_argv
from megatron_ext.planner import costly_flags, duration, published, report, search
from megatron_ext.planner.costly_flags import Change
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.search import Plan


def _as_typed(name: str, value: Any) -> str:
    return spell(f"no_{name}") if value is False else shlex.join(to_argv({name: value})) or spell(name)


def _advice(change: Change, given: Mapping[str, Any], best: Plan) -> str:
    gain = costly_flags.gain(change.plan, best)
    result = f"it could be {gain:.2f} times as fast" if best.fits else "it would fit"
    if change.added:
        cause = f"with {shlex.join(to_argv(change.added))}"
    else:
        flags = " ".join(_as_typed(name, given[name]) for name in change.dropped)
        cause = f"held back by {flags}; without {'that flag' if len(change.dropped) == 1 else 'them'}"
    return f"{cause} {result}" + f": {report.flags_of(change.plan)}" * (change.plan.flags != best.flags)


def choices(given: Mapping[str, Any], best: Plan, machine: Machine) -> Iterator[Note]:
    """`best` need not fit."""
    yield from layout_notes(best.config, given)
    changes = list(costly_flags.changes(given, best, machine))
    if held := [name for name in search.LAYOUT_FLAGS if name in given]:
        are_harmless = best.fits and not any(name in held for change in changes for name in change.dropped)
        verdict = f"; that costs less than {costly_flags.LEAST_GAIN - 1:.0%} of the speed" * are_harmless
        yield Note(f"held fixed, as given: {' '.join(map(spell, held))}{verdict}")
    yield from (Note(_advice(change, given, best)) for change in changes)
    in_fp32 = best.config.precision.name == "fp32" and machine.on_gpu
    in_bf16 = {**given, **(best.flags if best.fits else {}), "bf16": True}
    if in_fp32 and (faster := costly_flags.best_plan(in_bf16, best, machine)):
        gain = costly_flags.gain(faster, best)
        result = f"the same layout would be {gain:.1f} times as fast" if best.fits else "it would fit"
        yield Note(f"in fp32 a GPU's tensor cores stand idle; with --bf16 {result}")


def unmeasured(plan: Plan, machine: Machine) -> list[str]:
    """What this plan has that none of the published runs had."""
    config = plan.config
    has = {
        machine.gpu.name: not published.backs(machine.gpu),
        "fp32": config.precision.name == "fp32",
        "offload": config.memory.cpu_offload,
        "recurrent layers": any(block.recurrent for block in architecture_of(config).blocks),
    }
    return [what for what, is_used in has.items() if is_used]


def _range(best: Plan, machine: Machine) -> Note:
    kind = duration.kind_of(best.config)
    models = "dense models" if kind == "dense" else f"models {kind}"
    words = (
        f"nine in ten published runs of {models} took within a factor of {duration.ERROR_FACTORS[kind]} of the "
        "planner's time, which gives the ranges; they leave out saves, evaluations and restarts"
    )
    if unknown := unmeasured(best, machine):
        words += f"; none of those runs used {' or '.join(unknown)}, so this one may well fall outside"
    return Note(words)


def backing(best: Plan, machine: Machine) -> Iterator[Note]:
    if best.fits and duration.tokens(best.config):
        yield _range(best, machine)
    if best.held_back > 1:
        speed = published.best_speed(best.config, machine.gpu)
        yield Note(
            f"speeds are held to the best published run of this job, {speed:,.0f} tokens/s per GPU; "
            f"the model alone gives {best.held_back - 1:.0%} more"
        )
    if not published.backs(machine.gpu):
        yield Note(f"no published run backs the speeds on {machine.gpu.name}: they come from its data sheet alone")
    if not (backend := best.config.kernels.backend).compiles_blocks:
        yield Note(
            f"--transformer-impl {backend.name} launches more kernels than the default backend, and the speeds "
            "leave that out; it may cost time with small microbatches"
        )
    if best.config.precision.fp8_format and not machine.gpu.fp8_tflops:
        yield warning(f"{machine.gpu.name} is not known to have FP8 (`fp8_tflops`), so it is given no gain")
