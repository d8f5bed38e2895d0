"""A layer for multi-token prediction, as in DeepSeek-V3. It shares the model's embedding and output layer."""

from dataclasses import dataclass
from functools import cached_property

from megatron_ext.architecture.block import Block
from megatron_ext.architecture.norm import Norm
from megatron_ext.architecture.part import Part
from megatron_ext.architecture.usage import Usage
from megatron_ext.architecture.weight import Weight, linear


@dataclass(frozen=True)
class Merge(Part):
    """From a later token's embedding and a hidden state to one residual stream."""

    norm: Norm

    def weights(self) -> list[Weight]:
        norms = [weight.under(name) for name in ("enorm", "hnorm") for weight in self.norm.weights()]
        return norms + linear("eh_proj", 2 * self.norm.width, self.norm.width)

    def saved_bytes(self, usage: Usage) -> float:
        return 2 * (1 + self.norm.copies_kept(usage)) * usage.residual_bytes


@dataclass(frozen=True)
class Predictor(Block):
    """A block between a `Merge` and a final norm of its own."""

    @cached_property
    def merge(self) -> Merge:
        assert isinstance(self.norm, Norm)
        return Merge(self.norm)

    @cached_property
    def parts(self) -> dict[str, Part]:
        return {"merge": self.merge, **super().parts, "final_layernorm": self.norm}

    @cached_property
    def matmul_parameters(self) -> int:
        return super().matmul_parameters + self.merge.matmul_parameters

    def saved_bytes(self, usage: Usage) -> float:
        final_norm = self.merge.norm.copies_kept(usage) * usage.residual_bytes
        return super().saved_bytes(usage) + self.merge.saved_bytes(usage) + final_norm
