"""The module of attention with grouped queries."""

import torch
from torch import Tensor, nn

from megatron_ext.architecture import Attention, Norm
from megatron_ext.backends.interface import Backend
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.part import PartModule
from megatron_ext.parallel.collectives import gather_channels, sum_for_all
from megatron_ext.parallel.groups import name_of


def _gated(mixed: Tensor, gates: Tensor) -> Tensor:
    return mixed * gates.sigmoid()


class AttentionModule(PartModule):
    linear_qkv: nn.Module
    linear_proj: nn.Module
    q_layernorm: nn.Module
    k_layernorm: nn.Module
    sinks: Tensor

    def __init__(self, part: Attention, backend: Backend) -> None:
        super().__init__(part, backend, {name: backend.norm(norm) for name, norm in part.norms().items()})
        tp = backend.groups.tp
        self.tp, self.ranks = name_of(tp, "tp"), tp.size()
        self.channels, self.heads_per_group = part.channels, part.heads // part.groups
        self.qk_norm, self.norms_across_heads = part.qk_norm, part.norms_across_heads
        self.heads, self.first_head = part.heads // self.ranks, tp.rank() * part.heads // self.ranks
        self.first_group, self.shares_a_group = self.first_head // self.heads_per_group, part.groups < self.ranks
        self.softmax, self.gate = part.sinks, backend.fused(_gated) if part.gated else None
        self.group_heads = [rows // part.channels for rows in part.group_rows]
        # RoPE copies queries and keys. Values that stayed a view would keep the whole projection until backward.
        self.copies_values = part.rope is not None and not part.qk_norm and backend.config.parallel.cp == 1

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        query, *gates, key, value = self._project(hidden)
        if self.qk_norm is not None:
            query = self._normed(self.qk_norm, self.q_layernorm, query, self.first_head)
            key = self._normed(self.qk_norm, self.k_layernorm, key, self.first_group)
        if self.copies_values:
            value = value.contiguous()
        mixed = context.attend(query, key, value, self._sinks(query))
        return self.linear_proj((mixed if self.gate is None else self.gate(mixed, *gates)).flatten(2))

    def _sinks(self, query: Tensor) -> Tensor | None:
        if not self.softmax:
            return None
        return self.sinks if self.softmax == "learnable" else query.new_zeros(self.heads)

    def _project(self, hidden: Tensor) -> list[Tensor]:
        """The queries, their gates if any, the keys and the values."""
        fused = self.linear_qkv(hidden)
        if self.shares_a_group:
            fused = gather_channels(fused, self.tp)
        groups = fused.unflatten(2, (-1, sum(self.group_heads), self.channels))
        if self.shares_a_group:
            groups = groups[:, :, self.first_group : self.first_group + 1]
        *by_head, key, value = (x.flatten(2, 3) for x in groups.split(self.group_heads, dim=3))
        if self.shares_a_group:
            by_head = [x.narrow(2, self.first_head % self.heads_per_group, self.heads) for x in by_head]
        return [*by_head, key, value]

    def _normed(self, norm: Norm, layer: nn.Module, x: Tensor, first: int) -> Tensor:
        if not self.norms_across_heads:
            return layer(x)
        flat = x.flatten(2)
        return (layer(flat) if self.ranks == 1 else self._normed_share(norm, layer, flat, first)).view(x.shape)

    def _normed_share(self, norm: Norm, layer: nn.Module, x: Tensor, first: int) -> Tensor:
        """`x` is the heads from `first` on. The TP ranks have the rest, and all have each equally often."""
        own, wide = slice(first * self.channels, first * self.channels + x.shape[-1]), x.float()
        gain = layer.weight[own]  # type: ignore[index]
        if norm.centers:
            wide = wide - sum_for_all(wide.mean(-1, keepdim=True), self.tp) / self.ranks
        variance = sum_for_all(wide.square().mean(-1, keepdim=True), self.tp) / self.ranks
        wide = wide * torch.rsqrt(variance + norm.epsilon) * (gain + 1 if norm.stores_gain_minus_one else gain)
        return (wide + layer.bias[own] if norm.centers else wide).to(x.dtype)  # type: ignore[index]
