"""Muon over flat shards: the momentum stays in them, and each whole matrix is orthogonalized by its owner."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megatron_ext.architecture import muon
from megatron_ext.architecture.update import rule_of
from megatron_ext.config.schema import Config
from megatron_ext.optim.newton_schulz import orthogonalize
from megatron_ext.optim.owners import MatrixJob, Portion, Round, deal
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import Observer, Shard, Sharing
from megatron_ext.runtime.device import DTYPES


def _jobs(sharing: Sharing, config: Config) -> Iterator[MatrixJob]:
    for placement in sharing.placements:
        weight = placement.stored.weight
        if rule_of(weight, config).name == "muon":
            size = math.prod(weight.shape[1:] if weight.of_experts else placement.local_shape)
            for batch in muon.batches_of(weight, config.parallel.ep):
                flops = len(batch) * muon.flops_of(weight, config.optimizer)
                yield MatrixJob(placement, range(batch.start * size, batch.stop * size), flops)


class Muon:
    """Its step is a collective, in which a rank with no shard takes part too."""

    def __init__(self, shards: list[Shard], sharings: list[Sharing], config: Config, world: World) -> None:
        self._config, self._shards, self._width_mult = config.optimizer, shards, config.model.width_mult
        self._momenta = [torch.zeros_like(shard.master) for shard in shards]
        self._masters = [shard.master for shard in shards]
        self.moments = {"momentum_buffer": self._momenta}
        self._indices = {id(shard.placement): index for index, shard in enumerate(shards)}
        self._like = torch.empty(0, dtype=DTYPES[muon.precision_of(config)], device=world.device)
        self.rounds: list[Round] = []
        for sharing in sharings:
            tp = None if sharing.of_experts or config.parallel.tp == 1 else world.groups.tp
            self.rounds += deal(list(_jobs(sharing, config)), sharing, tp)

    def step(
        self,
        gradients: list[Tensor],
        factor: float,
        number: int,
        lr: float,
        vocabulary_lr: float,
        observe: Observer | None,
    ) -> None:
        beta = self._config.muon_momentum
        if gradients:
            torch._foreach_mul_(self._momenta, beta)
            torch._foreach_add_(self._momenta, gradients, alpha=(1 - beta) * factor)
        for one in self.rounds:
            whole = one.collect(partial(self._directions, gradients, factor), self._like)
            if one.owned and whole is not None:
                orthogonalize(whole, one.owned.weight, self._config, self._width_mult)
            for portions, updates in one.distribute(whole, self._like):
                self._apply(portions, updates, lr, observe)

    def _views(self, tensors: list[Tensor], portions: list[Portion]) -> list[Tensor]:
        """Of `tensors`, which has one for each shard."""
        places = ((self._indices[id(job.placement)], span) for job, span in portions)
        return [tensors[index][span.start - self._shards[index].span.start :][: len(span)] for index, span in places]

    def _directions(self, gradients: list[Tensor], factor: float, portions: list[Portion]) -> Tensor:
        beta, momenta = self._config.muon_momentum, self._views(self._momenta, portions)
        sizes = [len(span) for _, span in portions]
        joined = momenta[0].new_empty(sum(sizes), dtype=self._like.dtype)
        if self._config.muon_use_nesterov and beta:
            # Over beta, which the iteration's norm takes out again.
            for momentum, gradient, out in zip(
                momenta, self._views(gradients, portions), joined.split(sizes), strict=True
            ):
                torch.add(momentum, gradient, alpha=(1 - beta) * factor / beta, out=out)
        else:
            torch._foreach_copy_(joined.split(sizes), momenta)
        return joined.to(self._like.device)

    def _apply(self, portions: list[Portion], joined: Tensor, lr: float, observe: Observer | None) -> None:
        masters = self._views(self._masters, portions)
        updates = joined.to(masters[0].device).split([len(span) for _, span in portions])
        by_rate: dict[float, list[int]] = defaultdict(list)
        for index, (job, _) in enumerate(portions):
            by_rate[lr * job.weight.lr_factor].append(index)
        for rate, indices in by_rate.items():
            decay = rate * self._config.weight_decay
            if observe:
                for index in indices:
                    shard = self._shards[self._indices[id(portions[index].job.placement)]]
                    observe(shard, (masters[index] * decay).add_(updates[index], alpha=rate))
            moved = [masters[index] for index in indices]
            torch._foreach_mul_(moved, 1 - decay)
            torch._foreach_add_(moved, [updates[index] for index in indices], alpha=-rate)
