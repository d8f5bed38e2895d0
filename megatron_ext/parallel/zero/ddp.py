"""ZeRO stages 0 and 1: whole weights and gradients on every rank, in megatron-core's DDP."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from megatron_ext.config.schema import Config
from megatron_ext.mcore import buffers
from megatron_ext.parallel.placement import Placement
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import DataParallel, Shard, Shardable, Sharing, if_several


class DDP(DataParallel):
    """At stage 1 each rank updates its share of each bucket, and the ranks gather the result."""

    def __init__(self, chunks: Sequence[Shardable], config: Config, world: World) -> None:
        parallel = config.parallel
        self._groups = {False: world.groups.dp, True: world.groups.expert_dp}
        self._sharded = config.memory.zero_stage == 1
        self._overlap_gather = self._sharded and parallel.overlap_param_gather
        self._placed: dict[Tensor, Placement] = {}
        self._chunks = [self._wrap(chunk, config, world) for chunk in chunks]
        self.modules = list(self._chunks)
        if parallel.overlap_grad_reduce:
            self.no_sync = self._without_sync
        if self._overlap_gather and parallel.vpp > 1:
            self.start_gathers = [chunk.start_param_sync for chunk in self._chunks]

        self.shards, self._gradients, self._rounded = [], [], []
        for parameter, span, master in self._partition() if self._sharded else self._whole():
            self.shards.append(Shard(self._placed[parameter], span, master))
            self._gradients.append(parameter.main_grad.view(-1)[span.start : span.stop])
            if parameter.dtype != master.dtype:
                self._rounded.append(parameter.detach().view(-1)[span.start : span.stop])
        self._masters = [shard.master for shard in self.shards]

    def _wrap(self, chunk: Shardable, config: Config, world: World) -> buffers.Buckets:
        places = chunk.placements(config, world.groups)
        chunk.to_empty(device=world.device)
        for name, parameter in chunk.named_parameters():
            self._placed[parameter] = places[name]
            buffers.mark(parameter, places[name].of_experts, bool(places[name].stages))
        wrapped = buffers.Buckets(chunk, config, world.groups.for_megatron())
        chunk.accumulate_gradients()
        if self._overlap_gather:
            wrapped.await_weights_before(chunk.units())
        return wrapped

    @contextmanager
    def _without_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for chunk in self._chunks:
                stack.enter_context(chunk.no_sync())
            yield

    def _whole(self) -> Iterator[tuple[Any, range, Tensor]]:
        return ((p, range(p.numel()), p.detach().view(-1).float()) for p in self._placed)

    def _partition(self) -> Iterator[tuple[Any, range, Tensor]]:
        for of_experts, group in self._groups.items():
            if parameters := [p for p, place in self._placed.items() if place.of_experts == of_experts]:
                yield from buffers.shards(self._chunks, parameters, of_experts, group)

    def sharings(self) -> list[Sharing]:
        slots = {id(self._placed[parameter]): slot for chunk in self._chunks for parameter, slot in chunk.slots()}

        def span(place: Placement, rank: int) -> range:
            (start, size), count = slots[id(place)], math.prod(place.local_shape)
            if not self._sharded:
                return range(count)
            share = size // self._groups[place.of_experts].size()
            return range(max(0, rank * share - start), min(count, (rank + 1) * share - start))

        found = []
        for of_experts, group in self._groups.items():
            if places := [place for place in self._placed.values() if place.of_experts == of_experts]:
                shards, replicas = (if_several(group), None) if self._sharded else (None, if_several(group))
                found.append(Sharing(of_experts, places, shards, replicas, span))
        return found

    def prefetch(self) -> None:
        for chunk in self._chunks:
            chunk.prefetch()

    def zero_gradients(self) -> None:
        for chunk in self._chunks:
            chunk.zero_grad_buffer()

    def gradients(self) -> list[Tensor]:
        for chunk in self._chunks:
            chunk.finish_grad_sync()
        return self._gradients

    def sync_parameters(self) -> None:
        if self._rounded:
            torch._foreach_copy_(self._rounded, self._masters)
        for chunk in self._chunks if self._sharded else ():
            if self._overlap_gather:
                chunk.gather_when_needed()
            else:
                chunk.start_param_sync()

    def tensors(self) -> Iterator[Tensor]:
        for parameter in self._placed:
            yield from (parameter, parameter.main_grad)  # type: ignore[attr-defined]
