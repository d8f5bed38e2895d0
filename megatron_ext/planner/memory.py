"""The memory that a rank needs, by kind, counted from what the trainer allocates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from megatron_ext.architecture import Block, Usage, Weight, architecture_of
from megatron_ext.architecture.context import gathers_keys
from megatron_ext.architecture.matrix_jobs import Work
from megatron_ext.architecture.predictor import Predictor
from megatron_ext.architecture.update import is_updated_whole, rule_of
from megatron_ext.architecture.usage import BYTES, FP8_ALIGNMENT, keeps_fp8_weights, loss_chunk_tokens
from megatron_ext.architecture.whole import count_kinds
from megatron_ext.config.schema import Config
from megatron_ext.planner import owners, pairs
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.stages import StageShare, microbatches_in_flight, recomputed_layers, stages_of

# cuBLAS's scratch space on an H100: PyTorch has one for the thread of each pass.
_CUBLAS_BYTES = 32 * 2**20
# The parameters in a bucket of megatron-core's, by default.
_BUCKET = 40_000_000
# Room for a rank's experts to get this much more than their even share of the tokens, over all its layers.
UNEVEN_ROUTING = 0.3


@dataclass(frozen=True)
class MemoryUse:
    weights: int
    gradients: int
    # Master weights and the optimizer's moments.
    optimizer: int
    # What is kept for the backward pass, at its most.
    activations: int
    # Logits, the gradients flowing through one layer, and transfers under way.
    workspace: int
    # Offloaded state and the copy that --async-save writes from. It is no part of the total.
    host: int
    # What the activations may grow by when this rank's experts are the popular ones. It too is no part of the total.
    uneven_routing: int = 0

    @property
    def state(self) -> int:
        """What a run reports as `state_bytes`."""
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return self.state + self.activations + self.workspace

    @property
    def with_room(self) -> int:
        """What must fit on the card for a plan to be offered."""
        return self.total + self.uneven_routing

    def by_kind(self) -> dict[str, int]:
        return {kind: size for kind, size in vars(self).items() if kind not in ("host", "uneven_routing")}


def fullest(config: Config, machine: Machine) -> MemoryUse:
    return max((estimate(config, stage, machine) for stage in stages_of(config)), key=lambda memory: memory.total)


def checkpoint_bytes(config: Config) -> int:
    def state_bytes(weight: Weight) -> int:
        rule, experts = rule_of(weight, config), weight.size // math.prod(weight.own_shape)
        with_owners = 4 * experts * Work(config).state_size(weight) if rule.name == "plugin" else 0
        return 0 if config.checkpoint.no_save_optim else weight.size * rule.state_bytes + with_owners

    return sum(count * (4 * w.size + state_bytes(w)) for w, count in architecture_of(config).counted_weights())


def usage_of(config: Config, machine: Machine) -> Usage:
    return Usage.of(config, machine.on_gpu, gathers_keys(config), machine.gpu.compute_capability)


def estimate(config: Config, stage: StageShare, machine: Machine) -> MemoryUse:
    usage = usage_of(config, machine)
    memory = _under_even_routing(config, stage, usage)
    if config.parallel.ep == 1:
        return memory
    routed = sum(block.experts.routed_bytes(usage) * count for block, count in stage.kinds if block.experts)
    room = UNEVEN_ROUTING * routed * _share_waiting(config, stage) * config.microbatch_tokens
    return replace(memory, uneven_routing=round(room))


def _under_even_routing(config: Config, stage: StageShare, usage: Usage) -> MemoryUse:
    count, on_gpu = stage.parameters, usage.on_gpu
    masters = stage.shard_bytes(config, 4 * count)
    moments = stage.moments(config.shard_size, config.expert_shard_size) + owners.state_bytes(config, stage)
    moments += _uneven_moments(config, stage)
    activations = _activations(config, stage, usage)
    workspace = max(_workspace(config, stage, usage), owners.workspace_bytes(config, stage) - activations)
    used = (activations, workspace + round(_fp8_weights(config, stage) if usage.fp8 else 0))
    snapshot = _snapshot_bytes(config, stage)
    if config.memory.zero_stage < 2:
        gradients = count * (2 if config.precision.grad_reduce_in_bf16 else 4)
        # In fp32 the weights are their own masters.
        return MemoryUse(count * usage.width, gradients, moments + (masters if usage.width < 4 else 0), *used, snapshot)
    offloaded = config.memory.cpu_offload and on_gpu
    weights, gradients = _fullest_moment(config, stage, sharded_gradient_bytes=0 if offloaded else 4)
    if offloaded:
        return MemoryUse(weights, gradients, 0, *used, moments + pinned_bytes(config, stage) + snapshot)
    return MemoryUse(weights, gradients, masters + moments, *used, snapshot)


def _uneven_moments(config: Config, stage: StageShare) -> int:
    """ZeRO-1 cuts buckets, not weights. One rank may so get a whole table, for which AdamW keeps the most state."""
    matrix = next((w for w, _, _ in stage.weights if is_updated_whole(w, config.optimizer)), None)
    if config.memory.zero_stage != 1 or matrix is None:
        return 0
    table, bucket = max(stage.embedding, stage.head), stage.parameters - stage.experts
    if config.parallel.overlap_grad_reduce:  # on average, half a bucket is open when the table joins it
        bucket = min(bucket, table + (config.parallel.ddp_bucket_size or _BUCKET) // 2)
    more = rule_of(architecture_of(config).embedding, config).state_bytes - rule_of(matrix, config).state_bytes
    return max(0, more * (min(table, bucket // config.shard_size) - table // config.shard_size))


def _snapshot_bytes(config: Config, stage: StageShare) -> int:
    if not (config.checkpoint.save and config.checkpoint.async_save):
        return 0
    copies = config.grid.weight_copies, config.grid.expert_copies
    moments = 0 if config.checkpoint.no_save_optim else stage.moments(*copies) + owners.state_bytes(config, stage)
    return stage.share(4 * stage.parameters, *copies) + moments


def pinned_bytes(config: Config, stage: StageShare) -> int:
    """Offloaded master weights and their gradients. torch rounds each pinned tensor up to a power of two."""
    shards = {False: config.shard_size, True: config.expert_shard_size}
    sizes = ((4 * size // shards[weight.of_experts], count) for weight, size, count in stage.weights)
    return 2 * sum(2 ** (size - 1).bit_length() * count for size, count in sizes if size)


def _largest_layers(config: Config, stage: StageShare) -> Iterator[tuple[int, int]]:
    """The parameters of each that may set the peak, and those that have had no backward pass when it has its last."""
    parallel = config.parallel
    if parallel.vpp == 1 or config.microbatches > parallel.pp:
        yield stage.layer, 0
        return
    # In one round of the interleaved schedule, a chunk's backward passes all come before the earlier chunks'.
    earlier = 0
    for index, blocks in enumerate(stage.blocks):
        sizes = [sum(weight.local_size(parallel.tp, parallel.ep) for weight in block.weights) for block in blocks]
        yield max(sizes, default=0), earlier
        earlier += sum(sizes) * (index < parallel.vpp - 1)


def _fullest_moment(config: Config, stage: StageShare, sharded_gradient_bytes: int) -> tuple[int, int]:
    """Whole weights, and all gradients, when ZeRO 2 or 3 holds the most: as a unit's backward pass ends."""
    width = BYTES[config.precision.name]
    # An embedding that is also the output layer stays whole through the backward pass.
    shared = stage.embedding if stage.head_is_embedding else 0
    everything, is_first = stage.parameters, config.microbatches == 1
    # Each moment: whole weights, whole gradients, and the parameters whose gradients have been reduced.
    moments = [
        (0, stage.head, 0 if is_first else everything),
        (shared, stage.embedding, everything - stage.embedding * is_first),
        (0, 0, everything),
    ]
    for layer, waiting in _largest_layers(config, stage):
        reduced = everything - waiting - (stage.embedding + layer) * is_first
        moments.append((shared + layer * max(1, _recomputed_at_once(config, stage)), layer, reduced))
    found = []
    for weights, gradients, reduced in moments:
        weights = stage.parameters if config.memory.zero_stage == 2 else weights
        found.append((weights * width, gradients * width + stage.shard_bytes(config, reduced * sharded_gradient_bytes)))
    return max(found, key=sum)


def _recompute_group(config: Config) -> int:
    return config.memory.recompute_num_layers if config.memory.recompute_method == "uniform" else 1


def _recomputed_at_once(config: Config, stage: StageShare) -> int:
    return min(_recompute_group(config), recomputed_layers(config, max(stage.chunks)))


def _share_waiting(config: Config, stage: StageShare) -> float:
    """How many times over the rank's layers hold what they keep for the backward pass."""
    layers, again = sum(stage.chunks), sum(recomputed_layers(config, chunk) for chunk in stage.chunks)
    waiting = (layers - again) * microbatches_in_flight(config, stage) + _recomputed_at_once(config, stage)
    return waiting / max(1, layers)


def _fp8_weights(config: Config, stage: StageShare) -> float:
    """Each matrix and its transpose, unsharded: once for the step or, under ZeRO-3, for each waiting microbatch."""
    zero, matrices = config.memory.zero_stage, stage.parameters - stage.embedding - stage.head
    of_experts = stage.experts * config.precision.fp8_experts
    matrices += of_experts - stage.experts
    if not config.kernels.backend.keeps_fp8_weights:
        # MXFP8's scales take a byte for each block.
        scales = 1 / FP8_ALIGNMENT["mxfp8"] if config.precision.fp8_scaling == "mxfp8" else 0
        return 2 * matrices * (1 + scales) * keeps_fp8_weights(config)
    if zero > 1 and config.kernels.backend.drops_dense_fp8_weights:
        matrices = of_experts
    return 2 * matrices * (_share_waiting(config, stage) if zero == 3 else 1)


def _kept_by(config: Config, blocks: tuple[Block, ...], usage: Usage) -> float:
    """One chunk's bytes for a token."""
    again = recomputed_layers(config, len(blocks))
    # A layer for multi-token prediction has two inputs.
    inputs = -(-again // _recompute_group(config)) + sum(isinstance(block, Predictor) for block in blocks[:again])
    kept = sum(block.saved_bytes(usage) * count for block, count in count_kinds(blocks[again:]))
    return kept + inputs * usage.residual_bytes


def _most_waiting(config: Config, stage: StageShare, sizes: list[float]) -> float:
    """Of chunks that keep `sizes`. The schedule takes PP microbatches through each in turn, and back in reverse."""
    pp, vpp, in_flight = config.parallel.pp, config.parallel.vpp, microbatches_in_flight(config, stage)
    if len(set(sizes)) == 1:
        return sum(sizes) * in_flight
    ahead = round(in_flight * vpp)
    steps = range(min(config.microbatches * vpp - ahead, pp * vpp))
    changes = (sizes[(ahead + step) // pp % vpp] - sizes[-1 - step // pp % vpp] for step in steps)
    return max(accumulate(changes, initial=sum(sizes[step // pp % vpp] for step in range(ahead))))


def _activations(config: Config, stage: StageShare, usage: Usage) -> int:
    sizes, last = [_kept_by(config, blocks, usage) for blocks in stage.blocks], config.parallel.vpp - 1
    token = _most_waiting(config, stage, [*sizes[:last], sum(sizes[last:])])
    briefly = architecture_of(config).final_norm.copies_kept(usage) * usage.residual_bytes if stage.last else 0
    if config.overlaps_ep and config.microbatches > microbatches_in_flight(config, stage):
        chunks = [*stage.blocks[:last], sum(stage.blocks[last:], ())]
        turns = [pairs.between_transfers(one, usage, recomputed_layers(config, len(one))) for one in chunks]
        briefly = max(briefly, pairs.excess(turns))
    return round((token + briefly) * config.microbatch_tokens)


def _expert_gradients(config: Config, stage: StageShare, usage: Usage) -> int:
    """The experts' parameters whose gradients a layer holds at once before they are added, summed over the layers."""
    backend = config.kernels.backend
    if config.memory.zero_stage > 1 or backend.reads_expert_counts:
        return stage.experts
    if backend.accumulates_in_place and config.parallel.ep > 1 and not usage.fp8_experts:
        return 0
    if usage.compiled:
        return stage.experts
    # One matrix's at a time. By the time of the first and larger one, the activation's input has been freed.
    parts = ((block.experts, count) for block, count in stage.kinds if block.experts)
    freed = sum(count * part.router.topk * part.expert.inner_width for part, count in parts)
    return max(stage.experts // 3, stage.experts * 2 // 3 - freed * config.microbatch_tokens // usage.tp)


def _in_transit(config: Config, block: Block, usage: Usage) -> float:
    """For a token under EP: FP8's padded copies, and in a pair the other pass's copies and both passes' transfers."""
    if not block.experts or (ep := config.parallel.ep) == 1:
        return 0
    router, is_paired = block.experts.router, config.overlaps_ep
    rows = is_paired * (4 * ep * router.share_reaching(ep) + 2 * router.topk) + 2 * router.topk * usage.fp8_experts
    return rows * usage.width * config.model.hidden_size / usage.tp


def _workspace(config: Config, stage: StageShare, usage: Usage) -> int:
    hidden, width, tp = config.model.hidden_size, usage.width, usage.tp
    tokens, columns = config.microbatch_tokens, config.padded_vocab // tp
    # A layer's backward pass: its widest gradients, those of its weights, and the layers that it recomputes.
    widest = max((block.inner_widths[1] for block, _ in stage.kinds), default=0)
    widest = max([widest, *(block.experts.router.topk * hidden for block, _ in stage.kinds if block.experts)])
    # With experts the peak comes within their own backward pass, before the layer's other weights have gradients.
    expert_layers = sum(count for block, count in stage.kinds if block.experts)
    # Below ZeRO-2 a weight's gradient can go straight into its buffer.
    accumulates, backend = config.memory.zero_stage < 2, config.kernels.backend
    weights = 0 if accumulates and backend.accumulates_in_place and not usage.fp8 else stage.layer
    if expert_layers:
        weights = _expert_gradients(config, stage, usage) // expert_layers
    of_head = 0 if accumulates else width * columns * hidden
    backward: float = width * (tokens * (2 * widest / tp + 3 * hidden) + weights)
    backward += tokens * max((_in_transit(config, block, usage) for block, _ in stage.kinds), default=0)
    if at_once := _recomputed_at_once(config, stage):
        backward += at_once * tokens * max(block.saved_bytes(usage) for block, _ in stage.kinds)
    if stage.head_is_embedding:
        backward += of_head  # which waits for the embedding's
    loss = 0
    if stage.last:
        # A chunk of logits, which turn into their gradient, and the gradients of the head's input and its weight.
        logit, rows = width if usage.fused else width + 4, tokens * (1 + config.model.mtp_num_layers)
        loss = logit * loss_chunk_tokens(rows, columns, usage.on_gpu) * columns
        loss += width * hidden * 2 * rows + of_head
    # The head's matmuls are PyTorch's on any backend, and all run in the forward pass.
    buffers: float = _CUBLAS_BYTES * (1 + stage.last if backend.has_own_scratch else 2) * usage.on_gpu
    if config.parallel.pp > 1:
        # Each waiting chunk keeps its output, and a few more are on their way.
        buffers += (microbatches_in_flight(config, stage) * config.parallel.vpp + 4) * tokens * usage.residual_bytes
    if config.memory.zero_stage > 1:
        # The next unit's weights arrive while the last one's gradients leave.
        buffers += (width + 4) * max(stage.layer, stage.embedding, stage.head)
    return round(max(backward, loss, width * stage.embedding) + buffers)
