"""One weight: its name, its shape, what it is for, how ranks share it, and how it starts."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto


class Role(Enum):
    """It decides the weight's update rule, its learning rate and whether it decays."""

    EMBEDDING = auto()
    POSITIONS = auto()
    OUTPUT = auto()
    MATRIX = auto()
    BIAS = auto()
    GAIN = auto()
    ROUTER = auto()
    # No gradient moves it, and it is no parameter: a router's bias.
    STATE = auto()


class Split(Enum):
    """How the TP ranks share it. A matrix is [outputs, inputs]."""

    NONE = auto()
    # Each rank computes some of the outputs from all inputs: Megatron's column-parallel layer.
    OUTPUTS = auto()
    # Each rank has some of the inputs, and the results are summed: its row-parallel layer.
    INPUTS = auto()
    # The first axis counts experts. Each is whole under TP, and the EP ranks share them out.
    EXPERTS = auto()


class Init(Enum):
    NORMAL = auto()
    # Normal, but narrower in a deeper model: for a matrix that writes to the residual stream.
    RESIDUAL = auto()
    ZEROS = auto()
    ONES = auto()


@dataclass(frozen=True)
class Weight:
    # The parameter's path in its part, such as "up.weight".
    name: str
    shape: tuple[int, ...]
    role: Role
    split: Split = Split.NONE
    init: Init = Init.NORMAL
    # Equal runs of outputs that are each split over TP, such as a gate's and its values'.
    sections: int = 1
    # It is whole on every rank, but meets only that rank's heads or channels, so its gradient is summed over TP.
    meets_split_values: bool = False
    # Its name in a checkpoint, where that is another.
    renamed: str = ""
    # A matrix that fuses several has their rows in turn, over and over: this many of each. Else they are `sections`.
    fused_rows: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        return self.renamed or self.name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def of_experts(self) -> bool:
        return self.split is Split.EXPERTS

    @property
    def row_runs(self) -> tuple[int, ...]:
        return self.fused_rows or (self.shape[-2] // self.sections,) * self.sections

    def local_shape(self, tp: int, ep: int = 1) -> tuple[int, ...]:
        if self.of_experts:  # the rows of one expert after another's, which ZeRO can cut evenly
            return (self.shape[0] // ep * self.shape[1], *self.shape[2:])
        if self.split is Split.OUTPUTS:
            return (self.shape[0] // tp, *self.shape[1:])
        if self.split is Split.INPUTS:
            return (*self.shape[:-1], self.shape[-1] // tp)
        return self.shape

    def local_size(self, tp: int, ep: int) -> int:
        return math.prod(self.local_shape(tp, ep))

    def under(self, prefix: str, key_prefix: str = "") -> "Weight":
        """As the module that holds its part sees it."""
        return replace(self, name=f"{prefix}.{self.name}", renamed=(key_prefix or f"{prefix}.") + self.key)


def linear(
    name: str,
    inputs: int,
    outputs: int,
    split: Split = Split.NONE,
    bias: bool = False,
    sections: int = 1,
    fused_rows: tuple[int, ...] = (),
) -> list[Weight]:
    """A linear layer's weights. One whose inputs are split is taken to write to the residual stream."""
    init = Init.RESIDUAL if split is Split.INPUTS else Init.NORMAL
    weights = [Weight(f"{name}.weight", (outputs, inputs), Role.MATRIX, split, init, sections, fused_rows=fused_rows)]
    if bias:
        bias_split = Split.OUTPUTS if split is Split.OUTPUTS else Split.NONE
        weights.append(Weight(f"{name}.bias", (outputs,), Role.BIAS, bias_split, Init.ZEROS, sections))
    return weights
