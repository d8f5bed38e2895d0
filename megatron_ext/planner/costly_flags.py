"""Finds the flags that hold a job back, by planning it again without each of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext import validation
from megatron_ext.config.resolve import ACCOUNTING_FLAGS, END_STAGE_FLAGS, INTERLEAVING_FLAGS, PIPELINE_FLAGS
from megatron_ext.config.schema import FLAGS
from megatron_ext.planner import search
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.search import Plan

# Just beyond the planner's error between two layouts of one job.
LEAST_GAIN = 1.05
# Flags that make one choice together. Each other flag is a choice of its own.
_TOGETHER = (
    ("zero_stage", "use_distributed_optimizer", "zero_shard_size"),
    ("recompute_granularity", "recompute_activations", "recompute_method", "recompute_num_layers"),
    INTERLEAVING_FLAGS,
    (*END_STAGE_FLAGS, *ACCOUNTING_FLAGS),
)
# They cost time or memory, and the planner does not choose them. None changes what is learned, beyond rounding.
_BESIDE_THE_LAYOUT = (
    "compile",
    "transformer_impl",
    "no_overlap_p2p_communication",
    "tp_comm_overlap",
    "cp_comm_type",
    "async_save",
)


@dataclass(frozen=True)
class Change:
    """A change of the flags after which the job is faster, or fits at last."""

    dropped: tuple[str, ...]
    added: dict[str, Any]
    plan: Plan


def best_plan(given: Mapping[str, Any], like: Plan, machine: Machine) -> Plan | None:
    """On the GPUs of `like`. None if nothing fits, or the trainer would refuse these flags."""
    plans = search.ranked(given, like.config.vocab, like.config.world_size, machine)
    if not plans or not plans[0].fits:
        return None
    config = plans[0].config
    is_refused = any(validation.conflicts(config, given)) or (machine.on_gpu and any(validation.gpu_problems(config)))
    return None if is_refused else plans[0]


def gain(plan: Plan, over: Plan) -> float:
    return plan.tokens_per_s_per_gpu / over.tokens_per_s_per_gpu


def _group_of(name: str) -> tuple[str, ...]:
    return next((group for group in _TOGETHER if name in group), (name,))


def _choices(given: Mapping[str, Any], names: Sequence[str]) -> list[tuple[str, ...]]:
    """The given flags among `names`, by the choice that they make."""
    groups = (_group_of(name) for name in names if name in given)
    return [tuple(name for name in group if name in given) for group in dict.fromkeys(groups)]


class _Trials:
    def __init__(self, given: Mapping[str, Any], best: Plan, machine: Machine) -> None:
        self._given, self._best, self._machine = given, best, machine

    def change(self, dropped: Sequence[str], **added: Any) -> Change | None:
        """None unless it helps."""
        if "pipeline_model_parallel_size" in dropped:  # the sizes of its stages go with it
            dropped = [*dropped, *(name for name in PIPELINE_FLAGS if name in self._given and name not in dropped)]
        kept = {name: value for name, value in self._given.items() if name not in dropped}
        plan = best_plan(kept | added, self._best, self._machine)
        helps = plan and (not self._best.fits or gain(plan, self._best) > LEAST_GAIN)
        return Change(tuple(dropped), added, plan) if plan and helps else None

    def each_alone(self, choices: Sequence[tuple[str, ...]]) -> list[Change]:
        return [change for choice in choices if (change := self.change(choice))]

    def fewest_of(self, choices: Sequence[tuple[str, ...]], together: Change) -> Change:
        """Put back each choice that the gain does not depend on."""
        fewest = together
        for choice in choices:
            trial = self.change([name for name in fewest.dropped if name not in choice])
            if trial and (not self._best.fits or gain(together.plan, trial.plan) <= 1 + search.TIE):
                fewest = trial
        return fewest


def changes(given: Mapping[str, Any], best: Plan, machine: Machine) -> Iterator[Change]:
    """Single choices, the costliest first. Then those that help more together than any does alone."""
    trials, layout = _Trials(given, best, machine), _choices(given, search.LAYOUT_FLAGS)
    others = [name for name in _BESIDE_THE_LAYOUT if given.get(name, FLAGS[name].default) != FLAGS[name].default]
    choices = [*layout, *_choices(given, others)]
    together = trials.change([name for choice in choices for name in choice]) if choices else None
    # A layout flag that the free plan agrees with is not what costs the time. Of the others, one may help and one hurt.
    if together and best.fits:
        held, free = best.config.flags(), together.plan.config.flags()
        free[search.EP_OVERLAP] = True  # as it would be, if that plan kept EP
        layout = [choice for choice in layout if any(held[name] != free[name] for name in _group_of(choice[0]))]
        choices = [*layout, *_choices(given, others)]
        together = replace(together, dropped=tuple(name for choice in choices for name in choice))
    alone = trials.each_alone(choices if together or others else [])
    alone.sort(key=lambda change: -change.plan.tokens_per_s_per_gpu)
    yield from alone
    if together and choices and (not alone or (best.fits and gain(together.plan, alone[0].plan) > LEAST_GAIN)):
        yield trials.fewest_of(choices, together)
    if best.fits and best.config.parallel.sequence_parallel and "tp_comm_overlap" not in given:
        on_this_layout = _Trials({**given, **best.flags}, best, machine)
        yield from filter(None, [on_this_layout.change((), tp_comm_overlap=True)])
