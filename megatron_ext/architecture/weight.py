"""One weight: its name, its shape, what it is for, how ranks share it, and how it starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


class Role(Enum):
    """It decides the weight's update rule, its learning rate and whether it decays."""

    EMBEDDING = auto()
    POSITIONS = auto()
    OUTPUT = auto()
    MATRIX = auto()
    BIAS = auto()
    GAIN = auto()
    ROUTER = auto()
    # A short convolution's taps, as [channels, taps].
    FILTER = auto()
    # A recurrent layer's rates and gains. They never decay, and --apply-layernorm-1p leaves them as they are.
    RECURRENCE = auto()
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


# Draws an array of the given shape. It is called for each tile of a weight, so it is not told the whole shape.
Distribution = Callable[["np.random.RandomState", tuple[int, ...]], "np.ndarray"]


@dataclass(frozen=True)
class Weight:
    # The parameter's path in its part, such as "up.weight".
    name: str
    shape: tuple[int, ...]
    role: Role
    split: Split = Split.NONE
    init: Init | Distribution = Init.NORMAL
    # Runs of outputs that are each split over TP, such as a gate's and its values': so many equal ones, or each width.
    sections: int | tuple[int, ...] = 1
    # It is whole on every rank, but meets only that rank's heads or channels, so its gradient is summed over TP.
    meets_split_values: bool = False
    # Its name in a checkpoint, where that is another.
    renamed: str = ""
    # A matrix that fuses several has their rows in turn, over and over: this many of each. Else they are `sections`.
    fused_rows: tuple[int, ...] = ()
    # Multiplies its learning rate, and with that its decay.
    lr_factor: float = 1.0
    # For muP: a matrix's inputs, or its outputs, are as many in a wider model.
    fixed_inputs: bool = False
    fixed_outputs: bool = False
    # Set by `as_matrix`: the parameter's axes that were merged into the last of `shape`.
    merged_axes: tuple[int, ...] = ()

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
    def own_shape(self) -> tuple[int, ...]:
        """Without the axis that counts experts."""
        return self.shape[1:] if self.of_experts else self.shape

    @property
    def is_plain_matrix(self) -> bool:
        """A `MATRIX` whose parameter has two axes, unlike a convolution's."""
        return self.role is Role.MATRIX and len(self.own_shape) == 2 and not self.merged_axes

    @property
    def section_widths(self) -> tuple[int, ...]:
        if isinstance(self.sections, tuple):
            return self.sections
        return (self.own_shape[0] // self.sections,) * self.sections

    @property
    def row_runs(self) -> tuple[int, ...]:
        return self.fused_rows or self.section_widths

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        """Of each matrix that it, or one expert's, fuses."""
        rows, columns = self.shape[-2:]
        return [(run * rows // sum(self.row_runs), columns) for run in self.row_runs]

    def as_matrix(self) -> "Weight":
        """With all axes after the outputs merged into one. Only a part's own module sees them apart."""
        if len(inputs := self.own_shape[1:]) < 2:
            return self
        return replace(self, shape=(*self.shape[: -len(inputs)], math.prod(inputs)), merged_axes=inputs)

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
    sections: int | tuple[int, ...] = 1,
    fused_rows: tuple[int, ...] = (),
    lr_factor: float = 1.0,
    fixed_inputs: bool = False,
    fixed_outputs: bool = False,
) -> list[Weight]:
    """A linear layer's weights. One whose inputs are split is taken to write to the residual stream."""
    init = Init.RESIDUAL if split is Split.INPUTS else Init.NORMAL
    declare = partial(
        Weight, sections=sections, lr_factor=lr_factor, fixed_inputs=fixed_inputs, fixed_outputs=fixed_outputs
    )
    weights = [declare(f"{name}.weight", (outputs, inputs), Role.MATRIX, split, init, fused_rows=fused_rows)]
    if bias:
        bias_split = Split.OUTPUTS if split is Split.OUTPUTS else Split.NONE
        weights.append(declare(f"{name}.bias", (outputs,), Role.BIAS, bias_split, Init.ZEROS))
    return weights
