"""megatron-core's DDP and distributed optimizer: the buffers of weights and gradients, and their shards."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig
from torch import Tensor, nn

from megatron_ext.config.schema import Config
from megatron_ext.mcore import patches
from megatron_ext.mcore.config import CoreGroups
from megatron_ext.mcore.schedules import Scheduled

patches.require(DistributedDataParallel, "_make_backward_post_hook", "finish_grad_sync")
patches.require(DistributedOptimizer, "_get_model_param_range_map")


class Slot(NamedTuple):
    """Where a weight starts in its bucket, and that bucket's size."""

    start: int
    bucket_size: int


def mark(parameter: Any, of_experts: bool, shared_by_stages: bool) -> None:
    """Before `Buckets` takes the parameter."""
    # False has it summed among the ranks that hold the same experts.
    parameter.allreduce = not of_experts
    # It then has a bucket to itself, so that all its stages cut it into the same shards.
    parameter.shared_embedding = shared_by_stages


class Buckets(DistributedDataParallel):
    """A gradient that its matmul has added arrives as None. Those of norms and biases are added all at once."""

    def __init__(self, stage: Scheduled, config: Config, groups: CoreGroups) -> None:
        self._waiting: dict[Any, Tensor] = {}
        self._reported: set[Any] = set()
        parallel, is_sharded = config.parallel, config.memory.zero_stage == 1
        overlaps_gather = is_sharded and parallel.overlap_param_gather
        self._prefetches = overlaps_gather and parallel.vpp == 1 and groups.pp.rank() > 0
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=not config.precision.grad_reduce_in_bf16,
            overlap_grad_reduce=parallel.overlap_grad_reduce,
            overlap_param_gather=overlaps_gather,
            # No gather then starts the next. The interleaved schedule starts each chunk's, and `prefetch` a stage's.
            align_param_gather=self._prefetches or (overlaps_gather and parallel.vpp > 1),
            use_distributed_optimizer=is_sharded,
            bucket_size=parallel.ddp_bucket_size or None,
        )
        super().__init__(stage.config, settings, stage, pg_collection=groups)
        # For a weight with this mark, Transformer Engine would keep a dummy gradient. Each step would set it again.
        for parameter in self.params_with_grad:
            del parameter.grad_added_to_main_grad
        patches.replace(self, "params_with_grad", [])
        self._check_marks()

    def _check_marks(self) -> None:
        """megatron-core reads a mark only if it is there, so one that it has renamed would be lost in silence."""
        of_experts = {parameter for buffer in self.expert_parallel_buffers for parameter in buffer.params}
        for parameter, slot in self.slots():
            if parameter.allreduce == (parameter in of_experts):
                raise patches.moved("a parameter's mark `allreduce`")
            if parameter.shared_embedding and self.ddp_config.use_distributed_optimizer and slot.start:
                raise patches.moved("a parameter's mark `shared_embedding`")

    def _make_backward_post_hook(self, param: Tensor) -> Callable[..., None]:
        return partial(self._take_gradient, param)

    def _take_gradient(self, parameter: Any, *_: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        buckets = self.param_to_bucket_group[parameter]
        is_due = self.ddp_config.overlap_grad_reduce and buckets.is_last_microbatch
        if parameter in self._waiting:
            self._add_waiting()
        if gradient is not None:
            if gradient.dim() == 1 and not is_due:
                self._waiting[parameter] = gradient
            else:
                parameter.main_grad.add_(gradient)
        if is_due:
            self._reported.add(parameter)
            buckets.register_grad_ready(parameter, self.force_all_reduce)

    def _add_waiting(self) -> None:
        if self._waiting:
            buffers = [parameter.main_grad for parameter in self._waiting]
            joined = torch.cat(list(self._waiting.values())).to(buffers[0].dtype)
            torch._foreach_add_(buffers, joined.split([len(buffer) for buffer in buffers]))
            self._waiting.clear()

    def finish_grad_sync(self, *arguments: Any, **options: Any) -> None:
        self._add_waiting()
        if self.ddp_config.overlap_grad_reduce:
            # A plugin may leave a weight unused, and its bucket would wait for it.
            for parameter, buckets in self.param_to_bucket_group.items():
                if parameter not in self._reported:
                    buckets.register_grad_ready(parameter, self.force_all_reduce)
            self._reported.clear()
        super().finish_grad_sync(*arguments, **options)

    def await_weights_before(self, units: Iterable[nn.Module]) -> None:
        """In place of megatron-core's hooks on every submodule, which would break a compiled block into many graphs."""
        self.disable_forward_pre_hook(param_sync=False)
        for unit in units:
            buckets = list(dict.fromkeys(self.param_to_bucket_group[p] for p in unit.parameters()))
            unit.register_forward_pre_hook(partial(self._await_weights, buckets))

    def _await_weights(self, buckets: list[Any], unit: nn.Module, inputs: Any) -> None:
        for bucket in buckets:
            bucket.finish_param_sync(skip_next_bucket_dispatch=self.ddp_config.align_param_gather)

    def gather_when_needed(self) -> None:
        """The next forward pass gathers each bucket while it computes with the one before."""
        for bucket in self.bucket_groups + self.expert_parallel_bucket_groups:
            patches.replace(bucket, "param_gather_dispatched", False)

    def prefetch(self) -> None:
        """A later stage starts the gathers that are due. If each waited for its first input, theirs would add up."""
        if not self._prefetches:
            return
        for bucket in self.bucket_groups + self.expert_parallel_bucket_groups:
            if not bucket.param_gather_dispatched:
                bucket.start_param_sync()

    def slots(self) -> Iterator[tuple[Any, Slot]]:
        for buffer in self.buffers + self.expert_parallel_buffers:
            for parameter, (start, _, index) in buffer.param_index_map.items():
                bucket = buffer.buckets[index]
                yield parameter, Slot(start - bucket.offset, bucket.grad_data.numel())


def shards(
    chunks: list[Buckets], parameters: list[Tensor], of_experts: bool, group: dist.ProcessGroup
) -> Iterator[tuple[Tensor, range, Tensor]]:
    """For each weight that this rank has a share of: its elements, and their master copy.

    `DistributedOptimizer` cuts the buckets and makes the copies. Its own step is not used: it loops over the weights
    in Python, and waits for the GPU several times.
    """
    buffers = [chunk.expert_parallel_buffers if of_experts else chunk.buffers for chunk in chunks]
    optimizer = DistributedOptimizer(
        torch.optim.AdamW(parameters),
        OptimizerConfig(use_distributed_optimizer=True),
        grad_scaler=None,
        init_state_fn=None,
        model_chunks=chunks,
        per_model_buffers=dict(enumerate(buffers)),
        data_parallel_group=group,
        data_parallel_group_gloo=None,
        data_parallel_group_idx=0,
        distributed_optimizer_instance_id=0,
    )
    for parameter in parameters:
        if parameter in optimizer.model_param_gbuf_map:
            owned = optimizer._get_model_param_range_map(parameter)["param"]
            in_place = parameter.detach().view(-1)[owned.start : owned.end]
            master = in_place if parameter.dtype == torch.float32 else parameter.main_param  # type: ignore[attr-defined]
            yield parameter, range(owned.start, owned.end), master
