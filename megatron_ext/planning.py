"""From flags to the planner: what `plan`, `verify` and --auto-parallel share. No torch import."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ext import text
from megatron_ext.checkpoint.start import with_checkpoint
from megatron_ext.config import schema, validate
from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.errors import InputError, collect
from megatron_ext.planner import report, search
from megatron_ext.planner.hardware import Machine
from megatron_ext.tokenizer import load_tokenizer


def model_flags(argv: Sequence[str], required: Sequence[str], needs_vocab: bool = True) -> tuple[dict[str, Any], int]:
    """The checked flags and the vocabulary, for a command that needs no data."""
    parsed, vocab = parse(argv), 0
    if "num_layers" not in parsed.values:
        parsed.values.pop("save", None)
        with_checkpoint(parsed)
    given, config = parsed.values, resolve(parsed.values)
    parsed.problems += validate.missing({*given, *parsed.failed}, [*validate.MODEL_REQUIRED, *required])
    if all(name in given for name in validate.MODEL_REQUIRED):
        parsed.problems += validate.model_problems(config.model, given)
    # Some flags need a ZeRO stage, which is still to be chosen.
    stage = {"zero_stage": 2} if "zero_shard_size" in given else {}
    parsed.problems += validate.conflicts(resolve(stage | given), given)
    if needs_vocab and not parsed.failed.intersection(vars(config.tokenizer)):
        with collect(parsed.problems):
            vocab = _vocab(config.tokenizer)
    if parsed.problems:
        raise InputError(*parsed.problems)
    for note in parsed.notes:
        print(text.printable(f"note: {note}"), file=sys.stderr)
    return given, vocab


def _vocab(flags: schema.Tokenizer) -> int:
    """With a size given, a real tokenizer's files need not be at hand."""
    is_real = flags.tokenizer_model or flags.vocab_file or flags.tokenizer_type not in ("", "NullTokenizer")
    return flags.vocab_size if is_real and flags.vocab_size else load_tokenizer(flags).size


def no_layout(given: Mapping[str, Any], gpus: int) -> InputError:
    """The problems of the simplest layout that the fixed flags leave."""
    config = resolve({"micro_batch_size": 1, **given}, gpus)
    return InputError(f"no layout of this model and batch is valid on {gpus} ranks", *validate.layout_problems(config))


def nothing_fits(given: Mapping[str, Any], vocab: int, plans: list[search.Plan], machine: Machine) -> str:
    gpus, least = (
        plans[0].config.world_size,
        min(plans, key=lambda plan: (plan.config.memory.cpu_offload, plan.memory.total)),
    )
    enough = search.fewest_gpus(given, vocab, gpus, machine)
    remedy = (
        f"The fewest that would is {enough:,}."
        if enough
        else "No number of them would; shorten the sequence, or free a layout flag."
    )
    return text.printable(
        f"No layout fits on {gpus:,} × {machine.gpu.name}, of which {text.size(machine.usable_bytes)} can be used: the "
        f"smallest without offload needs {text.size(least.memory.total)} ({report.title(least)}). {remedy}"
    )


def choose(given: Mapping[str, Any], vocab: int, ranks: int, machine: Machine) -> search.Plan:
    if not (plans := search.ranked(given, vocab, ranks, machine)):
        raise no_layout(given, ranks)
    if not plans[0].fits:
        raise InputError(f"--auto-parallel: {nothing_fits(given, vocab, plans, machine)}")
    return plans[0]
