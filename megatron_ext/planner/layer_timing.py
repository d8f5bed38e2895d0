"""The time that one layer, or the head, takes for one microbatch."""

import math

from megatron_ext.architecture import Block, Experts, Usage, architecture_of
from megatron_ext.architecture.mixers.attention import keys_seen
from megatron_ext.architecture.mixers.recurrent import CHUNK
from megatron_ext.architecture.usage import BYTES, keeps_fp8_weights, overlap_pieces
from megatron_ext.architecture.whole import count_kinds
from megatron_ext.config.schema import Config
from megatron_ext.planner import rates
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.memory import usage_of

_ENDLESS = 1e9


def _dispatch(config: Config, machine: Machine, experts: Experts) -> tuple[float, float]:
    """One way between a rank's tokens and its experts: the bytes that its kernels move, and the transfers' seconds."""
    ep, router, row = config.parallel.ep, experts.router, BYTES[config.precision.name] * experts.expert.hidden
    size, neighbours = row * config.microbatch_tokens / config.parallel.tp, math.gcd(ep, machine.linked_gpus)
    if ep == 1:
        return size * (1 + router.topk), 0
    for_ranks = size * ep * router.share_reaching(ep)
    moved = size * (1 + router.topk) + 2 * for_ranks
    if neighbours in (1, ep):
        return moved, rates.all_to_all(machine, for_ranks, ep) + rates.EXPERT_HOP_SECONDS
    for_nodes = size * (nodes := ep // neighbours) * router.share_reaching(nodes)
    hops = rates.all_to_all(machine, for_nodes, nodes, machine.linked_gpus) + rates.all_to_all(
        machine, for_ranks, neighbours
    )
    return moved + 2 * for_nodes, hops + 2 * rates.EXPERT_HOP_SECONDS


def _routing(config: Config, machine: Machine, experts: Experts, again: float) -> tuple[float, float]:
    """What experts cost beyond a dense part of their active size: narrow matmuls and copies. Then one way's seconds."""
    parallel, mlp = config.parallel, experts.expert
    rows, local = experts.router.topk * config.microbatch_tokens / parallel.tp, experts.router.experts / parallel.ep
    dense = rates.matmul_speed(config, machine, min(config.microbatch_tokens, mlp.hidden / parallel.tp**0.5))
    grouped = rates.GROUPED_SHARE * rates.matmul_speed(config, machine, min(rows / local, mlp.hidden, mlp.inner_width))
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
    paired = (
        sum(max(2 * way - cover, 0) for cover in (forward, compute - forward)) + 4 * way * rates.HIDDEN_TRANSFER_COST
    )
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
        return (1 + again) * rates.ring(machine, whole, usage.cp, usage.tp) + rates.all_to_all(
            machine, whole, usage.cp, usage.tp
        )
    trips = (
        rates.all_to_all(machine, size * width, usage.cp, usage.tp) for width in (queries + keys_and_values, queries)
    )
    return (2 + again) * sum(trips)


def _saved_by_fp8(config: Config, machine: Machine, block: Block) -> float:
    """As a number of parameters that a token need not be multiplied by."""
    if not (config.precision.fp8_format and machine.gpu.fp8_tflops):
        return 0
    gain = 1 + rates.FP8_SHARE * (machine.gpu.fp8_tflops / machine.gpu.tflops - 1)
    routed = block.experts.router.topk * block.experts.expert.matmul_parameters if block.experts else 0
    return (block.matmul_parameters - routed * config.precision.no_fp8_experts) * (1 - 1 / gain)


def _mixing_speed(config: Config, machine: Machine, block: Block, usage: Usage) -> float:
    window, model = block.attention.window if block.attention else None, config.model
    keys = keys_seen(attended_length(config), window)
    share = rates.ATTENTION_SHARE * keys / (keys + rates.LOST_KEYS)
    if model.kv_channels <= 64 and not model.multi_latent_attention:
        share *= rates.NARROW_HEAD_SHARE
    has_mask = usage.masks_documents or usage.gathers_keys or model.has_sinks or window
    if 9 <= machine.gpu.compute_capability < 11 and (has_mask or not usage.attends_by_cudnn):
        share *= rates.OTHER_KERNEL_SHARE
    return share * rates.matmul_speed(config, machine, _ENDLESS)


def _beside_mixing(config: Config, machine: Machine, block: Block, again: float) -> float:
    """Seconds for one token: --qk-clip's pass over the logits, or a scan's traffic, which is what limits it."""
    if part := block.recurrent:
        states = part.heads * part.key_channels * part.value_channels / CHUNK
        moved = rates.SCAN_PASSES * (1 + again / 4) * (states + part.heads * (part.key_channels + part.value_channels))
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


def layer_seconds(config: Config, machine: Machine, block: Block, again: float) -> tuple[float, float]:
    """Compute and TP communication of one layer on one microbatch, of which the share `again` is recomputed."""
    model, usage, tokens = config.model, usage_of(config, machine), config.microbatch_tokens
    tp, width = usage.tp, usage.width
    matmuls = 2 * (block.matmul_parameters - _saved_by_fp8(config, machine, block))
    token = matmuls / rates.matmul_speed(config, machine, min(tokens, model.hidden_size / tp**0.5))
    token += block.mixing_flops(attended_length(config)) / _mixing_speed(config, machine, block, usage)
    compute = (3 + again) * tokens * token / tp
    compute += tokens * _beside_mixing(config, machine, block, again) / tp
    passes = (rates.PASSES_COMPILED if usage.fused else rates.PASSES_EAGER) + again + (0.5 if usage.selective else 0)
    passes += (rates.PASSES_FP8_BLOCKS if usage.fp8_blocks else rates.PASSES_FP8) * _is_mostly_fp8(config, block)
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
    transfers = rates.ring(machine, width * tokens * model.hidden_size, tp, 1)
    if block.experts and not block.experts.shared:
        transfers /= 2  # only attention is split over TP
    communication, launch = exposed * transfers, (rates.LAUNCH_SECONDS_WITH_TP if tp > 1 else rates.LAUNCH_SECONDS)
    launch *= rates.COMPILED_LAUNCHES if usage.compiled else 1
    if config.overlaps_tp:
        communication = max(communication - compute / 2, rates.OVERLAP_COST * communication)
        launch += 6 * tp * overlap_pieces(tp) * rates.PIECE_SECONDS
    communication += rates.unhidden(4 * transfers, compute / 3)
    communication += _context(config, machine, block, usage, again) if usage.cp > 1 else 0
    launch += rates.SCAN_SECONDS if block.recurrent else 0
    if block.experts:
        more, way = _routing(config, machine, block.experts, again)
        compute, launch = (
            compute + more,
            launch + (rates.EP_SECONDS if config.parallel.ep > 1 else rates.EXPERT_SECONDS),
        )
        communication += _exchanges(config, way, compute, again)
    launch *= (1 + again / 3) * (rates.FP8_LAUNCHES if _is_mostly_fp8(config, block) else 1)
    return max(compute, launch - communication), communication


def head_seconds(config: Config, machine: Machine) -> float:
    tokens, columns = config.microbatch_tokens, config.padded_vocab / config.parallel.tp
    matmuls = 6 * config.model.hidden_size / rates.matmul_speed(config, machine, min(tokens, config.model.hidden_size))
    moved = 6 if config.kernels.compiles(machine.on_gpu) else 40
    rows = tokens * (1 + config.model.mtp_num_layers)
    return rows * columns * (matmuls + moved / (machine.gpu.memory_bandwidth * 1e9))


def head_in_layers(config: Config, machine: Machine) -> float:
    """How many layers the output layer, the loss and multi-token prediction are worth."""
    architecture = architecture_of(config)
    layers, predictors = (
        sum(sum(layer_seconds(config, machine, block, 0)) * count for block, count in count_kinds(blocks))
        for blocks in (architecture.blocks, architecture.predictors)
    )
    return (head_seconds(config, machine) + predictors) * config.model.num_layers / layers
