"""A seed must mean the same run in every release, and a stored position the same samples."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from megatron_ext.architecture import describe
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.schema import Model
from megatron_ext.data import order
from megatron_ext.data.blend import Blend
from megatron_ext.data.token_file import TokenFile
from megatron_ext.nn.initialize import draw
from tests.harness import write_tokens


def test_the_order_of_samples(tmp_path):
    assert TokenFile(write_tokens(tmp_path / "p", [np.arange(10_000)])).fingerprint() == "10ebd3cb95e83cba"
    starts = order.window_starts(np.array([0, 1, 998, 999, 5000]), 16_000, 16, derive_seed(1234, "source"))
    assert starts.tolist() == [8960, 6304, 7040, 13699, 2818]
    assert Blend([5, 3, 2]).take(10) == [0, 1, 0, 2, 0, 1, 0, 1, 0, 2]


def test_the_initial_weights_at_the_corner_of_four_tiles():
    piece = Piece("output_layer.weight", (1000, 1000), (127, 511), torch.empty(2, 2))
    architecture = describe(Model(num_layers=1, untie_embeddings_and_output_weights=True), 0)
    with ThreadPoolExecutor(1) as threads:
        draw(piece, architecture.stored(architecture.output), architecture, 1234, threads)
    assert piece.data.flatten().tolist() == pytest.approx([-0.0038266, -0.01393688, -0.00651352, -0.00833991], abs=1e-8)
