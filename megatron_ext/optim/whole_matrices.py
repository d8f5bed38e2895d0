"""What the rules over whole matrices share: the rounds that give each matrix an owner, and the use of its update."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_ext.architecture.matrix_jobs import Work, batches_of
from megatron_ext.architecture.update import Rule, is_updated_whole, rule_of
from megatron_ext.config.schema import Config
from megatron_ext.optim.owners import MatrixJob, Portion, Round, deal
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import Observer, Shard, Sharing
from megatron_ext.runtime.device import DTYPES


def _jobs(sharing: Sharing, config: Config) -> Iterator[MatrixJob]:
    work = Work(config)
    for placement in sharing.placements:
        weight = placement.stored.weight
        if is_updated_whole(weight, config.optimizer):
            size = math.prod(weight.shape[1:] if weight.of_experts else placement.local_shape)
            for batch in batches_of(weight, config.parallel.ep):
                cost = len(batch) * work.cost(weight)
                yield MatrixJob(placement, range(batch.start * size, batch.stop * size), cost)


class WholeMatrices:
    """Its step is a collective, in which a rank with no shard takes part too."""

    def __init__(self, shards: list[Shard], sharings: list[Sharing], config: Config, world: World) -> None:
        self._shards, self._masters = shards, [shard.master for shard in shards]
        self._rules = [rule_of(shard.placement.stored.weight, config) for shard in shards]
        self._indices = {id(shard.placement): index for index, shard in enumerate(shards)}
        self._like = torch.empty(0, dtype=DTYPES[Work(config).precision], device=world.device)
        self.rounds: list[Round] = []
        for sharing in sharings:
            tp = None if sharing.of_experts or config.parallel.tp == 1 else world.groups.tp
            self.rounds += deal(list(_jobs(sharing, config)), sharing, tp)

    def _views(self, tensors: list[Tensor], portions: list[Portion]) -> list[Tensor]:
        """Of `tensors`, which has one for each shard."""
        places = ((self._indices[id(job.placement)], span) for job, span in portions)
        return [tensors[index][span.start - self._shards[index].span.start :][: len(span)] for index, span in places]

    def _apply(self, portions: list[Portion], joined: Tensor, lr: float, observe: Observer | None) -> None:
        masters = self._views(self._masters, portions)
        updates = joined.to(masters[0].device).split([len(span) for _, span in portions])
        shards = [self._indices[id(job.placement)] for job, _ in portions]
        by_rule: dict[Rule, list[int]] = defaultdict(list)
        for index, shard in enumerate(shards):
            by_rule[self._rules[shard]].append(index)
        for rule, indices in by_rule.items():
            rate = lr * rule.lr_factor
            decay = rate * rule.weight_decay
            if observe:
                for index in indices:
                    observe(self._shards[shards[index]], (masters[index] * decay).add_(updates[index], alpha=rate))
            moved = [masters[index] for index in indices]
            torch._foreach_mul_(moved, 1 - decay)
            torch._foreach_add_(moved, [updates[index] for index in indices], alpha=-rate)
