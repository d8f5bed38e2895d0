"""How a step's time and memory grow with microbatches, layers and ranks."""

import multiprocessing
import statistics
import time
from typing import Any

import torch

from benchmarks import contenders, shapes
from benchmarks.speed import step_memory
from benchmarks.turns import Contender, race, ratio
from megatron_ext.common import text
from megatron_ext.config.parse import to_argv
from megatron_ext.job import prepare
from megatron_ext.mcore.loading import import_megatron
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.ranks import Ranks

BASE = shapes.shape(2, 256, 4, 128, 128, 2, 8) | {"compile": False}
SMALL = shapes.shape(4, 256, 4, 128, 1024, 2) | {
    "distributed_backend": "gloo",
    "tensor_model_parallel_size": 2,
    "zero_stage": 0,
}


def growth() -> None:
    variants = {
        "as it is": {},
        "10 times the microbatches": {"global_batch_size": 80},
        "10 times the layers": {"num_layers": 20},
    }
    field = {name: Contender(contenders.ours, BASE | change) for name, change in variants.items()}
    speeds, memory = race(field, 7, step_memory)
    seconds = {name: [field[name].flags["global_batch_size"] / speed for speed in speeds[name]] for name in field}
    rows = [
        [name, ratio(seconds[name], seconds["as it is"]), f"{memory[name] / memory['as it is']:.2f}"] for name in field
    ]
    print(text.table([["", "step time", "memory in a step"], *rows[1:]], ""), end="\n\n", flush=True)


def _rank_zero(size: int, pipe: Any) -> None:
    """Rank 0 of `size`, among ranks that PyTorch's fake process group only pretends are there."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from megatron_ext.parallel.world import World, join
    from megatron_ext.training.loop import Run

    torch.set_num_threads(1)
    # Fake ranks send nothing that could be unpickled.
    World.gather = lambda self, value: [value] * self.size  # type: ignore[method-assign]
    started = time.perf_counter()
    job = prepare(to_argv(SMALL | {"global_batch_size": 4 * size}), size)
    with join(job.config, Ranks(size=size), devices.HOST, FakeStore(), backend="fake") as world:
        run = Run(job, world, Reporter(job.config, is_rank_zero=False))
        run.start()
        times = [time.perf_counter() - started]
        for _ in range(10):
            started = time.perf_counter()
            run.iterate()
            times.append(time.perf_counter() - started)
    pipe.send((times[0], statistics.mean(times[2:])))


def ranks() -> None:
    started = time.perf_counter()
    import_megatron(on_gpu=False)
    import megatron_ext.training.loop  # noqa: F401

    imports, times = time.perf_counter() - started, dict[int, list[tuple[float, float]]]()
    for size in (8, 1024) * 5:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=_rank_zero, args=(size, theirs))
        process.start()
        theirs.close()
        times.setdefault(size, []).append(ours.recv())
        process.join()
    rows = [["rank 0", "of 8", "of 1,024", "ratio"]]
    for name, column, shared in (("start-up", 0, imports), ("start-up after imports", 0, 0), ("step", 1, 0)):
        few, many = ([shared + pair[column] for pair in pairs] for pairs in times.values())
        rows.append([name, f"{statistics.median(few):.3f} s", f"{statistics.median(many):.3f} s", ratio(many, few)])
    print(text.table(rows, ""), end="\n\n", flush=True)


if __name__ == "__main__":
    ranks()
    growth()
