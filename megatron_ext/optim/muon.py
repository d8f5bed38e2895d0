"""Muon over flat shards: the momentum stays in them, and each whole matrix is orthogonalized by its owner."""

from collections.abc import Iterator
from functools import partial
from itertools import repeat

import torch
from torch import Tensor

from megatron_ext.config.schema import Config
from megatron_ext.optim.newton_schulz import orthogonalize
from megatron_ext.optim.owners import Portion
from megatron_ext.optim.whole_matrices import WholeMatrices
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import Observer, Shard, Sharing


class Muon(WholeMatrices):
    def __init__(self, shards: list[Shard], sharings: list[Sharing], config: Config, world: World) -> None:
        super().__init__(shards, sharings, config, world)
        self._config, self._width_mult = config.optimizer, config.model.width_mult
        self._momenta = [torch.zeros_like(shard.master) for shard in shards]

    def state(self) -> Iterator[tuple[str, Shard, Tensor]]:
        return zip(repeat("momentum_buffer"), self._shards, self._momenta)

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
