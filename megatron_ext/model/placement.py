"""Where each of this rank's weights lies in the whole model, by its checkpoint name."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from megatron.core import parallel_state
from torch import Tensor

from megatron_ext.architecture import OUTPUT, Role, Split, Stored, Weight
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.model.gpt import GPT


@dataclass(frozen=True)
class Block:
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
    blocks: tuple[Block, ...]
    split_by_tp: bool
    # Each TP rank sees only a part of this weight's gradient.
    summed_over_tp: bool
    # One of the two copies of a tied embedding, on the first and the last stage; and whether it is the last's.
    tied_across_stages: bool
    tied_copy: bool

    @property
    def of_experts(self) -> bool:
        return self.stored.weight.of_experts

    @property
    def is_matrix(self) -> bool:
        return len(self.local_shape) == 2

    def pieces(self, flat: Tensor, span: range) -> Iterator[Piece]:
        """Views of `flat`, which holds elements `span` of the flattened local weight: at most three for a block."""
        width = self.local_shape[1] if self.is_matrix else 1
        for block in self.blocks:
            start = max(span.start, block.local_row * width)
            stop = min(span.stop, (block.local_row + block.rows) * width)
            while start < stop:
                row, column = divmod(start, width)
                whole_rows = 0 if column else (stop - start) // width
                shape = (whole_rows, width) if whole_rows else (1, min(width - column, stop - start))
                data = flat[start - span.start :][: shape[0] * shape[1]]
                offset = (block.global_row + row - block.local_row, self.first_column + column)
                axes = len(self.local_shape)
                data = data.view((1,) * len(index := self.stored.index + block.index) + shape[:axes])
                yield Piece(self.stored.key, self.stored.shape, index + offset[:axes], data)
                start += data.numel()


def placements(chunk: GPT) -> dict[str, Placement]:
    """By the parameters' names in `chunk`."""
    architecture, stored = chunk.architecture, {}
    for weight in architecture.outer_weights:
        stored[weight.name] = architecture.stored(weight)
    stored[OUTPUT] = architecture.stored(architecture.output)
    for index, layer in enumerate(chunk.decoder.layers):
        number = layer.layer_number - 1
        for weight in architecture.blocks[number].weights:
            # Transformer Engine's parameters are named as a checkpoint's tensors are.
            for name in (weight.name, weight.key):
                stored[f"decoder.layers.{index}.{name}"] = architecture.stored(weight, number)
    return {name: _place(stored[name], tuple(parameter.shape), chunk) for name, parameter in chunk.named_parameters()}


def whole(stored: Stored, blocks: tuple[Block, ...] = (), local_shape: tuple[int, ...] = ()) -> Placement:
    """Of a tensor that TP does not split: all of it, unless `blocks` are given."""
    local_shape = local_shape or stored.weight.shape
    return Placement(
        stored=stored,
        local_shape=local_shape,
        first_column=0,
        blocks=blocks or (Block(0, 0, local_shape[0]),),
        split_by_tp=False,
        summed_over_tp=False,
        tied_across_stages=False,
        tied_copy=False,
    )


def _place_experts(stored: Stored, local_shape: tuple[int, ...]) -> Placement:
    rows = stored.weight.shape[1]
    count = local_shape[0] // rows
    first = parallel_state.get_expert_model_parallel_rank() * count
    return whole(stored, tuple(Block(i * rows, 0, rows, (first + i,)) for i in range(count)), local_shape)


def _place_sections(weight: Weight, local_rows: int, rank: int) -> Iterator[Block]:
    local_start = start = 0
    for width in weight.section_widths:
        rows = width * local_rows // weight.shape[0]
        first_row = rank * rows if weight.split is Split.OUTPUTS else 0
        # Rows beyond the whole weight's are the vocabulary's padding.
        yield Block(local_start, start + first_row, max(0, min(rows, width - first_row)))
        local_start, start = local_start + rows, start + width


def _place(stored: Stored, local_shape: tuple[int, ...], chunk: GPT) -> Placement:
    if stored.weight.merged_axes:
        local_shape = (local_shape[0], math.prod(local_shape[1:]))
    if stored.weight.of_experts:
        return _place_experts(stored, local_shape)
    weight, parallel, rank = stored.weight, chunk.run.parallel, parallel_state.get_tensor_model_parallel_rank()
    is_split = weight.split is not Split.NONE and parallel.tp > 1
    # Positions are added before the sequence is split.
    sees_a_part = weight.meets_split_values or (parallel.sequence_parallel and weight.role is not Role.POSITIONS)
    tied = weight.role is Role.EMBEDDING and chunk.architecture.tied and parallel.pp > 1
    return Placement(
        stored=stored,
        local_shape=local_shape,
        first_column=rank * local_shape[1] if weight.split is Split.INPUTS else 0,
        blocks=tuple(_place_sections(weight, local_shape[0], rank)),
        split_by_tp=is_split,
        summed_over_tp=sees_a_part and not is_split and parallel.tp > 1,
        tied_across_stages=tied,
        tied_copy=tied and chunk.post_process,
    )
