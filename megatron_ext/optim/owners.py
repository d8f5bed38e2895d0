"""Brings each whole matrix to one rank, its owner, and the result back to all ranks that hold a shard of it.

The work goes in rounds, in which each rank that holds a part of these weights owns at most one job. Jobs are dealt
by cost, so those of a round take about equally long. In a round, the ranks that shard a weight send their shards to
one of them, and the TP ranks then send their slices to one of them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_ext.architecture import Split, Weight
from megatron_ext.parallel.placement import Placement
from megatron_ext.parallel.zero.interface import Sharing


@dataclass(frozen=True, eq=False)
class Job:
    """The elements `span` of a rank's flattened weight: all of them, or those of some experts."""

    placement: Placement
    span: range
    flops: int

    @property
    def weight(self) -> Weight:
        return self.placement.stored.weight


# A job, and the part of its span that this rank has.
Part = tuple[Job, range]


def _place(group: Any) -> tuple[int, int]:
    return (group.rank(), group.size()) if group else (0, 1)


class Round:
    def __init__(self, jobs: list[Job], sharing: Sharing, tp: Any) -> None:
        self._sharing, self._tp = sharing, tp
        (self._shard, shards), (self._replica, replicas) = _place(sharing.shards), _place(sharing.replicas)
        deal = iter(jobs)
        # By the owner's TP rank, its replica and its shard.
        self._jobs = [
            [[next(deal, None) for _ in range(shards)] for _ in range(replicas)] for _ in range(_place(tp)[1])
        ]
        # What this rank puts together, for each TP rank.
        self._assembled = [by_replica[self._replica][self._shard] for by_replica in self._jobs]
        self._sizes = [len(job.span) if job else 0 for job in self._assembled]
        self._arriving = [[len(self._held(job, shard)) for shard in range(shards)] for job in self._assembled]
        self._own = [[[self._held(job, self._shard) for job in row] for row in rows] for rows in self._jobs]
        self.owned = self._assembled[_place(tp)[0]]

    def _held(self, job: Job | None, shard: int) -> range:
        if job is None:
            return range(0)
        held = self._sharing.span(job.placement, shard)
        return range(max(held.start, job.span.start), min(held.stop, job.span.stop))

    def _parts(self, slot: int, replica: int) -> tuple[list[Part], list[int]]:
        """This rank's parts of the jobs that one replica owns, and its elements for each rank of that replica."""
        jobs, spans = self._jobs[slot][replica], self._own[slot][replica]
        return [(job, span) for job, span in zip(jobs, spans, strict=True) if job and span], list(map(len, spans))

    def collect(self, read: Callable[[list[Part]], Tensor], like: Tensor) -> Tensor | None:
        """The owned job's [matrices, outputs, inputs]. `read` gives this rank's values of some parts, joined."""
        slices = like.new_empty(sum(self._sizes))
        for slot, target in enumerate(slices.split(self._sizes)):
            if any(self._jobs[slot][self._replica]):
                parts, sizes = self._parts(slot, self._replica)
                _exchange(target, read(parts) if parts else like, self._arriving[slot], sizes, self._sharing.shards)
        rank, ranks = _place(self._tp)
        if ranks > 1 and any(self._sizes):
            outgoing, slices = slices, like.new_empty(ranks * self._sizes[rank])
            _exchange(slices, outgoing, [self._sizes[rank]] * ranks, self._sizes, self._tp)
        return _joined(slices, self.owned.weight, ranks) if self.owned else None

    def distribute(self, whole: Tensor | None, like: Tensor) -> Iterator[tuple[list[Part], Tensor]]:
        """Given the owned job's result, yields parts of this rank's with their results, joined."""
        rank, ranks = _place(self._tp)
        slices = _cut(whole, self.owned.weight, ranks) if self.owned and whole is not None else like
        if ranks > 1 and any(self._sizes):
            outgoing, slices = slices, like.new_empty(sum(self._sizes))
            _exchange(slices, outgoing, self._sizes, [self._sizes[rank]] * ranks, self._tp)
        for slot, source in enumerate(slices.split(self._sizes)):
            sizes, returned = self._parts(slot, self._replica)[1], source
            if self._sharing.shards and any(self._jobs[slot][self._replica]):
                returned = like.new_empty(sum(sizes))
                _exchange(returned, source, sizes, self._arriving[slot], self._sharing.shards)
            for replica in range(len(self._jobs[slot])):
                parts, sizes = self._parts(slot, replica)
                if parts:
                    results = returned if replica == self._replica else like.new_empty(sum(sizes))
                    if self._sharing.replicas:
                        dist.broadcast(results, group=self._sharing.replicas, group_src=replica)
                    yield parts, results


def deal(jobs: list[Job], sharing: Sharing, tp: Any) -> list[Round]:
    """`tp` is None for experts, which TP does not split."""
    owners = math.prod(_place(group)[1] for group in (sharing.shards, sharing.replicas, tp))
    jobs = sorted(jobs, key=lambda job: -job.flops)
    return [Round(jobs[first : first + owners], sharing, tp) for first in range(0, len(jobs), owners)]


def _exchange(incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int], group: Any) -> None:
    if group:
        dist.all_to_all_single(incoming, outgoing, received, sent, group)
    else:
        incoming.copy_(outgoing)


def _joined(slices: Tensor, weight: Weight, ranks: int) -> Tensor:
    """From each TP rank's flat slice, one after another."""
    rows, columns = weight.shape[-2:]
    if weight.split is Split.OUTPUTS:
        slices = slices.view(ranks, weight.sections, -1).transpose(0, 1)
    elif weight.split is Split.INPUTS:
        slices = slices.view(ranks, rows, -1).transpose(0, 1)
    else:
        slices = slices.view(ranks, -1)[0]
    return slices.reshape(-1, rows, columns)


def _cut(whole: Tensor, weight: Weight, ranks: int) -> Tensor:
    if weight.split is Split.OUTPUTS:
        return whole.reshape(weight.sections, ranks, -1).transpose(0, 1).flatten()
    if weight.split is Split.INPUTS:
        return whole.reshape(weight.shape[0], ranks, -1).transpose(0, 1).flatten()
    return whole.reshape(1, -1).expand(ranks, -1).flatten()
