"""What each EP rank sends to each other in one layer, worked out on the host from all ranks' counts.

A rank is given by its node and its place in that. Where tokens go straight to their rank, all count as one node.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.runtime import device as devices


class Ranks(NamedTuple):
    """The group of each of the `Hops`."""

    across_nodes: dist.ProcessGroup
    within_node: dist.ProcessGroup
    ep: dist.ProcessGroup


class Hop(NamedTuple):
    """One all-to-all."""

    group: dist.ProcessGroup
    # The rows for each rank of the group, and those from each.
    sent: list[int]
    received: list[int]

    @property
    def reversed(self) -> "Hop":
        return Hop(self.group, self.received, self.sent)

    def start(self, rows: Tensor) -> Callable[[], Tensor]:
        """Its result waits for what arrives."""
        arrived = rows.new_empty(sum(self.received), *rows.shape[1:])
        works = self._exchange(arrived, rows.contiguous())

        def wait() -> Tensor:
            for work in works:
                work.wait()
            return arrived

        return wait

    def run(self, rows: Tensor) -> Tensor:
        return self.start(rows)()

    def _exchange(self, arrived: Tensor, rows: Tensor) -> list[Any]:
        if devices.is_gpu(rows.device):
            return [dist.all_to_all_single(arrived, rows, self.received, self.sent, self.group, async_op=True)]
        # gloo's own all-to-all sends first. Its word that it is ready to receive then queues behind those rows, and
        # the two directions of a link take turns.
        own, incoming, outgoing = self.group.rank(), arrived.split(self.received), rows.split(self.sent)
        peers = [peer for peer in range(self.group.size()) if peer != own]
        works = [dist.irecv(incoming[peer], group=self.group, group_src=peer) for peer in peers if self.received[peer]]
        works += [dist.isend(outgoing[peer], group=self.group, group_dst=peer) for peer in peers if self.sent[peer]]
        incoming[own].copy_(outgoing[own])
        return works


class Hops(NamedTuple):
    to_nodes: Hop
    # By then, all nodes' tokens lie on the rank that has their sender's place.
    to_ranks: Hop
    # One number for each choice. That is little, and goes straight to its rank.
    to_experts: Hop

    @property
    def cross_nodes(self) -> bool:
        return len(self.to_nodes.sent) > 1

    @property
    def first(self) -> Hop:
        return self.to_nodes if self.cross_nodes else self.to_ranks

    def as_tensor(self) -> Tensor:
        return torch.tensor([size for hop in self for size in (*hop.sent, *hop.received)], device=devices.HOST)

    @staticmethod
    def from_tensor(sizes: Tensor, ranks: Ranks) -> "Hops":
        left = iter(sizes.tolist())
        return Hops(*(Hop(one, list(islice(left, one.size())), list(islice(left, one.size()))) for one in ranks))


class Lists(NamedTuple):
    """Senders tell a rank which of their rows it must copy for each of its own destinations."""

    hop: Hop
    # [senders, destinations]: the length of each list.
    lengths: np.ndarray
    # For each sender: a row's place among all that arrive here, less its place among all that the sender sends.
    shifts: np.ndarray

    def shift(self, arrived: Tensor, unit: int) -> Tensor:
        """In place, from the senders' rows to this rank's. The lists count `unit` for each row."""
        torch._foreach_add_(arrived.split(self.hop.received), (unit * self.shifts).tolist())
        return arrived

    def by_destination(self, arrived: Tensor) -> Tensor:
        pieces, count = arrived.split(self.lengths.flatten().tolist()), self.lengths.shape[1]
        return torch.cat([piece for destination in range(count) for piece in pieces[destination::count]])


def _starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


class Traffic:
    def __init__(self, table: np.ndarray, ranks: Ranks) -> None:
        """A row of `table` has one rank's tokens for each node, for each rank and for each expert."""
        (nodes, places, size), (node, place, rank) = (one.size() for one in ranks), (one.rank() for one in ranks)
        self._node, self._place, self._rank = node, place, rank
        # The first two axes are the sender.
        self._for_nodes = table[:, :nodes].reshape(nodes, places, nodes)
        self._for_ranks = table[:, nodes : nodes + size].reshape(nodes, places, nodes, places)
        self._for_experts = table[:, nodes + size :].reshape(size, size, -1)
        passed_on, choices = self._for_ranks[:, :, node].sum(0), self._for_experts
        self.hops = Hops(
            Hop(ranks.across_nodes, self._for_nodes[node, place].tolist(), self._for_nodes[:, place, node].tolist()),
            Hop(ranks.within_node, passed_on[place].tolist(), passed_on[:, place].tolist()),
            Hop(ranks.ep, choices[rank].sum(1).tolist(), choices[:, rank].sum(1).tolist()),
        )

    def lists_for_ranks(self) -> Lists:
        node, place = self._node, self._place
        lengths, senders = self._for_ranks[:, place, node], self._for_nodes[:, place]
        hop = Hop(self.hops.to_nodes.group, self._for_ranks[node, place].sum(1).tolist(), lengths.sum(1).tolist())
        return Lists(hop, lengths, _starts(senders[:, node]) - senders[:, :node].sum(1))

    def lists_for_experts(self) -> Lists:
        rank, by_place = self._rank, self._for_ranks[:, :, self._node, self._place].T
        starts_here = _starts(by_place.flatten()).reshape(by_place.shape).T.flatten()
        starts_there = self._for_ranks.reshape(by_place.size, -1)[:, :rank].sum(1)
        return Lists(self.hops.to_experts, self._for_experts[:, rank], starts_here - starts_there)
