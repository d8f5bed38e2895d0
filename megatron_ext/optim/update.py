"""Gives each shard to the step of its weight's rule."""

from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor

from megatron_ext.architecture.plugin_rule import plugin_rule
from megatron_ext.architecture.update import rule_of
from megatron_ext.config.schema import Config
from megatron_ext.optim.adamw import AdamW
from megatron_ext.optim.muon import Muon
from megatron_ext.optim.plugin_rule import PluginStep
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import DataParallel, Observer, Shard


class Step(Protocol):
    def state(self) -> Iterator[tuple[str, Shard, Tensor]]: ...

    def step(
        self,
        gradients: list[Tensor],
        factor: float,
        number: int,
        lr: float,
        vocabulary_lr: float,
        observe: Observer | None,
    ) -> None: ...


class Update:
    def __init__(self, weights: DataParallel, config: Config, world: World) -> None:
        self._shards = weights.shards
        rules = [rule_of(shard.placement.stored.weight, config).name for shard in self._shards]
        makers: dict[str, Callable[[list[Shard]], Step]] = {"adamw": lambda shards: AdamW(shards, config)}
        if config.optimizer.muon:
            makers["muon"] = lambda shards: Muon(shards, weights.sharings(), config, world)
        elif declared := plugin_rule(config):
            makers["plugin"] = lambda shards: PluginStep(shards, weights.sharings(), config, world, declared)
        self._steps: list[tuple[Step, list[int]]] = []
        for name, make in makers.items():
            indices = [index for index, rule in enumerate(rules) if rule == name]
            self._steps.append((make([self._shards[index] for index in indices]), indices))

    def state(self) -> Iterator[tuple[str, Shard, Tensor]]:
        """Each flat tensor of state, with its name and its shard."""
        for step, _ in self._steps:
            yield from step.state()

    def owners_shards(self) -> set[Shard]:
        """Those of a plugin's state, which are no weight's shards, and which no other rank has."""
        return {shard for _, shard, _ in self.state()} - set(self._shards)

    def tensors(self) -> Iterator[Tensor]:
        yield from (shard.master for shard in self._shards)
        yield from (tensor for _, _, tensor in self.state())

    def step(
        self,
        gradients: list[Tensor],
        factor: float,
        number: int,
        lr: float,
        vocabulary_lr: float,
        observe: Observer | None,
    ) -> None:
        """Update number `number`, from 1, by the gradients times `factor`."""
        for step, indices in self._steps:
            step.step([gradients[index] for index in indices], factor, number, lr, vocabulary_lr, observe)
