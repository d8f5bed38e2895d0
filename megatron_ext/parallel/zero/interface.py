"""The interface between the ZeRO stages and everything else: flat fp32 shards of the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_ext.architecture import Stored
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.config.schema import Config
from megatron_ext.mcore.schedules import Scheduled
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.placement import Placement, place


class Shardable(Scheduled, ABC):
    """A chunk of the pipeline, as the ZeRO stages see it."""

    # By the layer's number: its module, and what the chunk calls to run it.
    layers: dict[int, nn.Module]
    calls: dict[int, nn.Module]

    @abstractmethod
    def stored(self) -> dict[str, Stored]:
        """By the name of each parameter."""

    @abstractmethod
    def units(self) -> list[nn.Module]:
        """The modules that are called one after another, and whose weights can be gathered one after another."""

    @abstractmethod
    def ends(self) -> tuple[nn.Module | None, nn.Module | None]:
        """The embedding and the head, where it has them and each has a weight of its own."""

    @abstractmethod
    def experts_of(self, number: int) -> nn.Module | None:
        """The module with a layer's routed experts."""

    @abstractmethod
    def accumulate_gradients(self) -> None:
        """From now on, the matmul that gives a weight's gradient may add it to the weight's `main_grad`."""

    def placements(self, config: Config, groups: Groups) -> dict[str, Placement]:
        """By the name of each parameter. Call it before they are sharded."""
        stored = self.stored()
        return {name: place(stored[name], tuple(one.shape), config, groups) for name, one in self.named_parameters()}


@dataclass(frozen=True, eq=False)
class Shard:
    """The elements `span` of one of this rank's flattened weights, which this rank updates."""

    placement: Placement
    span: range
    master: Tensor

    def pieces(self, like_master: Tensor | None = None) -> Iterator[Piece]:
        return self.placement.pieces(self.master if like_master is None else like_master, self.span)


@dataclass(frozen=True)
class Sharing:
    """How the ranks that hold the same dense weights, or the same experts, share them. A group of one rank is None."""

    of_experts: bool
    # In the same order on all of them.
    placements: list[Placement]
    # The ranks that cut up one copy of the weights, and those that hold the same shards as this one.
    shards: dist.ProcessGroup | None
    replicas: dist.ProcessGroup | None
    # The elements of a weight that a rank of `shards` has.
    span: Callable[[Placement, int], range]


def if_several(group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    return group if group.size() > 1 else None


# Is told of the change that an update has made to a shard, or to a part of it.
Observer = Callable[[Shard, Tensor], None]


class DataParallel(ABC):
    """Holds the model's weights and gradients across the data-parallel ranks."""

    # What the pipeline schedule calls, one for each chunk.
    modules: list[nn.Module]
    shards: list[Shard]
    # For the schedule: what holds back the sum of gradients, and what begins to gather each chunk's weights.
    no_sync: Callable[[], AbstractContextManager[None]] | None = None
    start_gathers: list[Callable[..., None]] | None = None

    @abstractmethod
    def zero_gradients(self) -> None: ...

    @abstractmethod
    def gradients(self) -> list[Tensor]:
        """After the backward passes: each shard's gradient, summed over the data-parallel ranks."""

    @abstractmethod
    def sync_parameters(self) -> None:
        """Have the next forward pass use the shards' current values."""

    @abstractmethod
    def tensors(self) -> Iterator[Tensor]:
        """Every weight and gradient held at this moment, beside the shards."""

    @abstractmethod
    def sharings(self) -> list[Sharing]:
        """For an update that needs whole matrices."""

    def prefetch(self) -> None:  # noqa: B027
        """Before a schedule runs: begin to gather weights while the stage waits for its first input."""

    def watch(self, look: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `look` at the moments of a step when `tensors` holds the most, if that changes within a step."""
        return nullcontext()


def storage_bytes(tensors: Iterable[Tensor], device: torch.device) -> int:
    """Views of one storage count once."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.device == device)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
