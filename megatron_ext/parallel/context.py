"""Context parallelism: a sample whose tokens lie on several ranks. Tensors are [samples, tokens, heads, ...]."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.architecture.context import gathers_keys, own_runs
from megatron_ext.config.schema import Config
from megatron_ext.parallel.collectives import describe
from megatron_ext.parallel.groups import name_of, named

# Attention on one rank, over queries, keys and values, with a mask.
Mix = Callable[[Tensor, Tensor, Tensor, Any], Tensor]
# The mask for the queries of a run of tokens, and all keys up to that run's end.
MaskOf = Callable[[range], Any]


def take_runs(whole: Tensor, runs: Sequence[range], axis: int = 0) -> Tensor:
    """Those runs of the tokens along `axis`, one after another."""
    return torch.cat([whole.narrow(axis, run.start, len(run)) for run in runs], dim=axis)


class Sequences:
    """One rank has the whole sample."""

    def __init__(self, config: Config, group: dist.ProcessGroup) -> None:
        self.rank, self.ranks, self.length = group.rank(), group.size(), config.model.seq_length
        self.group, self.runs = name_of(group, "cp"), own_runs(config, group.rank())

    def mask(self, mask_of: MaskOf) -> Any:
        """What `attend` takes."""
        return mask_of(range(self.length))

    def mixed_heads(self, heads: int) -> range:
        """Which of its TP rank's `heads` this rank's `mix` is given."""
        return range(heads)

    def attend(self, mix: Mix, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        return mix(query, key, value, mask)

    def apply(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        """`function(*inputs, *weights)` on whole samples. It must keep the heads apart, which a weight's rows count.

        Each rank computes some of the heads. Where they do not divide, each computes all of them.
        """
        if self.ranks == 1:
            return function(*inputs, *weights)
        if any(heads % self.ranks for heads in [*(x.shape[2] for x in inputs), *map(len, weights)]):
            whole = function(*(self._in_order(_all_gather(x, self.group)) for x in inputs), *weights)
            return take_runs(whole, self.runs, axis=1)
        own_rows = (weight.chunk(self.ranks)[self.rank] for weight in weights)
        return self._own_tokens(function(*(self._own_heads(x)[0] for x in inputs), *own_rows))

    def _own_heads(self, *inputs: Tensor) -> list[Tensor]:
        """This rank's heads of the whole sample. All inputs travel in one transfer."""
        # As [ranks, samples, tokens, that rank's heads × channels].
        parts = [x.unflatten(2, (self.ranks, -1)).flatten(3).movedim(2, 0) for x in inputs]
        whole = self._in_order(_all_to_all(torch.cat(parts, dim=3), self.group))
        pieces = whole.split([part.shape[3] for part in parts], dim=2)
        return [piece.unflatten(2, (-1, *x.shape[3:])) for piece, x in zip(pieces, inputs, strict=True)]

    def _own_tokens(self, whole: Tensor) -> Tensor:
        """The way back."""
        return _all_to_all(self._by_rank(whole), self.group).movedim(0, 2).flatten(2, 3)

    def _in_order(self, by_rank: Tensor) -> Tensor:
        """From [ranks, samples, a rank's tokens, ...] to whole samples."""
        return by_rank.transpose(0, 1).flatten(1, 2)

    def _by_rank(self, whole: Tensor) -> Tensor:
        return whole.unflatten(1, (self.ranks, -1)).transpose(0, 1)


class TradingHeads(Sequences):
    """An all-to-all gives each rank some heads of the whole sample, and another brings the result back."""

    def mixed_heads(self, heads: int) -> range:
        return range(self.rank * heads // self.ranks, (self.rank + 1) * heads // self.ranks)

    def attend(self, mix: Mix, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        if (copies := self.ranks // math.gcd(key.shape[2], self.ranks)) > 1:
            key, value = (x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (key, value))
        query, key, value = self._own_heads(query, key, value)
        return self._own_tokens(mix(query, key, value, mask))


class GatheringKeys(Sequences):
    """Each of a rank's two runs of queries attends to the gathered keys, up to its own end."""

    def mask(self, mask_of: MaskOf) -> Any:
        masks = [mask_of(run) for run in self.runs]
        # Given booleans, each layer would make and keep a copy in floats.
        return [torch.where(mask, 0.0, -torch.inf) if isinstance(mask, Tensor) else mask for mask in masks]

    def attend(self, mix: Mix, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        whole = self._in_order(_all_gather(torch.cat([key, value], dim=3), self.group))
        key, value = whole.split([key.shape[3], value.shape[3]], dim=3)
        runs = zip(query.chunk(2, dim=1), self.runs, mask, strict=True)
        return torch.cat([mix(half, key[:, : run.stop], value[:, : run.stop], seen) for half, run, seen in runs], dim=1)

    def _in_order(self, by_rank: Tensor) -> Tensor:
        early, late = by_rank.chunk(2, dim=2)
        return torch.cat([early, late.flip(0)]).transpose(0, 1).flatten(1, 2)

    def _by_rank(self, whole: Tensor) -> Tensor:
        early, late = whole.unflatten(1, (2 * self.ranks, -1)).transpose(0, 1).chunk(2)
        return torch.cat([early, late.flip(0)], dim=2)


def sequences_of(config: Config, group: dist.ProcessGroup) -> Sequences:
    kind = Sequences if config.parallel.cp == 1 else GatheringKeys if gathers_keys(config) else TradingHeads
    return kind(config, group)


@torch.library.custom_op("megatron_ext::context_all_to_all", mutates_args=())
def _all_to_all(parts: Tensor, group: str) -> Tensor:
    """The first axis counts the ranks: those to send to, and then those that sent."""
    dist.all_to_all_single(received := parts.new_empty(parts.shape), parts.detach().contiguous(), group=named(group))
    return received


@torch.library.custom_op("megatron_ext::context_all_gather", mutates_args=())
def _all_gather(x: Tensor, group: str) -> Tensor:
    gathered = x.new_empty(named(group).size(), *x.shape)
    dist.all_gather_into_tensor(gathered.flatten(0, 1), x.detach().contiguous(), group=named(group))
    return gathered


describe(_all_to_all, lambda shape, ranks: shape, _all_to_all)
# A reduce-scatter of the same bytes, whose sum is rounded to 16 bits once, and not at each rank of a ring.
describe(_all_gather, lambda shape, ranks: (ranks, *shape), lambda grad, group: _all_to_all(grad, group).sum(0))
