"""A recipe's phases. Each has the flags that all of them share, and its own in their place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from megatron_ext.config import schema
from megatron_ext.config.flag import Flag, spell
from megatron_ext.config.schema import FLAGS, STRETCH_FLAGS
from megatron_ext.config.setting import Choices, Phase

# The weights have learned these, so they hold for the later phases too.
CARRIED_FLAGS = (*STRETCH_FLAGS, "max_position_embeddings")
_OF_THE_WHOLE_RUN = (
    *("save", "load", "ckpt_step", "finetune", "pretrained_checkpoint", "branch_from", "eval_only", "metrics_file"),
    *("wandb_project", "wandb_exp_name", "wandb_entity", "accept_plugins", "exclude_documents", "iterations_to_skip"),
    *schema.names_in(schema.TokenizerFlags),
)


def displaced_by(choices: Choices) -> set[str]:
    """The same flags, and those that say the same in another way."""
    # A switch that is turned off names no other way.
    names = [name for name, value in choices.values.items() if name in FLAGS and value is not False]
    return {*choices.values, *choices.turned_off, *(other for name in names for other in FLAGS[name].replaces)}


def overridden(choices: Choices, others: Choices) -> Choices:
    gone = displaced_by(others)
    values = {name: value for name, value in choices.values.items() if name not in gone}
    return Choices(values | others.values, choices.turned_off - gone | others.turned_off)


def in_phase(shared: Choices, phases: Sequence[Phase], index: int) -> Choices:
    for phase in phases[:index]:
        shared = overridden(shared, phase.own.only(CARRIED_FLAGS))
    return overridden(shared, phases[index].own)


def misplaced(phase: Phase, flags: Mapping[str, Flag]) -> Iterator[tuple[str, str]]:
    """Each flag that no phase may have as its own, with the reason."""
    for name in (*phase.own.values, *phase.own.turned_off):
        if name in _OF_THE_WHOLE_RUN:
            yield name, f"{spell(name)} holds for the whole run; move it out of `phases`"
        elif flags[name].defines_weights and name not in CARRIED_FLAGS:
            yield name, f"{spell(name)} shapes the model, which all phases share; move it out of `phases`"


def without(phase: Phase, names: Sequence[str]) -> Phase:
    own = phase.own
    return replace(phase, own=own.only([name for name in (*own.values, *own.turned_off) if name not in names]))
