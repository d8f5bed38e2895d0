"""ZeRO stages 2 and 3, and offload, on PyTorch's FSDP2."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from megatron_ext.config.schema import Config
from megatron_ext.parallel.placement import Placement
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import DataParallel, Shard, Shardable, Sharing, if_several
from megatron_ext.parallel.zero.ownership import Holders
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.meeting import group_timeout


def _mesh(
    config: Config, world: World, group: dist.ProcessGroup, sharing: Callable[[int], range], size: int
) -> DeviceMesh:
    """The ranks of `group`, which `sharing` lists for any rank, in runs of `size` that shard one copy."""
    if size == group.size():
        return DeviceMesh.from_group(group, world.device.type)
    tables = {
        ranks: torch.tensor(ranks, device=devices.HOST).view(-1, size)
        for ranks in dict.fromkeys(map(sharing, range(world.size)))
    }
    across = [column for table in tables.values() for column in table.T.tolist()]
    within = [row for table in tables.values() for row in table.tolist()]
    groups = [dist.new_subgroups_by_enumeration(ranks, group_timeout(config))[0] for ranks in (across, within)]
    own = tables[sharing(world.rank)]
    return DeviceMesh.from_group(groups, world.device.type, own, mesh_dim_names=("replicate", "shard"))


def _span(place: Placement, shard: int, shards: int) -> range:
    """FSDP gives each rank equally many rows, as long as they last."""
    rows, width = place.local_shape[0], math.prod(place.local_shape[1:])
    each = -(-rows // shards)
    return range(min(rows, shard * each) * width, min(rows, (shard + 1) * each) * width)


class ExpertsUnit(nn.Module):
    """Other ranks hold the same experts than the same attention, so a layer's experts are sharded apart.

    This holds them, and runs their whole block. FSDP's hooks for them thus fire around its graph, not inside it.
    """

    def __init__(self, experts: nn.Module, block: nn.Module) -> None:
        super().__init__()
        self.experts, self.forward = experts, partial(block)


class FSDP(DataParallel):
    """Stage 2 gathers the weights once and keeps them until the update. Stage 3 drops each layer's after each use."""

    def __init__(self, chunks: Sequence[Shardable], config: Config, world: World) -> None:
        dtype, offload = devices.DTYPES[config.precision.name], config.memory.cpu_offload
        # The embedding returns a view, which is only unsafe to change in place, and nothing does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        self._drops = config.memory.zero_stage == 3
        self._options: dict[str, Any] = {
            "mesh": _mesh(config, world, world.groups.dp, config.grid.sharing_weights, config.shard_size),
            "mp_policy": MixedPrecisionPolicy(
                dtype, dtype if config.precision.grad_reduce_in_bf16 else torch.float32, cast_forward_inputs=False
            ),
            "offload_policy": CPUOffloadPolicy(devices.is_gpu(world.device)) if offload else OffloadPolicy(),
        }
        if config.model.num_experts:
            mesh = _mesh(config, world, world.groups.expert_dp, config.grid.sharing_experts, config.expert_shard_size)
            self._expert_options: dict[str, Any] = self._options | {"mesh": mesh}
        self.modules, self.shards = list(chunks), []
        self._units: list[Any] = []
        self._parameters: list[Any] = []
        self._owners: list[Any] = []
        self._places: list[Placement] = []
        self._gathered: dict[int, Tensor] = {}
        for chunk in chunks:
            places = chunk.placements(config, world.groups)
            self._shard(chunk.float())
            # Only now do the weights get storage, and only for this rank's rows.
            chunk.to_empty(device=devices.HOST if offload else world.device)
            for name, parameter in chunk.named_parameters():
                self._parameters.append(parameter)
                master = self._parameters[-1].detach().to_local().view(-1)
                holders = Holders.of(places[name], config, world)
                self._places.append(places[name])
                if len(master):
                    self.shards.append(Shard(places[name], _span(places[name], holders.shard, holders.shards), master))
                    self._owners.append(parameter)
        if config.defers_all_reduce:
            self.no_sync = self._without_all_reduce

    def _shard_block(self, chunk: Shardable, number: int) -> list[Any]:
        """Returns its units, in the order in which they are called."""
        block, experts = chunk.layers[number], chunk.experts_of(number)
        if experts is None:
            return [fully_shard(block, reshard_after_forward=self._drops, **self._options)]
        around: Any = ExpertsUnit(experts, block)
        chunk.add_module(f"experts_{number}", around)
        chunk.calls[number] = fully_shard(around, reshard_after_forward=self._drops, **self._expert_options)
        around.set_modules_to_backward_prefetch([around])
        fully_shard(block, reshard_after_forward=self._drops, ignored_params=set(experts.parameters()), **self._options)
        return [around, block]

    def _shard(self, chunk: Shardable) -> None:
        ends = chunk.ends()
        first, last = (
            [[fully_shard(end, reshard_after_forward=self._drops, **self._options)]] if end else [] for end in ends
        )
        parts = [*first, *(self._shard_block(chunk, number) for number in chunk.calls), *last]
        # The chunk itself keeps the final norm, and an embedding that both of its ends use.
        root: Any = fully_shard(chunk, reshard_after_forward=False, **self._options)
        for index, (*_, unit) in enumerate(parts):
            # An embedding's backward pass needs no weights, and the head has taken its gradient already.
            unit.set_unshard_in_backward(unit not in ends)
            unit.set_modules_to_forward_prefetch(parts[index + 1] if index + 1 < len(parts) else [])
            # Named, because FSDP's own guess follows the order of forward passes, which a pipeline interleaves.
            unit.set_modules_to_backward_prefetch(parts[max(0, index - 1)])
        root.set_modules_to_backward_prefetch(parts[-1] if parts else [root])
        for unit in [*chain(*parts), root]:
            unit.set_reshard_after_backward(self._drops, recurse=False)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            self._units.append(unit)

    def sharings(self) -> list[Sharing]:
        found = []
        for of_experts in (False, True):
            if places := [place for place in self._places if place.of_experts == of_experts]:
                *across, within = (self._expert_options if of_experts else self._options)["mesh"].get_all_groups()
                span = partial(_span, shards=within.size())
                found.append(Sharing(of_experts, places, if_several(within), across[0] if across else None, span))
        return found

    def _set_all_reduce(self, required: bool) -> None:
        for unit in self._units:
            unit.set_requires_all_reduce(required, recurse=False)

    @contextmanager
    def _without_all_reduce(self) -> Iterator[None]:
        """The schedule leaves this before each chunk's last backward pass. After an evaluation it may never leave."""
        self._set_all_reduce(False)
        yield
        self._set_all_reduce(True)

    def zero_gradients(self) -> None:
        self._set_all_reduce(True)
        for parameter in self._parameters:
            parameter.grad = None

    def gradients(self) -> list[Tensor]:
        """A weight that a plugin leaves unused has none."""
        pairs = zip(self._owners, self.shards, strict=True)
        return [torch.zeros_like(s.master) if p.grad is None else p.grad.to_local().view(-1) for p, s in pairs]

    def sync_parameters(self) -> None:
        for unit in self._units:
            unit.reshard()

    def tensors(self) -> Iterator[Tensor]:
        for parameter in self._parameters:
            yield from (tensor.to_local() for tensor in (parameter, parameter.grad) if tensor is not None)
        for whole in self._gathered.values():
            yield from (tensor for tensor in (whole, whole.grad) if tensor is not None)
        for unit in self._units:
            # Until the last microbatch, hybrid ZeRO sums the gradients here. FSDP has no public way to them.
            group = unit._get_fsdp_state()._fsdp_param_group
            if group and group._partial_reduce_output is not None:
                yield group._partial_reduce_output

    @contextmanager
    def watch(self, look: Callable[[], None]) -> Iterator[None]:
        """A unit's whole weights show only while it runs. It holds the most when its last gradient arrives."""
        handles: list[Any] = []
        met: set[nn.Module] = set()

        def meet(unit: nn.Module, inputs: Any) -> None:
            whole = [parameter for parameter in unit.parameters() if type(parameter) is nn.Parameter]
            self._gathered |= {id(parameter): parameter for parameter in whole}
            if unit not in met:
                met.add(unit)
                handles.extend(one.register_post_accumulate_grad_hook(lambda _: look()) for one in whole[:2])

        handles += [unit.register_forward_pre_hook(meet) for unit in self._units]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
