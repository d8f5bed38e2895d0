"""A plugin's update rule. The owner of a matrix keeps its state, which may have any shape, and never travels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from megatron_ext.architecture import Role, Weight
from megatron_ext.architecture.plugin_rule import PluginRule, Shape
from megatron_ext.architecture.update import rule_of
from megatron_ext.common.errors import InputError, RunError
from megatron_ext.config.plugins import users_code
from megatron_ext.config.schema import Config
from megatron_ext.optim.owners import MatrixJob, Portion
from megatron_ext.optim.whole_matrices import WholeMatrices
from megatron_ext.parallel import placement
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import Observer, Shard, Sharing
from megatron_ext.runtime.device import HOST


@dataclass(frozen=True)
class Matrix:
    """What a rule is told of a matrix, beside its gradient and its state."""

    # Its weight's name in a block, and its place among that weight's experts and fused matrices.
    name: str
    layer: int
    expert: int | None
    section: int
    # The update's number, from 1, and this matrix's learning rate in it.
    step: int
    lr: float
    flags: SimpleNamespace
    # Only for a rule that `reads_weights`.
    weights: Tensor | None


def _experts_of(job: MatrixJob) -> range:
    """By their numbers in the whole layer. A dense weight counts as one expert."""
    if not job.weight.of_experts:
        return range(1)
    size, (first,) = math.prod(job.weight.own_shape), job.placement.runs[0].index
    return range(first + job.span.start // size, first + job.span.stop // size)


def _state_shard(job: MatrixJob, size: int, device: torch.device) -> Shard:
    """A checkpoint has a row for each expert, in which the tensors of its fused matrices follow each other."""
    stored, experts = job.placement.stored, _experts_of(job)
    weight = Weight(job.weight.name, (job.weight.shape[0] if job.weight.of_experts else 1, size), Role.STATE)
    stored = replace(stored, weight=weight, shape=(*stored.shape[: len(stored.index)], *weight.shape))
    place = placement.whole(stored, (placement.RowRun(0, experts.start, len(experts)),), (len(experts), size))
    return Shard(place, range(len(experts) * size), torch.zeros(len(experts) * size, device=device))


def _sections(matrix: Tensor, weight: Weight) -> tuple[Tensor, ...]:
    """Views, each as [groups, rows of a group, columns]."""
    return matrix.unflatten(0, (-1, sum(weight.row_runs))).split(weight.row_runs, dim=1)


def _copy(section: Tensor) -> Tensor:
    return section.clone(memory_format=torch.contiguous_format).flatten(0, 1)


class PluginStep(WholeMatrices):
    def __init__(
        self, shards: list[Shard], sharings: list[Sharing], config: Config, world: World, rule: PluginRule
    ) -> None:
        super().__init__(shards, sharings, config, world)
        self._rule, self._config = rule, config
        device, jobs = HOST if config.memory.cpu_offload else world.device, [r.owned for r in self.rounds if r.owned]
        self._shapes = {job: rule.state_shapes(job.weight) for job in jobs}
        self._states = {
            job: {name: _state_shard(job, size, device) for name, size in rule.state_sizes(job.weight).items()}
            for job in jobs
        }

    def state(self) -> Iterator[tuple[str, Shard, Tensor]]:
        return ((name, shard, shard.master) for shards in self._states.values() for name, shard in shards.items())

    def step(
        self,
        gradients: list[Tensor],
        factor: float,
        number: int,
        lr: float,
        vocabulary_lr: float,
        observe: Observer | None,
    ) -> None:
        for one in self.rounds:
            whole, weights = one.collect(partial(self._read, gradients), self._like), None
            if self._rule.declared.reads_weights:
                weights = one.collect(partial(self._read, self._masters), self._like)
            if one.owned and whole is not None:
                self._into_updates(one.owned, whole.mul_(factor), weights, number, lr)
            for portions, updates in one.distribute(whole, self._like):
                self._apply(portions, updates, lr, observe)

    def _read(self, tensors: list[Tensor], portions: list[Portion]) -> Tensor:
        return torch.cat(self._views(tensors, portions)).to(self._like)

    def _into_updates(self, job: MatrixJob, gradients: Tensor, weights: Tensor | None, number: int, lr: float) -> None:
        """In place, on [experts, outputs, inputs]. Offloaded state comes to the device for as long as this takes."""
        weight, layer, experts = job.weight, job.placement.stored.layer, _experts_of(job)
        assert layer is not None
        rate = lr * rule_of(weight, self._config).lr_factor
        rows = {name: s.master.to(gradients.device).view(len(experts), -1) for name, s in self._states[job].items()}
        for index, expert in enumerate(experts):
            states = _cut({name: tensor[index] for name, tensor in rows.items()}, self._shapes[job])
            for section, (gradient, state) in enumerate(zip(_sections(gradients[index], weight), states, strict=True)):
                own = None if weights is None else _copy(_sections(weights[index], weight)[section])
                place = layer, expert if weight.of_experts else None, section
                matrix = Matrix(weight.name, *place, number, rate, self._rule.flags, own)
                gradient.copy_(self._update(_copy(gradient), state, matrix).unflatten(0, gradient.shape[:2]))
        for name, shard in self._states[job].items():
            if shard.master.device != gradients.device:
                shard.master.copy_(rows[name].flatten())

    def _update(self, gradient: Tensor, state: dict[str, Tensor], matrix: Matrix) -> Tensor:
        shape, given = gradient.shape, SimpleNamespace(**state)
        rule = f"--plugin {self._rule.source}: the rule {self._config.optimizer.optimizer!r}"
        try:
            with users_code(self._rule.source):
                update = self._rule.declared.update(gradient, given, matrix)
        except InputError as error:
            raise RunError(f"{error} (for {matrix.name} of layer {matrix.layer}, in update {matrix.step:,})") from None
        if not isinstance(update, Tensor) or update.shape != shape:
            found = list(update.shape) if isinstance(update, Tensor) else type(update).__name__
            raise RunError(f"{rule} returns {found} for {matrix.name}; return a tensor of the shape {list(shape)}")
        if lost := [name for name, tensor in vars(given).items() if tensor is not state.get(name)]:
            raise RunError(f"{rule} sets state.{lost[0]}, which would be lost; declare it, and change it in place")
        return update.detach()


def _cut(rows: dict[str, Tensor], shapes: list[dict[str, Shape]]) -> list[dict[str, Tensor]]:
    """Views of each fused matrix's state."""
    states: list[dict[str, Tensor]] = [{} for _ in shapes]
    for name, row in rows.items():
        for state, own in zip(states, shapes, strict=True):
            if name in own:
                size = math.prod(own[name])
                state[name], row = row[:size].view(own[name]), row[size:]
    return states
