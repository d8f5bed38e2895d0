"""The wall time in which one rank draws the weights of the 1.3B Llama, on one core and on all."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import shapes
from megatron_ext.architecture import architecture_of
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.config.parse import to_argv
from megatron_ext.job import prepare
from megatron_ext.nn.initialize import draw
from megatron_ext.runtime.ranks import host_cores


def seconds_to_draw(cores: int) -> float:
    config, started = prepare(to_argv(shapes.GPU["llama-1.3b"])).config, time.perf_counter()
    architecture = architecture_of(config)
    with ThreadPoolExecutor(cores) as threads:
        for stored in architecture.all_stored():
            values = torch.empty((1,) * len(stored.index) + stored.weight.shape)
            piece = Piece(stored.key, stored.shape, stored.index + (0,) * len(stored.weight.shape), values)
            draw(piece, stored, architecture, config.model.seed, threads)
    return time.perf_counter() - started


if __name__ == "__main__":
    for count in sorted({1, host_cores()}):
        print(f"cores {count}: {seconds_to_draw(count):.1f} s")
