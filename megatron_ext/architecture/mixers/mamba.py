"""Mamba-2, as in Nemotron-H. Its C, B and x are the query, the key and the values of a state that is only added to."""

from dataclasses import dataclass
from typing import Any

from megatron_ext.architecture.mixers.recurrent import Recurrent
from megatron_ext.architecture.weight import Init, Role, Split, Weight

# Megatron-LM has no flag for it.
MAMBA_TAPS = 4


@dataclass(frozen=True)
class Mamba(Recurrent):
    # The time step, which sets both the decay and how much is written.
    numbers = 1

    def own_weights(self) -> list[Weight]:
        filtered, rows = (self.filtered_width,), self.filtered_rows
        return [
            Weight("conv1d.bias", filtered, Role.BIAS, Split.OUTPUTS, Init.ZEROS, fused_rows=rows),
            self.per_head("D", Init.ONES),
            Weight("out_norm.weight", (self.attended_width,), Role.RECURRENCE, Split.OUTPUTS, Init.ONES),
        ]

    def mixing_flops(self, seq_length: int) -> float:
        """The state is written, and read."""
        return 4 * self.heads * self.key_channels * self.value_channels

    def not_split_by(self, tp: int) -> dict[str, int]:
        return {"mamba_num_groups": self.groups} if self.groups % tp else {}

    def shrunk(self, tp: int, small_tp: int) -> dict[str, Any]:
        groups, heads = self.few_heads(small_tp)
        return {"mamba_num_groups": groups, "mamba_num_heads": heads, "mamba_state_dim": 16, "mamba_head_dim": 16}
