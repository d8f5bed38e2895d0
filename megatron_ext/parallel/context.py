"""Attention over a sample whose tokens lie on several ranks. Tensors are [samples, tokens, heads, channels]."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_ext.architecture.context import gathers_keys, own_runs
from megatron_ext.config.schema import Config
from megatron_ext.backends.local.attention import Mask, causal_mask
from megatron_ext.runtime import device as devices

# Attention on one rank, over queries, keys and values, with a mask.
Mix = Callable[[Tensor, Tensor, Tensor, Mask], Tensor]


class Context:
    """One rank has the whole sample."""

    def __init__(self, config: Config) -> None:
        self.ranks, self.length = config.parallel.cp, config.model.seq_length
        self.runs = own_runs(config, parallel_state.get_context_parallel_rank())

    def mask(self, documents: Tensor | None, window: int | None, device: torch.device) -> Any:
        """`documents` are those of whole samples."""
        return causal_mask(self.length, documents, window, device, devices.is_gpu(device))

    def attend(self, mix: Mix, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        return mix(query, key, value, mask)


class TradingHeads(Context):
    """An all-to-all gives each rank some heads of the whole sample, and another brings the result back."""

    def attend(self, mix: Mix, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        if (copies := self.ranks // math.gcd(key.shape[2], self.ranks)) > 1:
            key, value = (x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (key, value))
        inputs = (query, key, value)
        # As [ranks, samples, tokens, that rank's heads × channels], all three in one transfer.
        parts = [x.unflatten(2, (self.ranks, -1)).flatten(3).movedim(2, 0) for x in inputs]
        whole = _all_to_all(torch.cat(parts, dim=3)).transpose(0, 1).flatten(1, 2)
        pieces = whole.split([part.shape[3] for part in parts], dim=2)
        query, key, value = (piece.unflatten(2, (-1, x.shape[3])) for piece, x in zip(pieces, inputs, strict=True))
        mixed = mix(query, key, value, mask).unflatten(1, (self.ranks, -1)).transpose(0, 1)
        return _all_to_all(mixed).movedim(0, 2).flatten(2, 3)


class GatheringKeys(Context):
    """Each of a rank's two runs of queries attends to the gathered keys, up to its own end."""

    def mask(self, documents: Tensor | None, window: int | None, device: torch.device) -> Any:
        sparse = devices.is_gpu(device)
        masks = [causal_mask(run.stop, documents, window, device, sparse, run.start) for run in self.runs]
        # Given booleans, each layer would make and keep a copy in floats.
        return [torch.where(mask, 0.0, -torch.inf) if isinstance(mask, Tensor) else mask for mask in masks]

    def attend(self, mix: Mix, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        early, late = _all_gather(torch.cat([key, value], dim=3)).chunk(2, dim=2)
        whole = torch.cat([early, late.flip(0)]).transpose(0, 1).flatten(1, 2)
        key, value = whole.split([key.shape[3], value.shape[3]], dim=3)
        runs = zip(query.chunk(2, dim=1), self.runs, mask, strict=True)
        return torch.cat([mix(half, key[:, : run.stop], value[:, : run.stop], seen) for half, run, seen in runs], dim=1)


def context_of(config: Config) -> Context:
    return (Context if config.parallel.cp == 1 else GatheringKeys if gathers_keys(config) else TradingHeads)(config)


def _group() -> dist.ProcessGroup:
    return parallel_state.get_context_parallel_group()


@torch.library.custom_op("megatron_ext::context_all_to_all", mutates_args=())
def _all_to_all(parts: Tensor) -> Tensor:
    """The first axis counts the ranks: those to send to, and then those that sent."""
    dist.all_to_all_single(received := parts.new_empty(parts.shape), parts.detach().contiguous(), group=_group())
    return received


@torch.library.custom_op("megatron_ext::context_all_gather", mutates_args=())
def _all_gather(x: Tensor) -> Tensor:
    gathered = x.new_empty(_group().size(), *x.shape)
    dist.all_gather_into_tensor(gathered.flatten(0, 1), x.detach().contiguous(), group=_group())
    return gathered


_all_to_all.register_fake(lambda parts: parts.new_empty(parts.shape))
_all_gather.register_fake(lambda x: x.new_empty(_group().size(), *x.shape))
_all_to_all.register_autograd(lambda ctx, grad: _all_to_all(grad))
# A reduce-scatter of the same bytes, whose sum is rounded to 16 bits once, and not at each rank of a ring.
_all_gather.register_autograd(lambda ctx, grad: _all_to_all(grad).sum(0))
