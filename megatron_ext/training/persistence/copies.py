"""How far the ranks' copies of each weight have drifted apart: those of DP and TP replicas, and of a tied embedding."""

from collections import defaultdict

import numpy as np
import torch.distributed as dist

from megatron_ext.checkpoint.gradients import name_of
from megatron_ext.runtime.device import HOST
from megatron_ext.training.trainer import Trainer

# Only this many sums of a piece travel.
_SUMS = 16

# By a piece's weight, offset and shape.
Sums = dict[tuple[str, tuple[int, ...], tuple[int, ...]], np.ndarray]


def _own_sums(trainer: Trainer) -> Sums:
    """Scaled so that two copies' sums are about as far apart as their average elements."""
    sums = {}
    for shard in trainer.weights.shards:
        trainer.heartbeat()
        for piece in shard.pieces():
            parts = np.array_split(piece.data.detach().to(HOST).numpy().ravel(), _SUMS)
            key = name_of(shard.placement.stored), piece.offset, tuple(piece.data.shape)
            sums[key] = np.array([part.sum(dtype=np.float64) for part in parts]) / piece.data.numel() ** 0.5
    return sums


def drift(trainer: Trainer) -> dict[str, float]:
    """A collective. For each weight whose copies are not equal, the first rank gets their typical difference."""
    world, own = trainer.world, _own_sums(trainer)
    ranks = [own] * world.size
    if world.size > 1:
        dist.gather_object(own, ranks if world.is_rank_zero else None, dst=0, group=world.groups.host)
    first: Sums = {}
    found: dict[str, float] = defaultdict(float)
    for sums in ranks if world.is_rank_zero else ():
        for key, values in sums.items():
            if (difference := float(np.linalg.norm(values - first.setdefault(key, values)))) > 0:
                found[key[0]] = max(found[key[0]], difference)
    return found
