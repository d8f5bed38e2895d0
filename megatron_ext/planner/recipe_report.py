"""The plans of a recipe's phases, and their totals."""

from dataclasses import dataclass
from typing import Any

from megatron_ext.common import text
from megatron_ext.common.notes import Note
from megatron_ext.planner import duration, report
from megatron_ext.planner.duration import Estimate
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.search import Plan


@dataclass(frozen=True)
class Planned:
    """One phase. A job without phases is one, with no name."""

    name: str
    # Best first.
    plans: list[Plan]
    # What to say if none of them fits.
    failure: str
    notes: list[Note]

    def days(self, machine: Machine) -> Estimate | None:
        return None if self.failure else duration.days(self.plans[0], machine.gpu)


def _total_days(phases: list[Planned], machine: Machine) -> Estimate | None:
    """None unless each phase fits and has a length."""
    known = [days for phase in phases if (days := phase.days(machine))]
    return sum(known, Estimate(0, 0, 0)) if len(known) == len(phases) else None


def totals_as_json(phases: list[Planned], machine: Machine) -> dict[str, Any]:
    days = _total_days(phases, machine)
    hours = days and duration.gpu_hours(days, phases[0].plans[0].config.world_size)
    return report.estimate_as_json("total_days", days) | report.estimate_as_json("total_gpu_hours", hours)


def _summary(phases: list[Planned], machine: Machine) -> str:
    def costs(days: Estimate | None, otherwise: str) -> list[str]:
        gpus = phases[0].plans[0].config.world_size
        return [*map(report.with_range, (days, duration.gpu_hours(days, gpus)))] if days else [otherwise, ""]

    rows, tokens = [["phase", "tokens", "days", "GPU hours"]], 0
    for phase in phases:
        tokens += (own := duration.tokens(phase.plans[0].config))
        rows.append([phase.name, text.count(own), *costs(phase.days(machine), "no fit" if own else "no length")])
    return text.table([*rows, ["in all", text.count(tokens), *costs(_total_days(phases, machine), "unknown")]], "")


def _phase(phase: Planned, lines: list[str], with_all: bool, machine: Machine) -> str:
    best = phase.plans[0]
    batch = f"{text.plural(best.config.batch.global_batch_size, 'sample')} of {best.config.model.seq_length:,} tokens"
    parts = [phase.failure] if phase.failure else []
    if with_all:
        parts.append(report.all_of(phase.plans))
    elif not phase.failure:
        parts.append(text.table([["layout", report.title(best)], *report.details(best, machine)], ""))
    return "\n".join([f"Phase {phase.name}, with a batch of {batch}:", *parts, *lines]).replace("\n", "\n   ")


def in_words(phases: list[Planned], remarks: list[list[str]], with_all: bool, machine: Machine) -> str:
    """`remarks` has more lines for each phase. What holds for all the phases is said once, at the end."""
    lines = [[*own, *map(str, phase.notes)] for phase, own in zip(phases, remarks, strict=True)]
    shared = [line for line in lines[0] if all(line in own for own in lines)]
    each = [
        _phase(phase, [line for line in own if line not in shared], with_all, machine)
        for phase, own in zip(phases, lines, strict=True)
    ]
    heading = f"{report.job(phases[0].plans[0], machine)}, in {text.plural(len(phases), 'phase')}."
    return "\n\n".join([heading, *each, "\n".join([_summary(phases, machine), *shared])])
