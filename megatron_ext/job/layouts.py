"""From flags to the planner: what `plan`, `verify` and --auto-parallel share. No torch import."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from megatron_ext import validation
from megatron_ext.architecture import describe
from megatron_ext.architecture.terms import loss_terms, recorded_by_parts
from megatron_ext.checkpoint import inheritance
from megatron_ext.checkpoint.start import Start
from megatron_ext.common import text
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.notes import Note
from megatron_ext.config import schema
from megatron_ext.config.parse import parse
from megatron_ext.config.phases import in_phase, overridden
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Config
from megatron_ext.config.setting import Choices, Parsed
from megatron_ext.planner import caveats, report, search
from megatron_ext.planner.hardware import GPU, KNOWN, Machine
from megatron_ext.tokenizer import load_tokenizer
from megatron_ext.validation.kernels import FP8_CARDS, card_problems


@dataclass(frozen=True)
class Checked:
    """The flags of a phase. A run that has no phases is one, with no name."""

    name: str
    flags: dict[str, Any]
    vocab: int
    notes: list[Note]


def require_a_model(config: Config, parsed: Parsed) -> None:
    """Most checks read the architecture, so a fault that leaves none ends them."""
    try:
        is_sized = all(name in parsed.values for name in validation.MODEL_REQUIRED)
        describe(config.model, config.vocab, config.plugins if is_sized else config.plugins.without_blocks())
        loss_terms(config)
        if is_sized:
            recorded_by_parts(config)
    except InputError as error:
        # A plugin that did not load has been told of, and would have had the activation.
        raise InputError(*parsed.problems, *([] if "plugin" in parsed.failed else error.problems)) from None


def checked_phases(argv: Sequence[str], required: Sequence[str], needs_vocab: bool = True) -> list[Checked]:
    """The phase in which the run stands and each later one, for a command that needs no data."""
    bare = parse(argv)
    start = inheritance.with_checkpoint(parsed := deepcopy(bare))
    # Flags that describe the model can be planned for where the checkpoint is not at hand.
    if "load" in parsed.failed and "num_layers" in bare.values:
        start = inheritance.with_checkpoint(parsed := bare, Start())
    if not (recipe := start.recipe):
        return [Checked("", parsed.values, _checked_vocab(parsed, start, required, needs_vocab), parsed.notes)]
    found, later = [], Choices(parsed.inherited | bare.given, frozenset(bare.turned_off))
    if parsed.problems:
        raise InputError(*parsed.problems)
    for index, name in list(enumerate(recipe.names))[recipe.index :]:
        if index > recipe.index:
            choices = in_phase(overridden(Choices(recipe.shared), later), recipe.phases, index)
            if "max_position_embeddings" in parsed.inherited and not resolve(choices.values).model.learned_positions:
                own = in_phase(bare.choices, recipe.phases, index).values  # else it grows with the samples
                choices.values["max_position_embeddings"] = own.get("max_position_embeddings", 0)
            parsed = Parsed(choices.values, inherited=parsed.inherited, turned_off=set(choices.turned_off))
        with in_phase_named(name):
            found.append(
                Checked(name, parsed.values, _checked_vocab(parsed, start, required, needs_vocab), parsed.notes)
            )
    return found


@contextmanager
def in_phase_named(name: str) -> Iterator[None]:
    """Says of the block's input errors which phase they are in, if there is one."""
    try:
        yield
    except InputError as error:
        if not name:
            raise
        raise InputError(*(f"in phase {name!r}, {problem}" for problem in error.problems)) from None


def tell_notes(phases: Sequence[Checked]) -> None:
    for note in dict.fromkeys(note for phase in phases for note in phase.notes):
        print(text.printable(str(note)), file=sys.stderr)


def _checked_vocab(parsed: Parsed, start: Start, required: Sequence[str], needs_vocab: bool) -> int:
    vocab, given, config = 0, parsed.values, resolve(parsed.values)
    require_a_model(config, parsed)
    parsed.problems += validation.missing({*given, *parsed.failed}, [*validation.MODEL_REQUIRED, *required])
    if all(name in given for name in validation.MODEL_REQUIRED):
        parsed.problems += validation.model_problems(config.model, given, config.plugins)
    # Some flags need a ZeRO stage, which is still to be chosen.
    stage = {"zero_stage": 2} if "zero_shard_size" in given else {}
    parsed.problems += validation.conflicts(resolve(stage | given), given)
    parsed.problems += inheritance.waste_problems(config, parsed, start)
    if needs_vocab and not parsed.failed.intersection(vars(config.tokenizer)):
        with collect(parsed.problems):
            vocab = _vocab(config.tokenizer)
    if parsed.problems:
        raise InputError(*parsed.problems)
    return vocab


def _vocab(flags: schema.TokenizerFlags) -> int:
    """With a size given, a real tokenizer's files need not be at hand."""
    is_real = flags.tokenizer_model or flags.vocab_file or flags.tokenizer_type not in ("", "NullTokenizer")
    return flags.vocab_size if is_real and flags.vocab_size else load_tokenizer(flags).size


def fp8_card_problems(config: Config, gpu: GPU) -> Iterator[str]:
    """None for a card whose description does not tell."""
    if gpu.compute_capability:
        yield from card_problems(config, gpu.name, gpu.compute_capability)
    elif gpu.name in KNOWN:  # another maker's, which has FP8 without blocks
        yield from card_problems(config, gpu.name, FP8_CARDS["tensorwise"][0])


def no_layout(given: Mapping[str, Any], gpus: int, on_gpu: bool) -> InputError:
    """The problems of the simplest layout that the fixed flags leave."""
    config = resolve({"micro_batch_size": 1, **given}, gpus)
    problems = [*validation.layout_problems(config)] or [*validation.device_problems(config, on_gpu)]
    return InputError(f"no layout of this model and batch is valid on {gpus} ranks", *problems)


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
        raise no_layout(given, ranks, machine.on_gpu)
    if not plans[0].fits:
        ways = "".join(f"\n    {note.text}" for note in caveats.choices(given, plans[0], machine))
        raise InputError(f"--auto-parallel: {nothing_fits(given, vocab, plans, machine)}{ways}")
    return plans[0]
