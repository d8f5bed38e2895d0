"""What the recurrent mixers share: a short convolution, a state of fixed size that decays, and a gated norm."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from megatron_ext.architecture.part import Part
from megatron_ext.architecture.usage import Usage
from megatron_ext.architecture.weight import Distribution, Init, Role, Split, Weight, linear

if TYPE_CHECKING:
    from numpy import ndarray
    from numpy.random import RandomState

# The tokens that the GPU's kernels take at once.
CHUNK = 64
# The widest key that the GPU's kernels take.
WIDEST_KEY = 256


def _log_rates(random: "RandomState", shape: tuple[int, ...]) -> "ndarray":
    import numpy as np  # only here, so that importing the package stays quick

    return np.log(random.uniform(1, 16, shape))


def _step_biases(random: "RandomState", shape: tuple[int, ...]) -> "ndarray":
    """Their softplus is log-uniform from 0.001 to 0.1, so that some heads begin with a memory of many tokens."""
    import numpy as np

    return np.log(np.expm1(np.exp(random.uniform(math.log(1e-3), math.log(1e-1), shape))))


def _taps(random: "RandomState", shape: tuple[int, ...]) -> "ndarray":
    return random.uniform(-1, 1, shape) / math.sqrt(shape[-1])


@dataclass(frozen=True)
class Recurrent(Part):
    """Each group has one query and one key, and several heads of values. TP and CP share out whole groups."""

    hidden: int
    groups: int
    heads: int
    key_channels: int
    value_channels: int
    taps: int
    epsilon: float

    norm_key = "in_proj.layer_norm_"
    # The numbers that each head gets from each token, beside its value.
    numbers: ClassVar[int]

    @abstractmethod
    def own_weights(self) -> list[Weight]: ...

    @property
    def filtered_rows(self) -> tuple[int, int, int]:
        """Of one group: its query, its key and its values."""
        return self.key_channels, self.key_channels, self.heads // self.groups * self.value_channels

    @property
    def group_rows(self) -> tuple[int, ...]:
        """The first matrix runs group by group: those three, each of its heads' numbers, and their output's gates."""
        return (*self.filtered_rows, *(self.heads // self.groups,) * self.numbers, self.filtered_rows[2])

    @property
    def filtered_width(self) -> int:
        return self.groups * sum(self.filtered_rows)

    @property
    def attended_width(self) -> int:
        return self.heads * self.value_channels

    def per_head(self, name: str, init: Init | Distribution) -> Weight:
        return Weight(name, (self.heads,), Role.RECURRENCE, Split.OUTPUTS, init)

    def weights(self) -> list[Weight]:
        fused, shape = self.groups * sum(self.group_rows), (self.filtered_width, self.taps)
        return [
            *linear("in_proj", self.hidden, fused, Split.OUTPUTS, fused_rows=self.group_rows),
            Weight("conv1d.weight", shape, Role.FILTER, Split.OUTPUTS, _taps, fused_rows=self.filtered_rows),
            self.per_head("dt_bias", _step_biases),
            self.per_head("A_log", _log_rates),
            *self.own_weights(),
            *linear("out_proj", self.attended_width, self.hidden, Split.INPUTS),
        ]

    def few_heads(self, tp: int) -> tuple[int, int]:
        """Groups and heads for `shrunk`. With fewer, rounding to 16 bits would move their rates' gradients too far."""
        groups = math.lcm(8, 2 * tp)
        return groups, groups * min(2, self.heads // self.groups)

    def gathers_under_cp(self, usage: Usage) -> bool:
        return self.groups % (usage.tp * usage.cp) != 0

    def attended_widths(self, usage: Usage) -> tuple[float, float]:
        """All but the gates travel. What comes back is as wide as the values."""
        sent = (self.inner_width - self.attended_width) / usage.tp
        back = 0 if self.gathers_under_cp(usage) else self.attended_width / usage.tp
        return back, sent - back

    def saved_bytes(self, usage: Usage) -> float:
        """The projection, the scan's inputs and output, and the norm's output. All between those is recomputed.

        In a compiled block, so are the scan's inputs and the norm's output.
        """
        scanned = 0 if usage.compiled else usage.width * self.filtered_width + 8 * self.heads
        if usage.cp > 1:
            scanned += usage.width * (self.inner_width - self.attended_width)
            scanned *= usage.cp if self.gathers_under_cp(usage) else 1
        outputs = self.attended_width * (1 if usage.selective or usage.compiled else 2)
        return (scanned + usage.width * (self.inner_width + outputs)) / usage.tp
