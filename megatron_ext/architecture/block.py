"""One layer: attention and a feed-forward part, each a branch of the residual stream, with their norms."""

from dataclasses import dataclass
from functools import cached_property

from megatron_ext.architecture.attention import keys_seen
from megatron_ext.architecture.experts import Experts
from megatron_ext.architecture.norm import Norm
from megatron_ext.architecture.part import Part
from megatron_ext.architecture.usage import Usage
from megatron_ext.architecture.weight import Weight

# megatron-core's names for each branch: the norm on its input, the part itself, and the norm on its output.
ATTENTION = ("input_layernorm", "self_attention", "post_self_attn_layernorm")
FEED_FORWARD = ("pre_mlp_layernorm", "mlp", "post_mlp_layernorm")


@dataclass(frozen=True)
class Block:
    attention: Part
    feed_forward: Part
    norm: Norm
    norms_inputs: bool = True
    norms_outputs: bool = False
    # Both branches start from the block's input.
    parallel: bool = False

    @cached_property
    def parts(self) -> dict[str, Part]:
        """By their names in the layer, in the order in which they run."""
        parts: dict[str, Part] = {}
        for (before, name, after), part in ((ATTENTION, self.attention), (FEED_FORWARD, self.feed_forward)):
            if self.norms_inputs:
                parts[before] = self.norm
            parts[name] = part
            if self.norms_outputs:
                parts[after] = self.norm
        return parts

    @cached_property
    def weights(self) -> list[Weight]:
        fused = {
            before: f"{name}.{self.parts[name].norm_key}"
            for before, name, _ in (ATTENTION, FEED_FORWARD)
            if self.parts[name].norm_key
        }
        weights = (w.under(name, fused.get(name, "")) for name, part in self.parts.items() for w in part.weights())
        return [weight.as_matrix() for weight in weights]

    @cached_property
    def state(self) -> list[Weight]:
        return [tensor.under(name) for name, part in self.parts.items() for tensor in part.state()]

    @property
    def plugin_parts(self) -> dict[str, Part]:
        """Those with a forward pass of their own, by name."""
        return {name: part for name, part in self.parts.items() if part.has_own_forward}

    @property
    def experts(self) -> Experts | None:
        return self.feed_forward if isinstance(self.feed_forward, Experts) else None

    @cached_property
    def matmul_parameters(self) -> int:
        return self.attention.matmul_parameters + self.feed_forward.matmul_parameters

    @cached_property
    def inner_widths(self) -> tuple[int, int]:
        return self.attention.inner_width, self.feed_forward.inner_width

    def mixing_flops(self, seq_length: int) -> float:
        attention = self.attention
        if type(attention).mixing_flops is Part.mixing_flops:
            flops = 4 * keys_seen(seq_length, attention.window) * attention.attended_width
        else:
            flops = attention.mixing_flops(seq_length)
        return flops + self.feed_forward.mixing_flops(seq_length)

    def saved_bytes(self, usage: Usage) -> float:
        """What one rank keeps of one token for the backward pass."""
        if usage not in self._saved_bytes:
            parts = self.attention.saved_bytes(usage) + self.feed_forward.saved_bytes(usage) + self._kept_for_cp(usage)
            self._saved_bytes[usage] = parts + self._residuals_kept(usage) * usage.residual_bytes
        return self._saved_bytes[usage]

    @cached_property
    def _saved_bytes(self) -> dict[Usage, float]:
        """The planner asks for the same figure thousands of times."""
        return {}

    def _kept_for_cp(self, usage: Usage) -> float:
        """A second copy of attention's output, and the other ranks' keys and values, unless the part counts them."""
        if usage.cp == 1 or type(self.attention).saved_bytes is not Part.saved_bytes:
            return 0
        queries, keys_and_values = self.attention.attended_widths(usage)
        return usage.width * (queries + (keys_and_values * (usage.cp - 1) if usage.gathers_keys else 0))

    def _residuals_kept(self, usage: Usage) -> float:
        """Each part keeps its input, and so does each norm."""
        norms = 2 * (self.norms_inputs, self.norms_outputs).count(True)
        kept = 2 + norms * self.norm.copies_kept(usage)
        if self.parallel:
            kept -= 1
        if usage.fp8:  # the parts' inputs take one byte
            kept -= 2 * (1 - 1 / usage.width)
        if usage.hidden_dropout:
            kept += 2 * (1 / usage.width if usage.on_gpu or usage.compiled else 1)
        return kept
