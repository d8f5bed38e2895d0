"""Brings each whole matrix to one rank, its owner, and the result back to all ranks that hold a shard of it.

The work goes in rounds, in which each rank that holds a part of these weights owns at most one job. Jobs are dealt
by cost, so those of a round take about equally long. In a round, the ranks that shard a weight send their shards to
one of them, and the TP ranks then send their slices to one of them. The results return the same way, and each
replica then broadcasts its results to the others.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.architecture import Split, Weight
from megatron_ext.parallel.placement import Placement
from megatron_ext.parallel.zero.interface import Sharing


@dataclass(frozen=True, eq=False)
class MatrixJob:
    """The elements `span` of a rank's flattened weight: all of them, or those of some experts."""

    placement: Placement
    span: range
    cost: int

    @property
    def weight(self) -> Weight:
        return self.placement.stored.weight


class Portion(NamedTuple):
    """The elements of a job's span that this rank holds."""

    job: MatrixJob
    span: range


class Owner(NamedTuple):
    """A rank, by its place in each of the three groups that share the weights."""

    tp_rank: int
    replica: int
    shard: int


@dataclass(frozen=True)
class Transfer:
    """An all-to-all among the shards of one replica, for the jobs that the replica owns on one TP rank.

    Each shard puts together this TP rank's slice of one of those jobs. The results go the opposite way.
    """

    tp_rank: int
    replica: int
    portions: list[Portion]
    # For each shard: the elements that this rank holds of that shard's job, and that it holds of this shard's job.
    sent: list[int]
    received: list[int]


class Round:
    def __init__(self, jobs: dict[Owner, MatrixJob], sharing: Sharing, tp: dist.ProcessGroup | None) -> None:
        self._jobs, self._sharing, self._tp = jobs, sharing, tp
        self._me = Owner(_rank(tp), _rank(sharing.replicas), _rank(sharing.shards))
        self.owned = jobs.get(self._me)
        places = dict.fromkeys((owner.tp_rank, owner.replica) for owner in jobs)
        self._transfers = [self._plan(tp_rank, replica) for tp_rank, replica in places]
        # Those that this rank takes part in. The results of the others reach it by broadcast.
        self._own_transfers = {one.tp_rank: one for one in self._transfers if one.replica == self._me.replica}
        # The elements of the slice that this rank puts together for each TP rank.
        peers = (self._me._replace(tp_rank=tp_rank) for tp_rank in range(_size(tp)))
        self._slice_sizes = [len(jobs[peer].span) if peer in jobs else 0 for peer in peers]

    def _plan(self, tp_rank: int, replica: int) -> Transfer:
        jobs = [self._jobs.get(Owner(tp_rank, replica, shard)) for shard in range(_size(self._sharing.shards))]
        spans = [self._held(job, self._me.shard) for job in jobs]
        return Transfer(
            tp_rank,
            replica,
            portions=[Portion(job, span) for job, span in zip(jobs, spans, strict=True) if job and span],
            sent=[len(span) for span in spans],
            received=[len(self._held(jobs[self._me.shard], shard)) for shard in range(len(jobs))],
        )

    def _held(self, job: MatrixJob | None, shard: int) -> range:
        if job is None:
            return range(0)
        held = self._sharing.span(job.placement, shard)
        return range(max(held.start, job.span.start), min(held.stop, job.span.stop))

    def collect(self, read: Callable[[list[Portion]], Tensor], like: Tensor) -> Tensor | None:
        """The owned job's [matrices, outputs, inputs]. `read` gives this rank's values of some portions, joined."""
        sizes, ranks = self._slice_sizes, _size(self._tp)
        slices = like.new_empty(sum(sizes))
        for tp_rank, target in enumerate(slices.split(sizes)):
            if transfer := self._own_transfers.get(tp_rank):
                values = read(transfer.portions) if transfer.portions else like
                _exchange(target, values, transfer.received, transfer.sent, self._sharing.shards)
        if ranks > 1 and any(sizes):
            outgoing, slices = slices, like.new_empty(ranks * sizes[self._me.tp_rank])
            _exchange(slices, outgoing, [sizes[self._me.tp_rank]] * ranks, sizes, self._tp)
        return _joined(slices, self.owned.weight, ranks) if self.owned else None

    def distribute(self, whole: Tensor | None, like: Tensor) -> Iterator[tuple[list[Portion], Tensor]]:
        """Given the owned job's result, yields portions of this rank's with their results, joined."""
        sizes, ranks = self._slice_sizes, _size(self._tp)
        slices = _cut(whole, self.owned.weight, ranks) if self.owned and whole is not None else like
        if ranks > 1 and any(sizes):
            outgoing, slices = slices, like.new_empty(sum(sizes))
            _exchange(slices, outgoing, sizes, [sizes[self._me.tp_rank]] * ranks, self._tp)
        for tp_rank, source in enumerate(slices.split(sizes)):
            own, returned = self._own_transfers.get(tp_rank), source
            if own and self._sharing.shards:
                returned = like.new_empty(sum(own.sent))
                _exchange(returned, source, own.sent, own.received, self._sharing.shards)
            for transfer in self._transfers:
                if transfer.tp_rank == tp_rank and transfer.portions:
                    results = returned if transfer is own else like.new_empty(sum(transfer.sent))
                    if self._sharing.replicas:
                        dist.broadcast(results, group=self._sharing.replicas, group_src=transfer.replica)
                    yield transfer.portions, results


def deal(jobs: list[MatrixJob], sharing: Sharing, tp: dist.ProcessGroup | None) -> list[Round]:
    """`tp` is None for experts, which TP does not split."""
    places = product(*(range(_size(group)) for group in (tp, sharing.replicas, sharing.shards)))
    owners, jobs = [Owner(*place) for place in places], sorted(jobs, key=lambda job: -job.cost)
    firsts = range(0, len(jobs), len(owners))
    return [Round(dict(zip(owners, jobs[first:], strict=False)), sharing, tp) for first in firsts]


def _rank(group: dist.ProcessGroup | None) -> int:
    return group.rank() if group else 0


def _size(group: dist.ProcessGroup | None) -> int:
    return group.size() if group else 1


def _exchange(
    incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int], group: dist.ProcessGroup | None
) -> None:
    if group:
        dist.all_to_all_single(incoming, outgoing, received, sent, group)
    else:
        incoming.copy_(outgoing)


def _joined(slices: Tensor, weight: Weight, ranks: int) -> Tensor:
    """From each TP rank's flat slice, one after another."""
    rows, columns = weight.shape[-2:]
    if weight.split is Split.INPUTS:
        slices = slices.view(ranks, rows, -1).transpose(0, 1)
    elif weight.split is not Split.OUTPUTS:
        slices = slices.view(ranks, -1)[0]
    elif ranks > 1 and len(weight.section_widths) > 1:
        sizes = [width // ranks * columns for width in weight.section_widths]
        slices = _in_turn([of_rank.split(sizes) for of_rank in slices.chunk(ranks)])
    return slices.reshape(-1, rows, columns)


def _cut(whole: Tensor, weight: Weight, ranks: int) -> Tensor:
    """The inverse of `_joined`."""
    if weight.split is Split.INPUTS:
        whole = whole.reshape(weight.shape[0], ranks, -1).transpose(0, 1)
    elif weight.split is not Split.OUTPUTS:
        whole = whole.reshape(1, -1).expand(ranks, -1)
    elif ranks > 1 and len(weight.section_widths) > 1:
        whole = _in_turn([section.chunk(ranks) for section in whole[0].split(weight.section_widths)])
    return whole.flatten()


def _in_turn(sequences: list[tuple[Tensor, ...]]) -> Tensor:
    """Joins the first tensor of each sequence, then the second of each, and so on."""
    return torch.cat([tensor for turn in zip(*sequences, strict=True) for tensor in turn])
