"""Measures a plugin's parts on the meta device, to see whether they cost what the planner takes them to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from megatron_ext.architecture import Block, Part, Usage, architecture_of
from megatron_ext.architecture.mixers.attention import keys_seen
from megatron_ext.config.schema import Config, Parallel, Precision
from megatron_ext.backends.local.linear import Linear
from megatron_ext.model.parts import PluginModule

# Of the whole block's cost. It is less than the planner's own error in speed, and twice its margin of memory.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Cost:
    """Of one token, on one rank that has the whole part."""

    flops: float
    # Values kept for the backward pass, beside the part's input.
    kept: float


def _measure(part: Part, block: Block, config: Config, compiled: bool) -> Cost:
    """The compiler works out again what lies between the matmuls, so only their inputs and attention's are sure."""
    tokens, attention_flops = config.model.seq_length, 0.0
    kept: list[Tensor] = []

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        nonlocal attention_flops
        heads, channels = query.shape[2], query.shape[3] + value.shape[3]
        attention_flops += 2 * keys_seen(tokens, block.attention.window) * heads * channels
        output = value.new_empty(*query.shape[:3], value.shape[3], requires_grad=True)
        kept.extend((query, key, value, output))
        return output.view_as(output)

    def keep(tensor: Tensor) -> Tensor:
        kept.extend(() if compiled else (tensor,))
        return tensor

    with torch.device("meta"):
        module = PluginModule(part, config)
        hidden = torch.empty(tokens, 1, config.model.hidden_size, requires_grad=True)
        for linear in module.modules():
            if isinstance(linear, Linear):
                linear.register_forward_pre_hook(lambda _, inputs: kept.extend(inputs))
        with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            module(hidden, attend)
    storages = {tensor.untyped_storage() for tensor in kept}
    storages -= {tensor.untyped_storage() for tensor in (hidden, *module.parameters())}
    values = sum(storage.nbytes() for storage in storages) / hidden.itemsize
    return Cost(counter.get_total_flops() / tokens + attention_flops, values / tokens)


def _states(part: Part, member: str) -> bool:
    """Whether the plugin has written that method itself. Then it is believed."""
    return not getattr(type(part), member).__module__.startswith("megatron_ext.")


def _problems(name: str, part: Part, block: Block, config: Config, usage: Usage) -> Iterator[str]:
    if not (unstated := [member for member in ("mixing_flops", "saved_bytes") if not _states(part, member)]):
        return
    what, length = f"a plugin's part {type(part).__name__}", config.model.seq_length
    try:
        cost = _measure(part, block, config, usage.compiled)
    except Exception as error:  # it may need its inputs' values, or a GPU's own kernels
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        yield f"the cost of {what} cannot be measured ({cause}); give it {' and '.join(unstated)}"
        return
    mixing = cost.flops - 2 * part.matmul_parameters
    assumed = part.mixing_flops(length)
    if name == "self_attention":
        assumed = block.mixing_flops(length) - block.feed_forward.mixing_flops(length)
    of_block = 2 * block.matmul_parameters + block.mixing_flops(length)
    if "mixing_flops" in unstated and abs(mixing - assumed) > _TOLERANCE * of_block:
        yield (
            f"{what} takes {mixing:,.0f} FLOPs for each of {length:,} tokens beside one matmul with each matrix, "
            f"and its weights suggest {assumed:,.0f}; give it mixing_flops(seq_length)"
        )
    kept, assumed = cost.kept * usage.width, part.saved_bytes(usage)
    if "saved_bytes" in unstated and kept - assumed > _TOLERANCE * block.saved_bytes(usage):
        yield (
            f"{what} keeps {kept:,.0f} bytes of each token for the backward pass, and its weights suggest "
            f"{assumed:,.0f}; give it saved_bytes(usage)"
        )


def cost_problems(config: Config, on_gpu: bool) -> Iterator[str]:
    config = replace(config, parallel=Parallel())
    usage, in_fp32 = Usage.of(config, on_gpu), replace(config, precision=Precision())
    for block, _ in architecture_of(config).kinds:
        for name, part in block.plugin_parts.items():
            yield from _problems(name, part, block, in_fp32, usage)
