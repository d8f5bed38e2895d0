"""The initial weights: a function of the seed, the checkpoint name and the place in the whole tensor."""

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
    init, axes = stored.weight.init, min(2, len(stored.weight.shape))
    if init in (Init.ZEROS, Init.ONES):
        piece.data.fill_(1 if init is Init.ONES else 0)
        return
    if axes == 1:  # drawn as a matrix of one column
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
        tile = min(_TILE_ROWS, piece.global_shape[-2] - row), min(_TILE_COLUMNS, piece.global_shape[-1] - column)
        # NumPy's legacy generator is the one whose numbers are frozen across releases and processors.
        stream = np.random.RandomState(np.random.PCG64(derive_seed(*stream_name, row, column)))
        if isinstance(init, Init):
            # It takes one row after another from the stream, so the rows below the piece need not be drawn.
            drawn = stream.standard_normal((min(tile[0], bottom - row), tile[1]))
            drawn *= architecture.standard_deviation(stored.weight, init)
        else:
            drawn = np.asarray(init(stream, tile[:axes]))
        drawn = drawn.reshape(*(1,) * len(leading), -1, tile[1])
        own, other = piece.overlap((*leading, row, column), drawn.shape) or ()
        values[own] = drawn[other]

    rows = range(top - top % _TILE_ROWS, bottom, _TILE_ROWS)
    columns = range(left - left % _TILE_COLUMNS, right, _TILE_COLUMNS)
    list(threads.map(draw_tile, product(rows, columns)))
    if staged is not piece.data:
        piece.data.copy_(staged)
