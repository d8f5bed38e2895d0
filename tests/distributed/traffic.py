"""The bytes that a step sends: counted, and worked out from the model and the layout.

Both count as rings do. Of a tensor that n ranks gather, scatter or exchange, each sends (n - 1) / n, and twice that to
all-reduce it. The transfers of rules over whole matrices are left out.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from megatron_ext.architecture import Attention, LatentAttention, Role, Split, architecture_of
from megatron_ext.nn.feed_forward.router import Routing
from megatron_ext.planner.hardware import machine_of
from megatron_ext.planner.memory import usage_of

_COLLECTIVES = ("allreduce", "allgather", "all_gather", "reduce_scatter", "alltoall", "all_to_all", "broadcast")


@contextmanager
def counted_traffic(trainer):
    """Gives a list of what this rank sends in the forward and backward passes, and to share the updated weights."""
    sent = []

    def counting(name):
        real = getattr(dist.ProcessGroup, name)

        def call(group, *args, **kwargs):
            sizes = [leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            # An all-to-all's output may be larger than its input.
            whole = sizes[1] if "toall" in name.replace("_", "") else max(sizes)
            sent.append(whole if name == "send" else whole * (1 + ("allreduce" in name)) * (1 - 1 / group.size()))
            return real(group, *args, **kwargs)

        return call

    names = [name for name in dir(dist.ProcessGroup) if name == "send" or any(word in name for word in _COLLECTIVES)]
    counters = {name: counting(name) for name in names}

    def counted(method):
        def call(*args):
            with mock.patch.multiple(dist.ProcessGroup, **counters):
                return method(*args)

        return call

    with ExitStack() as patches:
        for owner, name in ((trainer, "compute_gradients"), (trainer.weights, "sync_parameters")):
            patches.enter_context(mock.patch.object(owner, name, counted(getattr(owner, name))))
        yield sent


@contextmanager
def counted_destinations(config, own):
    """Gives a list of the number of EP ranks other than `own` that each token has experts on, in each layer."""
    found, route = [], Routing.route

    def noting(*args):
        routes = route(*args)
        owners = routes.experts * config.parallel.ep // len(routes.counts)
        found.extend(len(set(ranks) - {own}) for ranks in owners.tolist())
        return routes

    with mock.patch.object(Routing, "route", noting) if config.parallel.ep > 1 else nullcontext():
        yield found


def least_bytes(config, samples, destinations):
    """What all ranks must send in a step of `samples`, and the most that recomputation may add to that.

    `destinations` is the mean of `counted_destinations`.
    """
    architecture, usage, parallel = architecture_of(config), usage_of(config, machine_of(None, 1)), config.parallel
    layers = (_in_a_layer(config, block, destinations) for block in architecture.layers)
    forward, backward = map(sum, zip(*layers, strict=True))
    stream = usage.width * architecture.hidden
    # The embedding's sum, the head's, and two numbers from each rank for the softmax.
    ends = (parallel.tp - 1) * (4 * stream + 8 * parallel.tp)
    if parallel.sequence_parallel and architecture.positions:  # they are added before the sequence is split
        ends += (parallel.tp - 1) * stream
    ends *= 1 + len(architecture.predictors)
    stages = 2 * (parallel.pp * parallel.vpp - 1) * usage.residual_bytes * parallel.tp
    tokens, microbatches = samples * config.model.seq_length, samples // (config.dp * config.batch.micro_batch_size)
    weights = sum(count * _of_a_weight(config, weight, microbatches) for weight, count in _held(config))
    again = forward if config.memory.recompute_granularity == "full" else 0
    return tokens * (forward + backward + ends + stages) + weights, tokens * again


def _in_a_layer(config, block, destinations):
    """For one token, forward and backward."""
    usage, ep = usage_of(config, machine_of(None, 1)), config.parallel.ep
    forward, backward = (usage.width * (usage.tp - 1) * values for values in _under_tp(config, block))
    queries, keys_and_values = block.attention.attended_widths(usage) if block.attention else (0, 0)
    gathers = block.mixer.gathers_under_cp(usage)
    exchanged = (usage.cp - 1) * (keys_and_values if gathers else (2 * queries + keys_and_values) / usage.cp)
    each_way = usage.width * usage.tp * exchanged
    if block.experts:  # a token to each of its ranks and back, and for each choice a weight and, at first, a number
        topk, leaving = block.experts.router.topk, 1 - 1 / ep
        forward += leaving * 8 * topk
        each_way += destinations * 2 * usage.width * config.model.hidden_size + leaving * 4 * topk
    return forward + each_way, backward + each_way


def _under_tp(config, block):
    """The values that are gathered or scattered for one token, forward and backward. An all-reduce counts as both."""
    sp, attention, forward, backward = config.parallel.sequence_parallel, block.attention, 0, 0
    for weight in (weight for weight in block.weights if weight.is_plain_matrix):
        outputs, inputs = weight.shape[-2:]
        if weight.split is Split.OUTPUTS:
            # Sequence parallelism keeps only a shard of the input, and gathers it again for the weight's gradient.
            forward, backward = forward + sp * inputs, backward + 2 * inputs
        if weight.split is Split.INPUTS:
            forward, backward = forward + (2 - sp) * outputs, backward + sp * outputs
    if isinstance(attention, LatentAttention):  # all heads share the keys' rotated channels
        forward, backward = forward + sp * attention.rotated, backward + (2 - sp) * attention.rotated
    if isinstance(attention, Attention):
        shared = attention.inner_width * (attention.groups < config.parallel.tp)
        shared += 4 * (1 + attention.qk_norm.centers) if attention.norms_across_heads else 0
        forward, backward = forward + shared, backward + shared
    return forward, backward


def _held(config):
    """Each kind of weight, and how many the pipeline holds."""
    architecture = architecture_of(config)
    yield from architecture.counted_weights()
    shared = architecture.sharing_stages(config.parallel.pp)
    yield from ((weight, 1) for weight in architecture.outer_weights if weight.key in shared)


def _of_a_weight(config, weight, microbatches):
    architecture, parallel, zero = architecture_of(config), config.parallel, config.memory.zero_stage
    width, gradient = usage_of(config, machine_of(None, 1)).width, 2 if config.precision.grad_reduce_in_bf16 else 4
    # Its elements on all TP or EP ranks, the ranks that hold each, and the ranks that share one copy of its state.
    size, copies, shards = weight.size, config.grid.weight_copies, config.shard_size
    if weight.of_experts:
        copies, shards = config.grid.expert_copies, config.expert_shard_size
    elif weight.split is Split.NONE:
        size *= parallel.tp
    elif weight.role in (Role.EMBEDDING, Role.OUTPUT):
        size = config.padded_vocab * architecture.hidden
    replicas = copies // shards
    if zero < 2:
        each = (shards - 1) * (gradient + width) + 2 * (replicas - 1) * gradient
    else:
        # Only a layer's weights are gathered again for the backward pass.
        gathers = 1 if zero == 2 else microbatches * (1 + (weight not in architecture.outer_weights))
        each = replicas * (shards - 1) * (microbatches * gradient + gathers * width)
        each += 2 * (replicas - 1) * gradient * (microbatches if config.memory.cpu_offload else 1)
    sees_a_part = weight.meets_split_values or (parallel.sequence_parallel and weight.role is not Role.POSITIONS)
    if weight.split is Split.NONE and sees_a_part:
        each += 2 * (1 - 1 / parallel.tp) * gradient * replicas
    if weight.key in architecture.sharing_stages(parallel.pp):
        each += gradient * replicas
    return size * each
