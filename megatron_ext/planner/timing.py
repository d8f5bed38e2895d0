"""The time of a step: compute, the communication that it does not hide, and the pipeline's bubble."""

import math
from dataclasses import dataclass

from megatron_ext.architecture import Block, architecture_of
from megatron_ext.architecture.matrix_jobs import Work
from megatron_ext.architecture.usage import BYTES
from megatron_ext.config.schema import Config
from megatron_ext.planner import rates
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.layer_timing import head_seconds, layer_seconds
from megatron_ext.planner.memory import usage_of
from megatron_ext.planner.owners import dealt_jobs
from megatron_ext.planner.stages import StageShare, recomputed_layers


@dataclass(frozen=True)
class Time:
    """Seconds in one step, on the slowest stage."""

    compute: float
    communication: float
    bubble: float

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble

    def times(self, factor: float) -> "Time":
        return Time(factor * self.compute, factor * self.communication, factor * self.bubble)


def _data_parallel(config: Config, machine: Machine, stage: StageShare, microbatch: float) -> tuple[float, float]:
    """Exposed seconds on each microbatch, and once in a step."""
    zero, parallel, width = config.memory.zero_stage, config.parallel, BYTES[config.precision.name]
    grid, gradient_width = config.grid, 2 if config.precision.grad_reduce_in_bf16 else 4
    reduce = gather = across_replicas = 0.0
    for count, holders, shards, stride in (
        (stage.parameters - stage.experts, grid.weight_copies, config.shard_size, grid.tp),
        (stage.experts, grid.expert_copies, config.expert_shard_size, grid.ep),
    ):
        if count:
            ranks = shards if zero else holders
            reduce += rates.ring(machine, count * gradient_width, ranks, stride)
            gather += rates.ring(machine, count * width, ranks, stride)
            across_replicas += 2 * rates.ring(machine, count * gradient_width / ranks, holders // ranks, stride * ranks)
    if zero < 2:
        reduce *= 2 - zero
        once = rates.unhidden(reduce, microbatch * 2 / 3) if parallel.overlap_grad_reduce else reduce
        once += zero * (rates.unhidden(gather, microbatch / 3) if parallel.overlap_param_gather else gather)
        return 0, once
    last = 0.0
    if config.defers_all_reduce:
        last = rates.unhidden(across_replicas, microbatch * 2 / 3)
    else:
        reduce += across_replicas
    uploads = 0.0
    if config.memory.cpu_offload:
        uploads = stage.shard_bytes(config, 4 * stage.parameters) / (machine.gpu.host_bandwidth * 1e9)
    # FSDP copies weights and gradients into and out of its buffers. The first gather has nothing to hide behind.
    copies = stage.parameters * (width + 4 + 4 * width * (zero == 3)) / (machine.gpu.memory_bandwidth * 1e9)
    gathers, first = (
        (2 * (gather + uploads), 0.0) if zero == 3 else (0.0, rates.unhidden(gather + uploads, microbatch / 3))
    )
    each = (
        rates.unhidden(reduce + gathers, microbatch) + (reduce + gathers) / max(2, sum(stage.chunks)) + copies + uploads
    )
    return each, first + last


def _update(config: Config, machine: Machine, stage: StageShare) -> float:
    bandwidth = rates.HOST_MEMORY_BANDWIDTH if config.memory.cpu_offload else machine.gpu.memory_bandwidth * 1e9
    seconds = stage.shard_bytes(config, rates.UPDATE_BYTES * stage.parameters) / bandwidth
    return seconds + (_owners_seconds(config, machine, stage) if config.optimizer.rule != "adamw" else 0)


def _owners_seconds(config: Config, machine: Machine, stage: StageShare) -> float:
    """Each round takes as long as its costliest job: the rule's own work, and the ways to the owner and back."""
    grid, work, seconds = config.grid, Work(config), 0.0
    for of_experts, tp, copies, shards, stride in (
        (False, grid.tp, grid.weight_copies, config.shard_size, grid.tp),
        (True, 1, grid.expert_copies, config.expert_shard_size, grid.ep),
    ):
        for weight, together, count, rounds in dealt_jobs(config, stage, of_experts):
            size = together * math.prod(weight.shape[-2:]) * BYTES[work.precision]
            speed = rates.matmul_speed(config, machine, min(weight.shape[-2:]), work.precision)
            ways = rates.all_to_all(machine, size, shards, stride) + rates.all_to_all(machine, size, tp)
            seconds += rounds * (together * work.flops(weight) / speed + work.trips * ways)
            seconds += rates.ring(machine, count * size / tp / shards, copies // shards, stride * shards)
    return seconds


def _tied_embedding(config: Config, machine: Machine) -> float:
    """The first and the last stage sum their gradients of it."""
    if not architecture_of(config).sharing_stages(config.parallel.pp):
        return 0
    size = 4 * config.padded_vocab * config.model.hidden_size / config.parallel.tp / config.shard_size
    return size / _between_stages(config, machine)


def _between_stages(config: Config, machine: Machine) -> float:
    """Bytes a second."""
    far = config.world_size > machine.linked_gpus
    return 1e9 * (
        machine.gpu.network_bandwidth * rates.NETWORK_SHARE if far else machine.gpu.link_bandwidth * rates.LINK_SHARE
    )


def step_time(config: Config, machine: Machine, stages: list[StageShare]) -> Time:
    parallel, count, chunk = config.parallel, config.microbatches, max(1, stages[len(stages) // 2].chunks[0])
    again, kinds = recomputed_layers(config, chunk) / chunk, architecture_of(config).kinds
    seconds = {id(block): layer_seconds(config, machine, block, again) for block, _ in kinds}

    def of_layers(kinds: list[tuple[Block, int]]) -> tuple[float, float]:
        """Their compute, and their communication."""
        each = [(seconds[id(block)], count) for block, count in kinds]
        return sum(compute * n for (compute, _), n in each), sum(waits * n for (_, waits), n in each)

    head, sends = head_seconds(config, machine), 0.0
    if parallel.pp > 1:
        size = config.microbatch_tokens * usage_of(config, machine).residual_bytes
        sends = 2 * parallel.vpp * (size / _between_stages(config, machine) + rates.HOP_SECONDS)
    stage = max(stages, key=lambda stage: sum(of_layers(stage.kinds)) + (head if stage.last else 0))
    compute, in_layers = of_layers(stage.kinds)
    compute += head if stage.last else 0
    each, once = _data_parallel(config, machine, stage, compute)
    # A pair of passes needs both its inputs at its start, and has both its results only at its end.
    exposed_sends = rates.unhidden(sends, compute) if parallel.overlaps_p2p and not config.overlaps_ep else sends
    transfers = in_layers + each + exposed_sends
    rounds = sum(size > 1 for size in (parallel.tp, parallel.cp, parallel.ep, config.grid.weight_copies))
    rounds += (parallel.pp > 1) * parallel.vpp**0.5 + min(config.memory.zero_stage, 2)
    average = (sum(of_layers(kinds)) + head) / parallel.pp + sends + each
    return Time(
        compute=count * compute + _update(config, machine, stage),
        communication=count * (transfers + rates.ROUND_COST * rounds * compute)
        + once
        + _tied_embedding(config, machine),
        bubble=(parallel.pp - 1) / parallel.vpp * average,
    )
