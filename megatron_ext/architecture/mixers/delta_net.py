"""The gated delta net, as in Qwen3-Next and OLMo Hybrid: a token corrects what the state holds under its key."""

from dataclasses import dataclass
from typing import Any

from megatron_ext.architecture.mixers.recurrent import Recurrent
from megatron_ext.architecture.weight import Init, Role, Weight


@dataclass(frozen=True)
class DeltaNet(Recurrent):
    # The largest step of the delta rule: 1, or 2 where it may reflect the state.
    largest_step: float = 1.0

    # The step, and then the decay.
    numbers = 2

    def own_weights(self) -> list[Weight]:
        """All heads share the norm's gain."""
        shape = (self.value_channels,)
        return [Weight("out_norm.weight", shape, Role.RECURRENCE, init=Init.ONES, meets_split_values=True)]

    def mixing_flops(self, seq_length: int) -> float:
        """The state is read by the key, written, and read by the query."""
        return 6 * self.heads * self.key_channels * self.value_channels

    def not_split_by(self, tp: int) -> dict[str, int]:
        return {"linear_num_key_heads": self.groups} if self.groups % tp else {}

    def shrunk(self, tp: int, small_tp: int) -> dict[str, Any]:
        """Where a query is at right angles to the keys, the norm magnifies rounding by 1 / sqrt(epsilon)."""
        groups, heads = self.few_heads(small_tp)
        flags = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_norm_epsilon": 1e-2}
        return flags | {"linear_num_key_heads": groups, "linear_num_value_heads": heads}
