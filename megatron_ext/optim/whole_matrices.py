"""What the rules over whole matrices share: the rounds that give each matrix an owner, and the use of its update."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_ext.architecture import matrix_jobs
from megatron_ext.architecture.update import Rule, rule_of
from megatron_ext.config.schema import Config
from megatron_ext.optim.owners import MatrixJob, Portion, Round, deal
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import Observer, Shard, Sharing
from megatron_ext.runtime.device import DTYPES


def _jobs(sharing: Sharing, config: Config) -> Iterator[MatrixJob]:
    for placement in sharing.placements:
        weight = placement.stored.weight
        if rule_of(weight, config).is_over_matrices:
            size = math.prod(weight.shape[1:] if weight.of_experts else placement.local_shape)
            for batch in matrix_jobs.batches_of(weight, config.parallel.ep):
                cost = len(batch) * matrix_jobs.cost_of(weight, config)
                yield MatrixJob(placement, range(batch.start * size, batch.stop * size), cost)


class WholeMatrices:
    """Its step is a collective, in which a rank with no shard takes part too."""

    def __init__(self, shards: list[Shard], sharings: list[Sharing], config: Config, world: World) -> None:
        self._shards, self._masters = shards, [shard.master for shard in shards]
        self._rules = [rule_of(shard.placement.stored.weight, config) for shard in shards]
        self._indices = {id(shard.placement): index for index, shard in enumerate(shards)}
        self._like = torch.empty(0, dtype=DTYPES[matrix_jobs.precision_of(config)], device=world.device)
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
