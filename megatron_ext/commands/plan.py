"""List the layouts of a model, or of each phase of a recipe, on a number of GPUs, with their costs, best first."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_ext.architecture import architecture_of
from megatron_ext.commands import train
from megatron_ext.common import text
from megatron_ext.common.arguments import Parser, positive
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.notes import Level
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Config
from megatron_ext.job.layouts import (
    Checked,
    checked_phases,
    fp8_card_problems,
    in_phase_named,
    no_layout,
    nothing_fits,
    tell_notes,
)
from megatron_ext.planner import caveats, hardware, recipe_report, report, search
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.recipe_report import Planned

_MOST_GPUS = 2**20


def _require_known_costs(config: Config, on_gpu: bool) -> None:
    """Only a plugin's parts are measured, so only they need torch."""
    if not architecture_of(config).has_plugin_parts:
        return
    train.import_for_cpu_ranks()
    from megatron_ext.nn.plugin_costs import cost_problems

    if problems := list(cost_problems(config, on_gpu)):
        raise InputError(*problems)


def _options(argv: Sequence[str]) -> tuple[Namespace, list[str]]:
    parser = Parser("megatron-ext plan", __doc__)
    parser.add_argument("--gpus", type=positive, required=True, metavar="N", help="on all nodes together")
    parser.add_argument("--gpu", required=True, metavar="NAME", help=f"{', '.join(hardware.KNOWN)}, or a YAML file")
    parser.add_argument("--gpus-per-node", type=positive, default=8, metavar="N", help="[8]")
    parser.add_argument("--json", action="store_true", help="print the layouts as JSON")
    parser.add_argument("--all", action="store_true", help="list every valid layout, fitting or not")
    options, flags = parser.parse_with_flags(argv, "Layout flags are held fixed. No data or learning rate is needed.")
    if options.gpus > _MOST_GPUS:
        raise InputError(f"--gpus {options.gpus} is over the limit of {_MOST_GPUS:,}")
    return options, flags


def _no_layout(phase: Checked, gpus: int, machine: Machine) -> InputError:
    problems = [*no_layout(phase.flags, gpus, machine.on_gpu).problems]
    free = {name: value for name, value in phase.flags.items() if name not in search.LAYOUT_FLAGS}
    if free != phase.flags and (plans := search.ranked(free, phase.vocab, gpus, machine)) and plans[0].fits:
        problems.append(f"the layout flags that are given hold it back; these would fit: {report.flags_of(plans[0])}")
    return InputError(*problems)


def _planned(phase: Checked, options: Namespace, machine: Machine) -> Planned:
    given, vocab = phase.flags, phase.vocab
    if problems := list(fp8_card_problems(resolve(given), machine.gpu)):
        raise InputError(*problems)
    if not (plans := search.ranked(given, vocab, options.gpus, machine, wide_tp=options.all)):
        raise _no_layout(phase, options.gpus, machine)
    failure = "" if plans[0].fits else nothing_fits(given, vocab, plans, machine)
    notes = [*caveats.choices(given, plans[0], machine), *caveats.backing(plans[0], machine)]
    return Planned(phase.name, plans, failure, notes)


def _remarks(phase: Checked, plans: list[search.Plan], machine: Machine) -> Iterator[str]:
    data, gpus = plans[0].config.data, plans[0].config.world_size
    only_offloaded = all(plan.config.memory.cpu_offload for plan in plans if plan.fits)
    if only_offloaded and (enough := search.fewest_gpus(phase.flags, phase.vocab, gpus, machine)):
        yield f"Without offload it would take {enough:,} GPUs."
    if data.reset_attention_mask and "mean_document_length" not in phase.flags:
        yield f"Documents are taken to have {data.mean_document_length:,} tokens (--mean-document-length)."


def _as_json(planned: list[Planned], with_all: bool, machine: Machine) -> Iterator[dict[str, Any]]:
    totals = recipe_report.totals_as_json(planned, machine)
    for phase in planned:
        notes = [note.text if note.level is Level.NOTE else str(note) for note in phase.notes]
        for plan in phase.plans:
            if plan.fits or with_all:
                item = report.as_json(plan, machine) | {"notes": notes if plan is phase.plans[0] else []}
                yield item | {"phase": phase.name} | totals if phase.name else item


def _job_in_words(phase: Checked, planned: Planned, with_all: bool, machine: Machine) -> Iterator[str]:
    plans = planned.plans
    if planned.failure:
        yield planned.failure
    if with_all:
        yield report.all_of(plans)
    elif not planned.failure:
        fitting = f"{sum(plan.fits for plan in plans):,} of {text.plural(len(plans), 'layout')} fit"
        yield f"{report.job(plans[0], machine)}: {fitting}.\n"
        yield report.best_few(plans, machine)
        yield from _remarks(phase, plans, machine)
    yield from map(str, planned.notes)


def main(argv: Sequence[str]) -> None:
    options, flags = _options(argv)
    tell_notes(phases := checked_phases(flags, ["global_batch_size"]))
    machine = Machine(hardware.find(options.gpu), options.gpus_per_node)
    planned: list[Planned] = []
    problems: list[str] = []
    for phase in phases:
        with collect(problems), in_phase_named(phase.name):
            _require_known_costs(resolve(phase.flags, vocab=phase.vocab), machine.on_gpu)
            planned.append(_planned(phase, options, machine))
    if problems:
        raise InputError(*problems)
    if options.json:
        for one in planned:
            if one.failure:
                print(f"In phase {one.name!r}: " * bool(one.name) + one.failure, file=sys.stderr)
        print(json.dumps([*_as_json(planned, options.all, machine)]))
    elif phases[0].name:
        remarks = [
            [] if p.failure else [*_remarks(own, p.plans, machine)] for own, p in zip(phases, planned, strict=True)
        ]
        print(text.printable(recipe_report.in_words(planned, remarks, options.all, machine)))
    else:
        print(text.printable("\n".join(_job_in_words(phases[0], planned[0], options.all, machine))))
