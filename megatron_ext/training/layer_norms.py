"""Each layer's gradient, weight and update norm in one iteration."""

import numpy as np
import torch
from torch import Tensor

from megatron_ext.architecture import Role, architecture_of
from megatron_ext.metrics.records import Record
from megatron_ext.parallel.zero.interface import Shard
from megatron_ext.parallel.zero.ownership import squares
from megatron_ext.training.trainer import Trainer


class LayerNorms:
    """Made before the update, which overwrites the gradients."""

    def __init__(self, trainer: Trainer, unscale: float) -> None:
        self._trainer, self._shards = trainer, trainer.weights.shards
        self._names = ["embedding", *map(str, range(len(architecture_of(trainer.config).layers))), "output"]
        self._gradients = self._squares(trainer.gradients) * unscale**2
        self._changes = {shard: shard.master.new_zeros((), dtype=torch.float64) for shard in self._shards}

    def observe(self, shard: Shard, change: Tensor) -> None:
        self._changes[shard] += squares([change])[0]

    def record(self) -> Record:
        """A collective, and one more wait for the device."""
        by_layer = np.zeros((3, len(self._names)))
        if self._shards:
            weights = self._squares([shard.master for shard in self._shards])
            changes = self._trainer.ownership.counted(torch.stack(list(self._changes.values())))
            by_shard = np.array(torch.stack([self._gradients, weights, changes]).tolist())
            np.add.at(by_layer.T, [self._place(shard) for shard in self._shards], by_shard.T)
        norms = np.sqrt(self._trainer.world.sum_numbers(by_layer)).tolist()
        fields = ("grad_norm_by_layer", "weight_norm_by_layer", "update_norm_by_layer")
        return {field: dict(zip(self._names, row, strict=True)) for field, row in zip(fields, norms, strict=True)}

    def _squares(self, tensors: list[Tensor]) -> Tensor:
        return self._trainer.ownership.counted(squares(tensors)) if tensors else torch.zeros(0)

    def _place(self, shard: Shard) -> int:
        stored = shard.placement.stored
        if stored.layer is not None:
            return stored.layer + 1
        return 0 if stored.weight.role in (Role.EMBEDDING, Role.POSITIONS) else -1
