"""Where each of this rank's weights lies in the whole model, by its checkpoint name."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megatron_ext.architecture import Role, Split, Stored, Weight, architecture_of
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.config.schema import Config
from megatron_ext.parallel.groups import Groups


@dataclass(frozen=True)
class RowRun:
    """Consecutive rows of a local weight that are consecutive in the whole one too."""

    local_row: int
    global_row: int
    rows: int
    # The expert that they belong to, if any.
    index: tuple[int, ...] = ()


@dataclass(frozen=True)
class Placement:
    """One of this rank's weights, as a part of a stored tensor."""

    stored: Stored
    local_shape: tuple[int, ...]
    first_column: int
    # One for each section, such as each half of a gated MLP's first matrix, or for each expert.
    runs: tuple[RowRun, ...]
    split_by_tp: bool
    # Each TP rank sees only a part of this weight's gradient.
    summed_over_tp: bool
    # The pipeline stages that hold it, if they are several; and whether this one comes after the first of them.
    stages: tuple[int, ...] = ()
    is_later_copy: bool = False

    @property
    def of_experts(self) -> bool:
        return self.stored.weight.of_experts

    @property
    def is_matrix(self) -> bool:
        return len(self.local_shape) == 2

    def pieces(self, flat: Tensor, span: range) -> Iterator[Piece]:
        """Views of `flat`, which holds elements `span` of the flattened local weight: at most three for a run."""
        width = self.local_shape[1] if self.is_matrix else 1
        for run in self.runs:
            start = max(span.start, run.local_row * width)
            stop = min(span.stop, (run.local_row + run.rows) * width)
            while start < stop:
                row, column = divmod(start, width)
                whole_rows = 0 if column else (stop - start) // width
                shape = (whole_rows, width) if whole_rows else (1, min(width - column, stop - start))
                data = flat[start - span.start :][: shape[0] * shape[1]]
                offset = (run.global_row + row - run.local_row, self.first_column + column)
                axes = len(self.local_shape)
                data = data.view((1,) * len(index := self.stored.index + run.index) + shape[:axes])
                yield Piece(self.stored.key, self.stored.shape, index + offset[:axes], data)
                start += data.numel()


def whole(stored: Stored, runs: tuple[RowRun, ...] = (), local_shape: tuple[int, ...] = ()) -> Placement:
    """Of a tensor that TP does not split: all of it, unless `runs` are given."""
    local_shape = local_shape or stored.weight.shape
    return Placement(
        stored=stored,
        local_shape=local_shape,
        first_column=0,
        runs=runs or (RowRun(0, 0, local_shape[0]),),
        split_by_tp=False,
        summed_over_tp=False,
    )


def _place_experts(stored: Stored, local_shape: tuple[int, ...], rank: int) -> Placement:
    rows = stored.weight.shape[1]
    count = local_shape[0] // rows
    first = rank * count
    return whole(stored, tuple(RowRun(i * rows, 0, rows, (first + i,)) for i in range(count)), local_shape)


def _place_sections(weight: Weight, local_rows: int, rank: int) -> Iterator[RowRun]:
    local_start = start = 0
    for width in weight.section_widths:
        rows = width * local_rows // weight.shape[0]
        first_row = rank * rows if weight.split is Split.OUTPUTS else 0
        # Rows beyond the whole weight's are the vocabulary's padding.
        yield RowRun(local_start, start + first_row, max(0, min(rows, width - first_row)))
        local_start, start = local_start + rows, start + width


def place(stored: Stored, local_shape: tuple[int, ...], config: Config, groups: Groups) -> Placement:
    if stored.weight.merged_axes:
        local_shape = (local_shape[0], math.prod(local_shape[1:]))
    if stored.weight.of_experts:
        return _place_experts(stored, local_shape, groups.ep.rank())
    weight, parallel, rank = stored.weight, config.parallel, groups.tp.rank()
    is_split = weight.split is not Split.NONE and parallel.tp > 1
    # Positions are added before the sequence is split.
    sees_a_part = weight.meets_split_values or (parallel.sequence_parallel and weight.role is not Role.POSITIONS)
    stages = architecture_of(config).sharing_stages(parallel.pp).get(stored.key, ())
    return Placement(
        stored=stored,
        local_shape=local_shape,
        first_column=rank * local_shape[1] if weight.split is Split.INPUTS else 0,
        runs=tuple(_place_sections(weight, local_shape[0], rank)),
        split_by_tp=is_split,
        summed_over_tp=sees_a_part and not is_split and parallel.tp > 1,
        stages=stages,
        is_later_copy=groups.pp.rank() in stages[1:],
    )
