"""List the layouts of a model on a number of GPUs, with their memory and speed, best first."""

import json
import sys
from collections.abc import Sequence

from megatron_ext.architecture import architecture_of
from megatron_ext.commands import train
from megatron_ext.common import text
from megatron_ext.common.arguments import Parser, positive
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Level
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Config
from megatron_ext.job.layouts import model_flags, no_layout, nothing_fits
from megatron_ext.planner import caveats, hardware, report, search

_MOST_GPUS = 2**20


def _require_known_costs(config: Config, on_gpu: bool) -> None:
    """Only a plugin's parts are measured, so only they need torch."""
    if not architecture_of(config).has_plugin_parts:
        return
    train.import_for_cpu_ranks()
    from megatron_ext.nn.plugin_costs import cost_problems

    if problems := list(cost_problems(config, on_gpu)):
        raise InputError(*problems)


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext plan", __doc__)
    parser.add_argument("--gpus", type=positive, required=True, metavar="N", help="on all nodes together")
    parser.add_argument("--gpu", required=True, metavar="NAME", help=f"{', '.join(hardware.KNOWN)}, or a YAML file")
    parser.add_argument("--gpus-per-node", type=positive, default=8, metavar="N", help="[8]")
    parser.add_argument("--json", action="store_true", help="print the layouts as JSON")
    parser.add_argument("--all", action="store_true", help="list every valid layout, fitting or not")
    options, flags = parser.parse_with_flags(argv, "Layout flags are held fixed. No data or learning rate is needed.")
    if options.gpus > _MOST_GPUS:
        raise InputError(f"--gpus {options.gpus} is over the limit of {_MOST_GPUS:,}")
    given, vocab = model_flags(flags, ["global_batch_size"])
    machine = hardware.Machine(hardware.find(options.gpu), options.gpus_per_node)
    config = resolve(given, vocab=vocab)
    _require_known_costs(config, machine.on_gpu)
    if not (plans := search.ranked(given, vocab, options.gpus, machine, wide_tp=options.all)):
        raise no_layout(given, options.gpus)
    if not plans[0].fits:
        print(nothing_fits(given, vocab, plans, machine), file=sys.stderr if options.json else sys.stdout)
    notes = [*caveats.choices(given, plans[0], machine), *caveats.backing(plans[0], machine)]
    if options.json:
        shown = (plan for plan in plans if plan.fits or options.all)
        texts = [note.text if note.level is Level.NOTE else str(note) for note in notes]
        print(
            json.dumps([report.as_json(plan, machine) | {"notes": texts if plan is plans[0] else []} for plan in shown])
        )
    elif options.all:
        print(report.all_of(plans))
    elif plans[0].fits:
        size = f"{architecture_of(config).size_in_words(text.count)} in {config.precision.name}"
        fitting = f"{sum(plan.fits for plan in plans):,} of {text.plural(len(plans), 'layout')} fit"
        print(text.printable(f"{size} on {options.gpus:,} × {machine.gpu.name}: {fitting}.\n"))
        print(report.best_few(plans, machine))
        only_offloaded = all(plan.config.memory.cpu_offload for plan in plans if plan.fits)
        if only_offloaded and (enough := search.fewest_gpus(given, vocab, options.gpus, machine)):
            print(f"Without offload it would take {enough:,} GPUs.")
        if config.data.reset_attention_mask and "mean_document_length" not in given:
            print(f"Documents are taken to have {config.data.mean_document_length:,} tokens (--mean-document-length).")
    for note in () if options.json else notes:
        print(text.printable(str(note)))
