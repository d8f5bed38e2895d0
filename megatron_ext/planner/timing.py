"""The time of a step: compute, the communication that it does not hide, and the pipeline's bubble.

Each GPU has its own few constants in `hardware.py`. Those below hold for all. `benchmarks/published.py` names the ones
that are fitted, to our own jobs' modelled steps and to published runs. The rest are estimates.
"""

import math
from dataclasses import dataclass

from megatron_ext.architecture import Block, Experts, Usage, architecture_of
from megatron_ext.architecture.matrix_jobs import Work
from megatron_ext.architecture.mixers.attention import keys_seen
from megatron_ext.architecture.mixers.recurrent import CHUNK
from megatron_ext.architecture.usage import BYTES, keeps_fp8_weights, overlap_pieces
from megatron_ext.architecture.whole import count_kinds
from megatron_ext.config.schema import Config
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.memory import usage_of
from megatron_ext.planner.owners import dealt_jobs
from megatron_ext.planner.stages import StageShare, recomputed_layers

# Fused attention's speed, over a large matmul's. A query costs as much as if it saw so many more keys.
ATTENTION_SHARE, LOST_KEYS = 0.487, 350
# Of that speed: with heads of at most 64 channels; and on Hopper and B200, by any other kernel than cuDNN's.
NARROW_HEAD_SHARE, OTHER_KERNEL_SHARE = 0.8, 0.55
# A matmul of k-wide matrices on one GPU runs at k / (k + this) of full speed.
HALF_SPEED_WIDTH = 219
# The speed of the experts' matmuls, with their router and their sorting, over that of plain ones of their shapes.
GROUPED_SHARE = 0.864
# Norms, activations, RoPE and residuals: passes over a layer's activations, forward and backward together.
PASSES_COMPILED, PASSES_EAGER = 2.83, 10.3
# The passes that rounding to FP8 adds: with a scale for each tensor, and with blocks.
PASSES_FP8, PASSES_FP8_BLOCKS = 0.892, 4.41
# The host's time to launch one layer's forward and backward kernels. With small microbatches the GPU waits for it.
LAUNCH_SECONDS, LAUNCH_SECONDS_WITH_TP = 0.00229, 0.00438
# The share of that time that a compiled block takes, and the factor by which FP8 raises any layer's.
COMPILED_LAUNCHES, FP8_LAUNCHES = 0.4, 1.35
# The share of a link's rated speed that collectives reach: inside a node, and between nodes.
LINK_SHARE, NETWORK_SHARE = 0.701, 0.632
# The latency of one step of a ring: inside a node, and between nodes.
LINK_HOP_SECONDS, HOP_SECONDS = 6e-6, 2e-5
# Even a hidden transfer takes some of the GPU, and each round of them makes all ranks wait for the slowest.
HIDDEN_TRANSFER_COST, ROUND_COST = 0.15, 0.00915
# The share of a link's rated speed that an all-to-all reaches, with its wait for the rank that has the most to do.
ALL_TO_ALL_SHARE = 0.632
# What each hop to the experts takes beside its bytes: its latency, and its share of the counts, the lists and the wait.
EXPERT_HOP_SECONDS = 0.0001
# The host's time that a layer's experts add, by themselves and under EP.
EXPERT_SECONDS, EP_SECONDS = 1e-3, 4.5e-3
# A scan's passes over its heads' keys and values and its chunks' states: forward, forward again, and backward.
SCAN_PASSES = 34.9
# The host's time for a scan's kernels.
SCAN_SECONDS = 0.002
FP32_SHARE = 1 / 15
# The share of FP8's higher peak that its matmuls reach.
FP8_SHARE = 0.651
# What --tp-comm-overlap leaves of a transfer's time, as its pieces slow the matmul; and the host's time for a piece.
OVERLAP_COST, PIECE_SECONDS = 0.451, 5e-5
# Bytes that the norm and AdamW read and write for a parameter, and the bytes a second that one rank's CPUs manage.
UPDATE_BYTES, HOST_MEMORY_BANDWIDTH = 42, 30e9
_ENDLESS = 1e9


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


def _ring(machine: Machine, size: float, ranks: int, stride: int) -> float:
    """One all-gather or reduce-scatter of `size` bytes, among `ranks` ranks that are `stride` apart."""
    gpu = machine.gpu
    speed, latency = gpu.link_bandwidth * LINK_SHARE, LINK_HOP_SECONDS
    if ranks * stride > machine.linked_gpus:
        # A group has the network cards of those of its members that share a node.
        speed = min(speed, gpu.network_bandwidth * NETWORK_SHARE * max(1, machine.linked_gpus // stride))
        latency = HOP_SECONDS
    return (ranks - 1) * (size / ranks / (speed * 1e9) + latency)


def _all_to_all(machine: Machine, size: float, ranks: int, stride: int = 1) -> float:
    """Each of `ranks` ranks that are `stride` apart sends `size` bytes, in equal parts to all."""
    near = min(ranks, max(1, machine.linked_gpus // stride))
    within, across = (near - 1) / machine.gpu.link_bandwidth, (ranks - near) / machine.gpu.network_bandwidth
    return max(within, across) * size / ranks / (ALL_TO_ALL_SHARE * 1e9) + HOP_SECONDS * (ranks > 1)


def _dispatch(config: Config, machine: Machine, experts: Experts) -> tuple[float, float]:
    """One way between a rank's tokens and its experts: the bytes that its kernels move, and the transfers' seconds."""
    ep, router, row = config.parallel.ep, experts.router, BYTES[config.precision.name] * experts.expert.hidden
    size, neighbours = row * config.microbatch_tokens / config.parallel.tp, math.gcd(ep, machine.linked_gpus)
    if ep == 1:
        return size * (1 + router.topk), 0
    for_ranks = size * ep * router.share_reaching(ep)
    moved = size * (1 + router.topk) + 2 * for_ranks
    if neighbours in (1, ep):
        return moved, _all_to_all(machine, for_ranks, ep) + EXPERT_HOP_SECONDS
    for_nodes = size * (nodes := ep // neighbours) * router.share_reaching(nodes)
    hops = _all_to_all(machine, for_nodes, nodes, machine.linked_gpus) + _all_to_all(machine, for_ranks, neighbours)
    return moved + 2 * for_nodes, hops + 2 * EXPERT_HOP_SECONDS


def _routing(config: Config, machine: Machine, experts: Experts, again: float) -> tuple[float, float]:
    """What experts cost beyond a dense part of their active size: narrow matmuls and copies. Then one way's seconds."""
    parallel, mlp = config.parallel, experts.expert
    rows, local = experts.router.topk * config.microbatch_tokens / parallel.tp, experts.router.experts / parallel.ep
    dense = _matmul_speed(config, machine, min(config.microbatch_tokens, mlp.hidden / parallel.tp**0.5))
    grouped = GROUPED_SHARE * _matmul_speed(config, machine, min(rows / local, mlp.hidden, mlp.inner_width))
    # With few rows, a matmul takes as long as it needs to read the weights, or to add to their gradient in fp32.
    flops, bandwidth, width = (
        2 * rows * mlp.matmul_parameters,
        machine.gpu.memory_bandwidth * 1e9,
        BYTES[config.precision.name],
    )
    by_weights, for_weights = (
        max(flops / grouped, size * local * mlp.matmul_parameters / bandwidth) for size in (width, 8)
    )
    compute = (2 + again) * by_weights + for_weights - (3 + again) * flops / dense
    copied, way = _dispatch(config, machine, experts)
    return compute + (4 + 2 * again) * copied / bandwidth, way


def _exchanges(config: Config, way: float, compute: float, again: float) -> float:
    """Exposed seconds of a layer's four ways. In a pair, each pass's two have the other pass beside them."""
    if not config.overlaps_ep:
        return (4 + 2 * again) * way
    forward, waiting = compute / (3 + again), config.parallel.pp * (1 + 1 / config.parallel.vpp) - 1
    paired = sum(max(2 * way - cover, 0) for cover in (forward, compute - forward)) + 4 * way * HIDDEN_TRANSFER_COST
    alone = min(1, waiting / config.microbatches)
    return 2 * again * way + alone * 4 * way + (1 - alone) * paired


def attended_length(config: Config) -> int:
    """Documents of random lengths leave a token as many keys as a shorter sample would."""
    length, mean = config.model.seq_length, config.data.mean_document_length
    if not config.data.reset_attention_mask:
        return length
    keys = mean * (1 + mean / length * math.expm1(-length / mean))
    return min(length, max(1, round(2 * keys)))


def _context(config: Config, machine: Machine, block: Block, usage: Usage, again: float) -> float:
    """Context parallelism's transfers, forward and backward. Nothing hides them."""
    queries, keys_and_values = block.attention.attended_widths(usage) if block.attention else (0, 0)
    size = usage.width * config.microbatch_tokens
    if block.mixer.gathers_under_cp(usage):
        whole = size * keys_and_values * usage.cp
        return (1 + again) * _ring(machine, whole, usage.cp, usage.tp) + _all_to_all(machine, whole, usage.cp, usage.tp)
    trips = (_all_to_all(machine, size * width, usage.cp, usage.tp) for width in (queries + keys_and_values, queries))
    return (2 + again) * sum(trips)


def _matmul_speed(config: Config, machine: Machine, narrowest: float, precision: str = "") -> float:
    share = FP32_SHARE if (precision or config.precision.name) == "fp32" and machine.on_gpu else 1
    return machine.gpu.peak_flops * machine.gpu.matmul_share * share * narrowest / (narrowest + HALF_SPEED_WIDTH)


def _saved_by_fp8(config: Config, machine: Machine, block: Block) -> float:
    """As a number of parameters that a token need not be multiplied by."""
    if not (config.precision.fp8_format and machine.gpu.fp8_tflops):
        return 0
    gain = 1 + FP8_SHARE * (machine.gpu.fp8_tflops / machine.gpu.tflops - 1)
    routed = block.experts.router.topk * block.experts.expert.matmul_parameters if block.experts else 0
    return (block.matmul_parameters - routed * config.precision.no_fp8_experts) * (1 - 1 / gain)


def _mixing_speed(config: Config, machine: Machine, block: Block, usage: Usage) -> float:
    window, model = block.attention.window if block.attention else None, config.model
    keys = keys_seen(attended_length(config), window)
    share = ATTENTION_SHARE * keys / (keys + LOST_KEYS)
    if model.kv_channels <= 64 and not model.multi_latent_attention:
        share *= NARROW_HEAD_SHARE
    has_mask = usage.masks_documents or usage.gathers_keys or model.has_sinks or window
    if 9 <= machine.gpu.compute_capability < 11 and (has_mask or not usage.attends_by_cudnn):
        share *= OTHER_KERNEL_SHARE
    return share * _matmul_speed(config, machine, _ENDLESS)


def _beside_mixing(config: Config, machine: Machine, block: Block, again: float) -> float:
    """Seconds for one token: --qk-clip's pass over the logits, or a scan's traffic, which is what limits it."""
    if part := block.recurrent:
        states = part.heads * part.key_channels * part.value_channels / CHUNK
        moved = SCAN_PASSES * (1 + again / 4) * (states + part.heads * (part.key_channels + part.value_channels))
        return BYTES[config.precision.name] * moved / (machine.gpu.memory_bandwidth * 1e9)
    if not config.optimizer.qk_clip:
        return 0
    logits = block.mixing_flops(attended_length(config)) / 2
    return (1 + again) * logits / _mixing_speed(config, machine, block, usage_of(config, machine))


def _is_mostly_fp8(config: Config, block: Block) -> bool:
    return config.precision.fp8_experts if block.experts else bool(config.precision.fp8_format)


def _bytes_for_a_weight(config: Config, block: Block) -> int:
    """In each microbatch: to add its gradient to the step's, unless its matmul does, and to round it anew."""
    width, is_fp8 = BYTES[config.precision.name], _is_mostly_fp8(config, block)
    is_added_apart = is_fp8 or (bool(block.experts) and config.parallel.ep == 1)
    added = (width + 8) * (config.memory.zero_stage < 2 and is_added_apart)
    return added + (3 * width + 2) * (is_fp8 and not keeps_fp8_weights(config))


def _layer(config: Config, machine: Machine, block: Block, again: float) -> tuple[float, float]:
    """Compute and TP communication of one layer on one microbatch, of which the share `again` is recomputed."""
    model, usage, tokens = config.model, usage_of(config, machine), config.microbatch_tokens
    tp, width = usage.tp, usage.width
    matmuls = 2 * (block.matmul_parameters - _saved_by_fp8(config, machine, block))
    token = matmuls / _matmul_speed(config, machine, min(tokens, model.hidden_size / tp**0.5))
    token += block.mixing_flops(attended_length(config)) / _mixing_speed(config, machine, block, usage)
    compute = (3 + again) * tokens * token / tp
    compute += tokens * _beside_mixing(config, machine, block, again) / tp
    passes = (PASSES_COMPILED if usage.fused else PASSES_EAGER) + again + (0.5 if usage.selective else 0)
    passes += (PASSES_FP8_BLOCKS if usage.fp8_blocks else PASSES_FP8) * _is_mostly_fp8(config, block)
    attention_width, feed_forward_width = block.inner_widths
    activations = 6 * usage.residual_bytes + width * (attention_width + 2 * feed_forward_width) / tp
    held = block.matmul_parameters / tp
    if block.experts:  # a rank has its own experts, and not those of one token
        router = block.experts.router
        held += (router.experts / config.parallel.ep - router.topk / tp) * block.experts.expert.matmul_parameters
    moved = passes * tokens * activations + _bytes_for_a_weight(config, block) * held
    compute += moved / (machine.gpu.memory_bandwidth * 1e9)
    # Four transfers forward and four backward. megatron-core hides the backward ones, unless the sequence is split.
    exposed = 4 + 4 * again + (2 if config.parallel.sequence_parallel else 0)
    transfers = _ring(machine, width * tokens * model.hidden_size, tp, 1)
    if block.experts and not block.experts.shared:
        transfers /= 2  # only attention is split over TP
    communication, launch = exposed * transfers, (LAUNCH_SECONDS_WITH_TP if tp > 1 else LAUNCH_SECONDS)
    launch *= COMPILED_LAUNCHES if usage.compiled else 1
    if config.overlaps_tp:
        communication = max(communication - compute / 2, OVERLAP_COST * communication)
        launch += 6 * tp * overlap_pieces(tp) * PIECE_SECONDS
    communication += _unhidden(4 * transfers, compute / 3)
    communication += _context(config, machine, block, usage, again) if usage.cp > 1 else 0
    launch += SCAN_SECONDS if block.recurrent else 0
    if block.experts:
        more, way = _routing(config, machine, block.experts, again)
        compute, launch = compute + more, launch + (EP_SECONDS if config.parallel.ep > 1 else EXPERT_SECONDS)
        communication += _exchanges(config, way, compute, again)
    launch *= (1 + again / 3) * (FP8_LAUNCHES if _is_mostly_fp8(config, block) else 1)
    return max(compute, launch - communication), communication


def _unhidden(transfers: float, cover: float) -> float:
    return max(transfers - cover, HIDDEN_TRANSFER_COST * transfers)


def _head(config: Config, machine: Machine) -> float:
    tokens, columns = config.microbatch_tokens, config.padded_vocab / config.parallel.tp
    matmuls = 6 * config.model.hidden_size / _matmul_speed(config, machine, min(tokens, config.model.hidden_size))
    moved = 6 if config.kernels.compiles(machine.on_gpu) else 40
    rows = tokens * (1 + config.model.mtp_num_layers)
    return rows * columns * (matmuls + moved / (machine.gpu.memory_bandwidth * 1e9))


def head_in_layers(config: Config, machine: Machine) -> float:
    """How many layers the output layer, the loss and multi-token prediction are worth."""
    architecture = architecture_of(config)
    layers, predictors = (
        sum(sum(_layer(config, machine, block, 0)) * count for block, count in count_kinds(blocks))
        for blocks in (architecture.blocks, architecture.predictors)
    )
    return (_head(config, machine) + predictors) * config.model.num_layers / layers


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
            reduce += _ring(machine, count * gradient_width, ranks, stride)
            gather += _ring(machine, count * width, ranks, stride)
            across_replicas += 2 * _ring(machine, count * gradient_width / ranks, holders // ranks, stride * ranks)
    if zero < 2:
        reduce *= 2 - zero
        once = _unhidden(reduce, microbatch * 2 / 3) if parallel.overlap_grad_reduce else reduce
        once += zero * (_unhidden(gather, microbatch / 3) if parallel.overlap_param_gather else gather)
        return 0, once
    last = 0.0
    if config.defers_all_reduce:
        last = _unhidden(across_replicas, microbatch * 2 / 3)
    else:
        reduce += across_replicas
    uploads = 0.0
    if config.memory.cpu_offload:
        uploads = stage.shard_bytes(config, 4 * stage.parameters) / (machine.gpu.host_bandwidth * 1e9)
    # FSDP copies weights and gradients into and out of its buffers. The first gather has nothing to hide behind.
    copies = stage.parameters * (width + 4 + 4 * width * (zero == 3)) / (machine.gpu.memory_bandwidth * 1e9)
    gathers, first = (2 * (gather + uploads), 0.0) if zero == 3 else (0.0, _unhidden(gather + uploads, microbatch / 3))
    each = _unhidden(reduce + gathers, microbatch) + (reduce + gathers) / max(2, sum(stage.chunks)) + copies + uploads
    return each, first + last


def _update(config: Config, machine: Machine, stage: StageShare) -> float:
    bandwidth = HOST_MEMORY_BANDWIDTH if config.memory.cpu_offload else machine.gpu.memory_bandwidth * 1e9
    seconds = stage.shard_bytes(config, UPDATE_BYTES * stage.parameters) / bandwidth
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
            speed = _matmul_speed(config, machine, min(weight.shape[-2:]), work.precision)
            ways = _all_to_all(machine, size, shards, stride) + _all_to_all(machine, size, tp)
            seconds += rounds * (together * work.flops(weight) / speed + work.trips * ways)
            seconds += _ring(machine, count * size / tp / shards, copies // shards, stride * shards)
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
    return 1e9 * (machine.gpu.network_bandwidth * NETWORK_SHARE if far else machine.gpu.link_bandwidth * LINK_SHARE)


def step_time(config: Config, machine: Machine, stages: list[StageShare]) -> Time:
    parallel, count, chunk = config.parallel, config.microbatches, max(1, stages[len(stages) // 2].chunks[0])
    again, kinds = recomputed_layers(config, chunk) / chunk, architecture_of(config).kinds
    seconds = {id(block): _layer(config, machine, block, again) for block, _ in kinds}

    def of_layers(kinds: list[tuple[Block, int]]) -> tuple[float, float]:
        """Their compute, and their communication."""
        each = [(seconds[id(block)], count) for block, count in kinds]
        return sum(compute * n for (compute, _), n in each), sum(waits * n for (_, waits), n in each)

    head, sends = _head(config, machine), 0.0
    if parallel.pp > 1:
        size = config.microbatch_tokens * usage_of(config, machine).residual_bytes
        sends = 2 * parallel.vpp * (size / _between_stages(config, machine) + HOP_SECONDS)
    stage = max(stages, key=lambda stage: sum(of_layers(stage.kinds)) + (head if stage.last else 0))
    compute, in_layers = of_layers(stage.kinds)
    compute += head if stage.last else 0
    each, once = _data_parallel(config, machine, stage, compute)
    # A pair of passes needs both its inputs at its start, and has both its results only at its end.
    exposed_sends = _unhidden(sends, compute) if parallel.overlaps_p2p and not config.overlaps_ep else sends
    transfers = in_layers + each + exposed_sends
    rounds = sum(size > 1 for size in (parallel.tp, parallel.cp, parallel.ep, config.grid.weight_copies))
    rounds += (parallel.pp > 1) * parallel.vpp**0.5 + min(config.memory.zero_stage, 2)
    average = (sum(of_layers(kinds)) + head) / parallel.pp + sends + each
    return Time(
        compute=count * compute + _update(config, machine, stage),
        communication=count * (transfers + ROUND_COST * rounds * compute) + once + _tied_embedding(config, machine),
        bubble=(parallel.pp - 1) / parallel.vpp * average,
    )
