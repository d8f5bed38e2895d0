"""Where each of this rank's weights lies in the whole model, by its checkpoint name."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import Tensor

from megatron_ext.config.sizes import EMBEDDING, OUTPUT
from megatron_ext.model.gpt import GPT
from megatron_ext.pieces import Piece


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a local weight that are consecutive in the whole one too."""

    local_row: int
    global_row: int
    rows: int


@dataclass(frozen=True)
class Placement:
    key: str
    # Layers are stacked along a first axis. The vocabulary's padding is no part of the whole.
    global_shape: tuple[int, ...]
    layer: tuple[int, ...]
    local_shape: tuple[int, ...]
    first_column: int
    # Two for SwiGLU's first product, whose halves are split over TP apart.
    blocks: tuple[Block, ...]
    split_by_tp: bool
    # Each TP rank sees only a part of this weight's gradient.
    summed_over_tp: bool
    # One of the two copies of a tied embedding, on the first and the last stage; and whether it is the last's.
    tied_across_stages: bool
    tied_copy: bool

    @property
    def is_vocabulary(self) -> bool:
        return self.key in (EMBEDDING, OUTPUT)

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
                data = data.view((1,) * len(self.layer) + shape[:axes])
                yield Piece(self.key, self.global_shape, self.layer + offset[:axes], data)
                start += data.numel()


def placements(chunk: GPT) -> dict[str, Placement]:
    """By the parameters' names in `chunk`. megatron-core's sharded state dict is the source of truth."""
    run, sharded, result = chunk.run, chunk.sharded_state_dict(), {}
    for name, parameter in chunk.named_parameters():
        parts = sharded[name].build() if isinstance(sharded[name], ShardedTensorFactory) else [sharded[name]]
        key, axis = parts[0].key, parts[0].prepend_axis_num
        shape, offset = tuple(parts[0].global_shape), tuple(parts[0].global_offset)
        split = shape[axis:] != tuple(parameter.shape)
        if key in (EMBEDDING, OUTPUT):
            shape = (run.vocab, shape[1])
        rows = parts[0].local_shape[0]
        starts = [part.global_offset[axis] for part in parts]
        # Positions are added before the sequence is split; query and key norms see only this rank's heads.
        partial = "q_layernorm" in key or "k_layernorm" in key
        partial |= run.parallel.sequence_parallel and "position_embeddings" not in key
        tied = key == EMBEDDING and run.model.tied and run.parallel.pp > 1
        result[name] = Placement(
            key=key,
            global_shape=shape,
            layer=offset[:axis],
            local_shape=tuple(parameter.shape),
            first_column=offset[axis + 1] if parameter.dim() == 2 else 0,
            blocks=tuple(Block(i * rows, row, max(0, min(rows, shape[axis] - row))) for i, row in enumerate(starts)),
            split_by_tp=split,
            summed_over_tp=partial and not split and run.parallel.tp > 1,
            tied_across_stages=tied,
            tied_copy=tied and chunk.post_process,
        )
    return result
