"""Shards that several ranks hold: the sums of their gradients across TP and PP, and who counts and saves them."""

from collections import Counter
from itertools import compress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.config.schema import Config
from megatron_ext.parallel.placement import Placement
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import Shard
from megatron_ext.runtime import device as devices


class Holders(NamedTuple):
    """The ranks that hold a weight form `replicas` runs of `shards` ranks. This rank is one shard of one replica."""

    replica: int
    shard: int
    replicas: int
    shards: int

    @staticmethod
    def of(place: Placement, config: Config, world: World) -> "Holders":
        if place.of_experts:
            copy, copies, shards = world.place.expert_copy, config.grid.expert_copies, config.expert_shard_size
        else:
            copy, copies, shards = world.place.weight_copy, config.grid.weight_copies, config.shard_size
        return Holders(*divmod(copy, shards), copies // shards, shards)


class Ownership:
    """Knows which of this rank's shards other ranks hold too."""

    def __init__(self, shards: list[Shard], config: Config, world: World) -> None:
        self._world = world
        places = [shard.placement for shard in shards]
        # For each group that sums some gradients, the numbers of their shards.
        self._summed = [(world.groups.tp, [index for index, place in enumerate(places) if place.summed_over_tp])]
        for stages, group in world.groups.across_stages.items():
            self._summed.append((group, [index for index, place in enumerate(places) if place.stages == stages]))
        # Of all the ranks that hold an element, exactly one owns it. Data-parallel replicas take the shards in turn.
        owned, turns = [], Counter[bool]()
        for place in places:
            holders = Holders.of(place, config, world)
            is_copy = place.is_later_copy or not (place.split_by_tp or place.of_experts or world.groups.tp.rank() == 0)
            owned.append(turns[place.of_experts] % holders.replicas == holders.replica and not is_copy)
            turns[place.of_experts] += 1
        # The shards that this rank counts in a norm and writes to a checkpoint.
        self.owned = set(compress(shards, owned))
        self._weights = torch.tensor(owned, dtype=torch.float64, device=world.device)

    def sum_gradients(self, gradients: list[Tensor]) -> None:
        """Ranks that share a weight cut it into the same shards, so only shards travel."""
        for group, indices in self._summed:
            if parts := [gradients[index] for index in indices]:
                # With offload the shards are on the host, and NCCL needs them on the GPU.
                joined = (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self._world.device)
                dist.all_reduce(joined, group=group)
                if joined is not parts[0]:
                    torch._foreach_copy_(parts, joined.to(parts[0].device).split([len(part) for part in parts]))

    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        """This rank's share, with no wait for the device. Replicas count times zero, so that a NaN in one shows."""
        return self.counted(squares(tensors)).sum() if tensors else self._weights.sum()

    def counted(self, by_shard: Tensor) -> Tensor:
        """A value for each shard, times zero where another rank counts that shard."""
        return by_shard.to(self._world.device) * self._weights


def squares(tensors: list[Tensor]) -> Tensor:
    """Each one's squared norm."""
    if devices.is_gpu(tensors[0].device):
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).double().square()
    return torch.stack([_host_square(tensor) for tensor in tensors])


def _host_square(tensor: Tensor) -> Tensor:
    """A CPU sums a norm in one long fp32 chain, which is off by 3e-3 for GPT-2's embedding. Short rows are exact."""
    rows = tensor[: len(tensor) // 1024 * 1024].view(-1, 1024)
    norms = [torch.linalg.vector_norm(x, dim=1, dtype=torch.float32) for x in (rows, tensor[None, rows.numel() :])]
    return torch.cat(norms).double().square().sum()
