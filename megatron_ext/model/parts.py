"""A module for each kind of part. Its parameters are made from the part's own list of weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_ext.architecture import MLP, Attention, Part
from megatron_ext.config.schema import Config
from megatron_ext.model.collectives import gather_channels
from megatron_ext.model.linear import Linear
from megatron_ext.model.norm import PartNorm

# Causal attention over queries, keys and values of [tokens, 1, heads, channels], with the layer's RoPE and mask.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class PartModule(nn.Module):
    def __init__(self, part: Part, config: Config, submodules: dict[str, nn.Module] | None = None) -> None:
        """`submodules` bring their own parameters."""
        super().__init__()
        submodules, weights = submodules or {}, {weight.name: weight for weight in part.weights()}
        for name, weight in weights.items():
            path, _, last = name.rpartition(".")
            if (owner := name.partition(".")[0]) in submodules:
                self.add_module(owner, submodules[owner])
            elif weight.is_plain_matrix and path and last == "weight":
                self._attach(path, Linear(weight, weights.get(f"{path}.bias"), config))
            elif not (last == "bias" and f"{path}.weight" in weights and weights[f"{path}.weight"].is_plain_matrix):
                self._attach(name, nn.Parameter(torch.empty(weight.local_shape(config.parallel.tp))))

    def _attach(self, path: str, value: nn.Module | nn.Parameter) -> None:
        *parents, last = path.split(".")
        holder: nn.Module = self
        for name in parents:
            if not hasattr(holder, name):
                holder.add_module(name, nn.Module())
            holder = holder.get_submodule(name)
        setattr(holder, last, value)


class PluginModule(PartModule):
    def __init__(self, part: Part, config: Config) -> None:
        super().__init__(part, config)
        self._part = part

    def forward(self, hidden: Tensor, attend: Any = None) -> Tensor:
        """A norm gets no `attend`."""
        return self._part.forward(self, hidden, attend)


class MLPModule(PartModule):
    linear_fc1: Linear
    linear_fc2: Linear

    def __init__(self, part: MLP, config: Config) -> None:
        super().__init__(part, config)
        self.function, self.gated = part.activation.function, part.activation.gated
        self.selective = config.recomputes_selectively

    def forward(self, hidden: Tensor, attend: Attend | None = None) -> Tensor:
        wide = self.linear_fc1(hidden)
        if self.selective and self.training:
            # This repeats only the activation: the matmul's backward pass needs no output.
            return checkpoint(self._narrow, wide, use_reentrant=False, preserve_rng_state=False)
        return self._narrow(wide)

    def _narrow(self, wide: Tensor) -> Tensor:
        return self.linear_fc2(activate(self.function, self.gated, wide))


def activate(function: Callable[[Any, Tensor], Tensor], gated: bool, wide: Tensor) -> Tensor:
    if not gated:
        return function(F, wide)
    gate, up = wide.chunk(2, dim=-1)
    return function(F, gate) * up


class AttentionModule(PartModule):
    linear_qkv: Linear
    linear_proj: Linear
    q_layernorm: PartNorm
    k_layernorm: PartNorm

    def __init__(self, part: Attention, config: Config) -> None:
        super().__init__(part, config, {name: PartNorm(norm) for name, norm in part.norms().items()})
        self.tp, rank = config.parallel.tp, parallel_state.get_tensor_model_parallel_rank()
        self.channels, self.heads_per_group = part.channels, part.heads // part.groups
        self.has_norms, self.norms_across_heads = part.qk_norm is not None, part.norms_across_heads
        self.heads, self.first_head = part.heads // self.tp, rank * part.heads // self.tp
        self.first_group, self.shares_a_group = self.first_head // self.heads_per_group, part.groups < self.tp
        # RoPE copies queries and keys. Values that stayed a view would keep the whole projection until backward.
        self.copies_values = part.rope is not None and not self.has_norms and config.parallel.cp == 1

    def forward(self, hidden: Tensor, attend: Attend) -> Tensor:
        query, key, value = self._project(hidden)
        if self.has_norms:
            query = self._normed(self.q_layernorm, query, self.first_head)
            key = self._normed(self.k_layernorm, key, self.first_group)
        if self.copies_values:
            value = value.contiguous()
        return self.linear_proj(attend(query, key, value).flatten(2))

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fused = self.linear_qkv(hidden)
        if self.shares_a_group:
            fused = gather_channels(fused)
        groups = fused.unflatten(2, (-1, self.heads_per_group + 2, self.channels))
        if self.shares_a_group:
            groups = groups[:, :, self.first_group : self.first_group + 1]
        query, key, value = (x.flatten(2, 3) for x in groups.split([self.heads_per_group, 1, 1], dim=3))
        if self.shares_a_group:
            query = query.narrow(2, self.first_head % self.heads_per_group, self.heads)
        return query, key, value

    def _normed(self, norm: PartNorm, x: Tensor, first: int) -> Tensor:
        if not self.norms_across_heads:
            return norm(x)
        flat = x.flatten(2)
        return (norm(flat) if self.tp == 1 else norm.of_share(flat, first * self.channels, self.tp)).view(x.shape)
