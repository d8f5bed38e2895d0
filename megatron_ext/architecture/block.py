"""One layer: one or two branches of the residual stream, each a part with its norms."""

from dataclasses import dataclass
from functools import cached_property

from megatron_ext.architecture.feed_forward.experts import Experts
from megatron_ext.architecture.mixers.attention import keys_seen
from megatron_ext.architecture.mixers.recurrent import Recurrent
from megatron_ext.architecture.norm import Norm
from megatron_ext.architecture.part import Part
from megatron_ext.architecture.usage import Usage
from megatron_ext.architecture.weight import Weight

# megatron-core's names for each branch: the norm on its input, the part itself, and the norm on its output.
ATTENTION = ("input_layernorm", "self_attention", "post_self_attn_layernorm")
FEED_FORWARD = ("pre_mlp_layernorm", "mlp", "post_mlp_layernorm")


@dataclass(frozen=True)
class Branch:
    """A part that adds to the residual stream. `parts` has it and its norms, by name, in the order of running."""

    name: str
    parts: dict[str, Part]

    @property
    def part(self) -> Part:
        return self.parts[self.name]


@dataclass(frozen=True)
class Block:
    # One of the two may be None.
    attention: Part | None
    feed_forward: Part | None
    norm: Norm
    norms_inputs: bool = True
    norms_outputs: bool = False
    # Both branches start from the block's input.
    parallel: bool = False

    @cached_property
    def branches(self) -> list[Branch]:
        branches = []
        for (before, name, after), part in ((ATTENTION, self.attention), (FEED_FORWARD, self.feed_forward)):
            if part is not None:
                steps = (
                    [(before, self.norm)] * self.norms_inputs
                    + [(name, part)]
                    + [(after, self.norm)] * self.norms_outputs
                )
                branches.append(Branch(name, dict(steps)))
        return branches

    @cached_property
    def parts(self) -> dict[str, Part]:
        """Of all branches, norms included."""
        return {name: part for branch in self.branches for name, part in branch.parts.items()}

    @cached_property
    def records(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts.values() for one in part.nested for name in one.records)

    @property
    def mixer(self) -> Part:
        """The part whose RoPE, window and scale `attend` has."""
        return self.branches[0].part

    @property
    def recurrent(self) -> Recurrent | None:
        part = self.attention and self.attention.unwrapped
        return part if isinstance(part, Recurrent) else None

    @property
    def attends(self) -> bool:
        """Whether it may call `attend`, as any plugin's part may."""
        return bool(self.plugin_parts or (self.attention and not self.recurrent))

    @cached_property
    def weights(self) -> list[Weight]:
        fused = {
            before: f"{name}.{self.parts[name].norm_key}"
            for before, name, _ in (ATTENTION, FEED_FORWARD)
            if name in self.parts and self.parts[name].norm_key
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
        part = self.feed_forward and self.feed_forward.unwrapped
        return part if isinstance(part, Experts) else None

    @cached_property
    def matmul_parameters(self) -> int:
        return sum(branch.part.matmul_parameters for branch in self.branches)

    @cached_property
    def inner_widths(self) -> tuple[int, int]:
        attention, feed_forward = (part.inner_width if part else 0 for part in (self.attention, self.feed_forward))
        return attention, feed_forward

    def mixing_flops(self, seq_length: int) -> float:
        return sum(self.mixing_flops_of(branch.part, seq_length) for branch in self.branches)

    def mixing_flops_of(self, part: Part, seq_length: int) -> float:
        """An `attention` that does not state them is taken to attend once."""
        flops = part.mixing_flops(seq_length)
        if part is self.attention and type(part.unwrapped).mixing_flops is Part.mixing_flops:
            flops += 4 * keys_seen(seq_length, part.window) * part.attended_width
        return flops

    def saved_bytes(self, usage: Usage) -> float:
        """What one rank keeps of one token for the backward pass."""
        if usage not in self._saved_bytes:
            parts = sum(branch.part.saved_bytes(usage) for branch in self.branches) + self._kept_for_cp(usage)
            self._saved_bytes[usage] = parts + self._residuals_kept(usage) * usage.residual_bytes
        return self._saved_bytes[usage]

    @cached_property
    def _saved_bytes(self) -> dict[Usage, float]:
        """The planner asks for the same figure thousands of times."""
        return {}

    def _kept_for_cp(self, usage: Usage) -> float:
        """A second copy of attention's output, and the other ranks' keys and values, unless the part counts them."""
        if usage.cp == 1 or not self.attention or type(self.attention.unwrapped).saved_bytes is not Part.saved_bytes:
            return 0
        queries, keys_and_values = self.attention.attended_widths(usage)
        return usage.width * (queries + (keys_and_values * (usage.cp - 1) if usage.gathers_keys else 0))

    def _residuals_kept(self, usage: Usage) -> float:
        """Each part keeps its input, and so does each norm."""
        norm, norms = self.norm.unwrapped, (self.norms_inputs, self.norms_outputs).count(True)
        kept = 1 + norms * (norm.copies_kept(usage) if isinstance(norm, Norm) else 1)
        if usage.fp8:  # a part's input takes one byte
            kept -= 1 - 1 / usage.width
        if usage.hidden_dropout:
            kept += 1 / usage.width if usage.on_gpu or usage.compiled else 1
        return len(self.branches) * kept - (len(self.branches) - 1) * self.parallel
