"""The ranks as a grid, in megatron-core's order: they count through TP first, then CP, then DP, then PP."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Coordinates:
    """One rank's place in the grid."""

    tp: int
    dp: int
    pp: int
    # Its number among the ranks that hold the same weights, and among those that hold the same experts.
    weight_copy: int
    expert_copy: int


@dataclass(frozen=True)
class Grid:
    ranks: int
    tp: int = 1
    cp: int = 1
    ep: int = 1
    pp: int = 1

    @property
    def ranks_per_batch(self) -> int:
        """The ranks that work on the same samples."""
        return self.tp * self.cp * self.pp

    @property
    def fewest_ranks(self) -> int:
        """Any number of ranks that has room for this layout is a multiple of it."""
        return math.lcm(self.tp * self.cp, self.ep) * self.pp

    @property
    def dp(self) -> int:
        return max(1, self.ranks // self.ranks_per_batch)

    @property
    def ranks_per_stage(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def weight_copies(self) -> int:
        return self.cp * self.dp

    @property
    def expert_copies(self) -> int:
        return max(1, self.ranks_per_stage // self.ep)

    def coordinates(self, rank: int) -> Coordinates:
        stage, in_stage = divmod(rank, self.ranks_per_stage)
        weight_copy, tp = divmod(in_stage, self.tp)
        # EP cuts up the ranks of a stage in its own way, across TP, CP and DP.
        return Coordinates(tp, weight_copy // self.cp, stage, weight_copy, in_stage // self.ep)

    def groups(self, stride: int, size: int) -> list[range]:
        """All ranks, in groups of `size` whose members are `stride` apart."""
        span = stride * size
        return [range(start + i, start + span, stride) for start in range(0, self.ranks, span) for i in range(stride)]

    def sharing_weights(self, rank: int) -> range:
        return self._every(self.tp, rank)

    def sharing_experts(self, rank: int) -> range:
        return self._every(self.ep, rank)

    def _every(self, step: int, rank: int) -> range:
        first = rank - rank % self.ranks_per_stage
        return range(first + (rank - first) % step, first + self.ranks_per_stage, step)
