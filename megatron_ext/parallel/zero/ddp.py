"""ZeRO stages 0 and 1: whole weights and gradients on every rank, in megatron-core's DDP."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig
from torch import Tensor, nn

from megatron_ext.config.schema import Config
from megatron_ext.model.gpt import GPT
from megatron_ext.parallel.placement import Placement, placements
from megatron_ext.mcore import patches
from megatron_ext.parallel.world import World
from megatron_ext.mcore.buffers import Buckets
from megatron_ext.parallel.zero.interface import DataParallel, Shard, Sharing, if_several


class DDP(DataParallel):
    """At stage 1 each rank updates its share of each bucket, and the ranks gather the result."""

    def __init__(self, chunks: list[GPT], config: Config, world: World) -> None:
        parallel = config.parallel
        self._groups = {False: world.groups.dp, True: world.groups.expert_dp}
        self._sharded = config.memory.zero_stage == 1
        self._overlap_gather = self._sharded and parallel.overlap_param_gather
        self._settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=not config.precision.grad_reduce_in_bf16,
            overlap_grad_reduce=parallel.overlap_grad_reduce,
            overlap_param_gather=self._overlap_gather,
            # The interleaved schedule starts each chunk's gather itself, at the same moment on all stages.
            align_param_gather=self._overlap_gather and parallel.vpp > 1,
            use_distributed_optimizer=self._sharded,
            bucket_size=parallel.ddp_bucket_size or None,
        )
        self._placed: dict[Tensor, Placement] = {}
        self._chunks = [self._wrap(chunk, world.device) for chunk in chunks]
        self.modules = list(self._chunks)
        core = chunks[0].config
        if parallel.overlap_grad_reduce:
            core.no_sync_func = [c.no_sync for c in self._chunks] if parallel.vpp > 1 else self._chunks[0].no_sync
        if self._settings.align_param_gather:
            core.param_sync_func = [chunk.start_param_sync for chunk in self._chunks]

        self.shards, self._gradients, self._rounded = [], [], []
        for parameter, span, master in self._partition(world) if self._sharded else self._whole():
            self.shards.append(Shard(self._placed[parameter], span, master))
            self._gradients.append(parameter.main_grad.view(-1)[span.start : span.stop])
            if parameter.dtype != master.dtype:
                self._rounded.append(parameter.detach().view(-1)[span.start : span.stop])
        self._masters = [shard.master for shard in self.shards]

    def _wrap(self, chunk: GPT, device: torch.device) -> Buckets:
        places = placements(chunk)
        if not chunk.run.kernels.te:
            chunk.to_empty(device=device)
        for name, parameter in chunk.named_parameters():
            self._placed[parameter] = places[name]
            # It then has a bucket to itself, so that both stages cut it into the same shards.
            parameter.shared_embedding = places[name].tied_across_stages
            # False has it summed among the ranks that hold the same experts. `to_empty` would drop the mark.
            parameter.allreduce = not places[name].of_experts
        wrapped = Buckets(chunk.config, self._settings, chunk)
        chunk.accumulate_gradients()
        if self._overlap_gather:
            # megatron-core hooks every submodule, which would break each compiled block into many graphs.
            wrapped.disable_forward_pre_hook(param_sync=False)
            for unit in chunk.units():
                buckets = list(dict.fromkeys(wrapped.param_to_bucket_group[p] for p in unit.parameters()))
                unit.register_forward_pre_hook(partial(self._await_weights, buckets))
        return wrapped

    def _await_weights(self, buckets: list[Any], unit: nn.Module, inputs: Any) -> None:
        for bucket in buckets:
            bucket.finish_param_sync(skip_next_bucket_dispatch=self._settings.align_param_gather)

    def _whole(self) -> Iterator[tuple[Any, range, Tensor]]:
        return ((p, range(p.numel()), p.detach().view(-1).float()) for p in self._placed)

    def _partition(self, world: World) -> Iterator[tuple[Any, range, Tensor]]:
        """`DistributedOptimizer` cuts the buckets into shards and makes their master copies.

        Its own step is not used: it loops over the weights in Python, and waits for the GPU several times.
        """
        kinds = ((False, "buffers", world.groups.dp), (True, "expert_parallel_buffers", world.groups.expert_dp))
        for of_experts, buffers, group in kinds:
            if parameters := [p for p, place in self._placed.items() if place.of_experts == of_experts]:
                yield from self._shares(parameters, buffers, group)

    def _shares(self, parameters: list[Tensor], buffers: str, group: Any) -> Iterator[tuple[Any, range, Tensor]]:
        optimizer = DistributedOptimizer(
            torch.optim.AdamW(parameters),
            OptimizerConfig(use_distributed_optimizer=True),
            grad_scaler=None,
            init_state_fn=None,
            model_chunks=self._chunks,
            per_model_buffers={index: getattr(chunk, buffers) for index, chunk in enumerate(self._chunks)},
            data_parallel_group=group,
            data_parallel_group_gloo=None,
            data_parallel_group_idx=0,
            distributed_optimizer_instance_id=0,
        )
        for parameter in parameters:
            if span := patches.optimizer_range(optimizer, parameter):
                master = getattr(parameter, "main_param", None)
                yield parameter, span, parameter.detach().view(-1)[span.start : span.stop] if master is None else master

    def sharings(self) -> list[Sharing]:
        # For each weight: where it starts in its bucket, and that bucket's size.
        buckets: dict[int, tuple[int, int]] = {}
        for buffer in (one for chunk in self._chunks for one in chunk.buffers + chunk.expert_parallel_buffers):
            for parameter, (start, _, index) in buffer.param_index_map.items():
                bucket = buffer.buckets[index]
                buckets[id(self._placed[parameter])] = start - bucket.offset, bucket.grad_data.numel()

        def span(place: Placement, rank: int) -> range:
            (start, size), count = buckets[id(place)], math.prod(place.local_shape)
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
                # The next forward pass gathers each bucket while it computes with the one before.
                for bucket in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
                    bucket.param_gather_dispatched = False
            else:
                chunk.start_param_sync()

    def tensors(self) -> Iterator[Tensor]:
        for parameter in self._placed:
            yield from (parameter, parameter.main_grad)  # type: ignore[attr-defined]
