"""Measures a plugin's parts on the meta device, to see whether they cost what the planner takes them to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from megatron_ext.architecture import Block, Part, Usage, Wrapper, architecture_of
from megatron_ext.architecture.mixers.attention import keys_seen
from megatron_ext.config.layout_flags import Parallel
from megatron_ext.config.schema import Config
from megatron_ext.nn import alone
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.modules import PluginModule

# Of the whole block's cost. It is less than the planner's own error in speed, and twice its margin of memory.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Cost:
    """Of one token, on one rank that has the whole part."""

    flops: float
    # Values kept for the backward pass, beside the part's input.
    kept: float


class _Inner(nn.Module):
    """Stands for the part inside a wrapper, whose costs are known or are measured apart."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        self.inputs.append(hidden)
        return torch.empty_like(hidden, requires_grad=True).clone()


def _measure(part: Part, block: Block, config: Config, usage: Usage) -> Cost:
    """The compiler works out again what lies between the matmuls, so only their inputs and attention's are sure."""
    tokens, attention_flops = config.model.seq_length, 0.0
    kept: list[Tensor] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
        nonlocal attention_flops
        heads, channels = query.shape[2], query.shape[3] + value.shape[3]
        attention_flops += 2 * keys_seen(tokens, block.mixer.window) * heads * channels
        output = value.new_empty(*query.shape[:3], value.shape[3], requires_grad=True)
        kept.extend((query, key, value, output))
        return output.view_as(output)

    def keep(tensor: Tensor) -> Tensor:
        kept.extend(() if usage.compiled else (tensor,))
        return tensor

    backend = alone.backend(config, 1, torch.device("meta"))
    context, inner = alone.context(block, backend, np.zeros((1, tokens), np.int32), attend), _Inner()
    with backend.device:
        module = PluginModule(part, backend)
        if isinstance(part, Wrapper):
            module.inner = inner
        hidden = torch.empty(tokens, 1, config.model.hidden_size, requires_grad=True)
        for name, layer in module.named_modules():
            if any(w.name == f"{name}.weight" and w.is_plain_matrix for w in part.weights()):
                layer.register_forward_pre_hook(lambda _, inputs: kept.extend(inputs))
        with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            module(hidden, context)
    storages = {tensor.untyped_storage() for tensor in (*kept, *inner.inputs)}
    storages -= {tensor.untyped_storage() for tensor in (hidden, *module.parameters())}
    values = sum(storage.nbytes() for storage in storages) / hidden.itemsize / tokens
    flops = counter.get_total_flops() / tokens + attention_flops
    if isinstance(part, Wrapper):
        assumed = block.mixing_flops_of(part, tokens) - part.mixing_flops(tokens)
        flops += len(inner.inputs) * (2 * part.inner.matmul_parameters + part.inner.mixing_flops(tokens) + assumed)
        values += len(inner.inputs) * part.inner.saved_bytes(usage) / usage.width
    return Cost(flops, values)


def _states(part: Part, member: str) -> bool:
    """Whether the plugin has written that method itself. Then it is believed."""
    return not getattr(type(part), member).__module__.startswith("megatron_ext.")


def _problems(part: Part, block: Block, config: Config, usage: Usage) -> Iterator[str]:
    if not (unstated := [member for member in ("mixing_flops", "saved_bytes") if not _states(part, member)]):
        return
    what, length = f"a plugin's part {type(part).__name__}", config.model.seq_length
    try:
        cost = _measure(part, block, config, usage)
    except Exception as error:  # it may need its inputs' values, or a GPU's own kernels
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        yield f"the cost of {what} cannot be measured ({cause}); give it {' and '.join(unstated)}"
        return
    mixing = cost.flops - 2 * part.matmul_parameters
    assumed = block.mixing_flops_of(part, length)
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
    usage = Usage.of(config, on_gpu)
    for block, _ in architecture_of(config).kinds:
        for part in block.plugin_parts.values():
            yield from _problems(part, block, config, usage)
