"""Causal attention with grouped queries."""

import math
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.architecture.norm import Norm
from megatron_ext.architecture.part import Part
from megatron_ext.architecture.rope import Rope
from megatron_ext.architecture.usage import Usage
from megatron_ext.architecture.weight import Role, Split, Weight, linear

# A GPU's fused attention takes heads whose width is a multiple of this.
HEAD_ALIGNMENT = 8
# The widest head that FlashAttention and cuDNN take.
WIDEST_FLASH_HEAD = 256


def repeats_keys(channels: int, value_bytes: int) -> bool:
    """On a GPU, only the memory-efficient kernel takes fp32 or very wide heads, and it knows no groups."""
    return value_bytes == 4 or channels > WIDEST_FLASH_HEAD


def keys_seen(seq_length: int, window: int | None) -> float:
    """By an average token. Causal attention counts as half."""
    span = seq_length if window is None else min(seq_length, window + 1)
    return span - span**2 / (2 * max(1, seq_length))


@dataclass(frozen=True)
class Attention(Part):
    hidden: int
    heads: int
    groups: int
    channels: int
    qkv_bias: bool
    output_bias: bool
    # For queries and for keys, at the width of one head. Across heads, it is as wide as all of them.
    qk_norm: Norm | None = None
    norms_across_heads: bool = False
    rope: Rope | None = None
    window: int | None = None
    softmax_scale: float | None = None
    # A sigmoid gate on each channel of the heads' output.
    gated: bool = False
    # "learnable" or "off-by-one": one more logit in each softmax, which takes a share and gives no value.
    sinks: str = ""

    norm_key = "linear_qkv.layer_norm_"

    def norms(self) -> dict[str, Norm]:
        if not self.qk_norm:
            return {}
        heads = {"q_layernorm": self.heads, "k_layernorm": self.groups}
        return {
            name: replace(self.qk_norm, width=count * self.channels) if self.norms_across_heads else self.qk_norm
            for name, count in heads.items()
        }

    @property
    def group_rows(self) -> tuple[int, ...]:
        """The fused matrix runs group by group: the group's queries, their gates if any, its key, its value."""
        queries = self.heads // max(1, self.groups) * self.channels
        return (*(queries,) * (1 + self.gated), self.channels, self.channels)

    def weights(self) -> list[Weight]:
        fused = (self.heads * (1 + self.gated) + 2 * self.groups) * self.channels
        norms = [weight.under(name) for name, norm in self.norms().items() for weight in norm.weights()]
        sinks = Weight("sinks", (self.heads,), Role.BIAS, Split.OUTPUTS, renamed="core_attention.softmax_offset")
        return [
            *linear("linear_qkv", self.hidden, fused, Split.OUTPUTS, self.qkv_bias, fused_rows=self.group_rows),
            *[sinks] * (self.sinks == "learnable"),
            *(replace(weight, meets_split_values=True) for weight in norms),
            *linear("linear_proj", self.heads * self.channels, self.hidden, Split.INPUTS, self.output_bias),
        ]

    def logit_rows(self, alpha: float) -> dict[str, list[tuple[int, float]]]:
        runs = list(zip(self.group_rows, (alpha, *(0,) * self.gated, 1 - alpha, 0), strict=True))
        return {"linear_qkv.weight": runs, "linear_qkv.bias": runs}

    def mixing_flops(self, seq_length: int) -> float:
        return 4 * keys_seen(seq_length, self.window) * self.heads * self.channels

    def attended_widths(self, usage: Usage) -> tuple[float, float]:
        groups = max(1, self.groups // usage.tp)
        # Each CP rank needs the keys of the heads that it gets.
        groups = groups if usage.gathers_keys else math.lcm(groups, usage.cp)
        return self.heads * self.channels / usage.tp, 2 * groups * self.channels

    def _projection_kept(self, usage: Usage) -> int:
        """By all TP ranks together. Where they share a group, each has gathered the whole."""
        return self.inner_width * (usage.tp if self.groups < usage.tp else 1)

    def _norm_copies(self, norm: Norm, usage: Usage) -> float:
        """Beside the norm's input. Across TP ranks, an eager LayerNorm keeps it centred and then scaled too."""
        is_stepwise = norm.centers and self.norms_across_heads and usage.tp > 1 and not usage.compiled
        return 8 / usage.width if is_stepwise else norm.copies_kept(usage) - 1

    def _saved_under_cp(self, usage: Usage) -> float:
        """Attention's inputs as they arrive, and its output both before and after it is put together again."""
        queries, keys_and_values = self.attended_widths(usage)
        values = 3 * queries + keys_and_values * (usage.cp if usage.gathers_keys else 1)
        if self.qk_norm:
            normed = (self.heads + max(self.groups, usage.tp)) * self.channels / usage.tp
            values += self._projection_kept(usage) / usage.tp + self._norm_copies(self.qk_norm, usage) * normed
        elif usage.gathers_keys and not self.rope:  # the queries are still a view of the projection
            values += self._projection_kept(usage) / usage.tp - queries
        return usage.width * values

    def saved_bytes(self, usage: Usage) -> float:
        # A gate and sinks each leave one more copy of the output. A gate's is recomputed in a compiled block, and
        # unfused it keeps its sigmoid too.
        copies = self.gated * (0 if usage.compiled else 1 if usage.fused else 2) + bool(self.sinks and usage.cp == 1)
        more = usage.width * copies * self.heads * self.channels / usage.tp
        return more + (self._saved_under_cp(usage) if usage.cp > 1 else self._saved_without_cp(usage))

    def _saved_without_cp(self, usage: Usage) -> float:
        queries, keys = self.heads * self.channels, max(self.groups, usage.tp) * self.channels
        # The queries of several groups are copied to lie together.
        regrouped = queries if queries != keys and self.groups > usage.tp else 0
        # The fused projection, attention's own output, and a copy of whatever was rotated or regrouped.
        values: float = self._projection_kept(usage) + queries
        values += queries + keys if self.rope or self.qk_norm else regrouped
        if self.qk_norm:
            if self.norms_across_heads and self.groups > usage.tp and not usage.compiled:  # and so are the keys
                regrouped = queries + keys
            values += regrouped + self._norm_copies(self.qk_norm, usage) * (queries + keys)
        elif self.rope:  # the values are copied too, and the fused projection is let go
            values -= self._projection_kept(usage) - keys
        if usage.copies_inputs:  # nothing refers to the fused projection any longer
            values = (queries + keys) * (3 + self._norm_copies(self.qk_norm, usage) if self.qk_norm else 2)
        if usage.on_gpu and queries != keys and repeats_keys(self.channels, usage.width):
            # Keys and values are as wide as the queries there, and nothing refers to the fused projection any longer.
            values = 4 * queries + (queries + 2 * keys if self.qk_norm else 0)
        if usage.attention_dropout and not usage.on_gpu and not usage.selective:
            # Scores, dropout's mask and their product, in fp32, with their own copies of queries, keys and values.
            values = 4 / usage.width * 3 * (self.heads * usage.seq_length + queries) + queries
        return usage.width * values / usage.tp

    def not_split_by(self, tp: int) -> dict[str, int]:
        sizes = {"num_attention_heads": self.heads}
        # With fewer groups than ranks, each group's rows are spread over several ranks.
        if self.groups != self.heads and (tp % self.groups or self.inner_width % tp):
            sizes["num_query_groups"] = self.groups
        return {name: size for name, size in sizes.items() if size % tp}

    def shrunk(self, tp: int, small_tp: int) -> dict[str, Any]:
        # A partly rotated head keeps its width, at which the rotated part is known to be even.
        channels = self.channels if self.rope and self.rope.channels < self.channels else 16
        if self.groups >= tp:
            groups = max(small_tp, min(2, self.groups))
            heads = groups * min(2, self.heads // self.groups)
        else:  # one group, whose rows are spread over all the TP ranks
            groups, heads, channels = 1, max(small_tp, 2), math.lcm(channels, small_tp)
        flags: dict[str, Any] = {"hidden_size": 16 * heads, "num_attention_heads": heads, "num_query_groups": groups}
        flags |= {"group_query_attention": groups < heads, "kv_channels": channels}
        return flags | ({} if self.window is None else {"window_size": (min(self.window, 5), 0)})
