"""The first weights: a function of the seed, the checkpoint name and the place in the whole tensor."""

from concurrent.futures import Executor
from itertools import product

import numpy as np
import torch

from megatron_ext.architecture import Architecture, Init, Stored
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.common.seeds import derive_seed
from megatron_ext.runtime.device import HOST

# A matrix is drawn in tiles with a stream each, so that a rank draws little more than it keeps. Changing the tile
# changes every seed's model.
_TILE_ROWS, _TILE_COLUMNS = 128, 512


def draw(piece: Piece, stored: Stored, architecture: Architecture, seed: int, threads: Executor) -> None:
    """NumPy lets go of the interpreter's lock while it draws, so `threads` draw tiles side by side."""
    if (std := architecture.spreads.get(stored.weight.init)) is None:
        piece.data.fill_(1 if stored.weight.init is Init.ONES else 0)
        return
    if len(stored.weight.shape) == 1:  # drawn as a matrix of one column
        piece = Piece(piece.key, (*piece.global_shape, 1), (*piece.offset, 0), piece.data[..., None])
    *leading, top, left = piece.offset
    # By the layer's number, whether or not layers are stacked.
    layer = () if stored.layer is None else (stored.layer,)
    stream_name: tuple[int | str, ...] = (seed, stored.name, *layer, *leading[len(stored.index) :])
    bottom, right = top + piece.data.shape[-2], left + piece.data.shape[-1]
    # Each copy to a GPU makes the host wait, so the tiles are put together here first.
    staged = piece.data if piece.data.device == HOST else torch.empty_like(piece.data, device=HOST)
    values = staged.numpy()

    def draw_tile(corner: tuple[int, int]) -> None:
        row, column = corner
        shape = (1,) * len(leading) + (
            min(_TILE_ROWS, bottom - row),
            min(_TILE_COLUMNS, piece.global_shape[-1] - column),
        )
        # NumPy's legacy generator is the one whose numbers are frozen across releases and processors.
        stream = np.random.RandomState(np.random.PCG64(derive_seed(*stream_name, row, column)))
        own, other = piece.overlap((*leading, row, column), shape) or ()
        values[own] = (stream.standard_normal(shape) * std)[other]

    rows = range(top - top % _TILE_ROWS, bottom, _TILE_ROWS)
    columns = range(left - left % _TILE_COLUMNS, right, _TILE_COLUMNS)
    list(threads.map(draw_tile, product(rows, columns)))
    if staged is not piece.data:
        piece.data.copy_(staged)
