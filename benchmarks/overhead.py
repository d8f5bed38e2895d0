"""What all logging and guards cost together: W&B, TensorBoard, the metrics file, the log, the guard and the watchdog.

The difference between two runs would drown in a shared machine's noise. So one run counts the processor time of
everything that is not the model or the update: the rest of the loop, all other threads, and W&B's own process.
"""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import psutil
import torch

from benchmarks import shapes
from megatron_ext.config.parse import to_argv
from megatron_ext.faults.watchdog import Watchdog
from megatron_ext.job import prepare
from megatron_ext.mcore.loading import import_megatron
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.ranks import Ranks

# A step about as short as a real one on GPUs.
MODEL = shapes.shape(4, 256, 4, 128, 2048, 6) | {"spike_factor": 100, "log_interval": 1, "distributed_backend": "gloo"}
STEPS = 60


def processor_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def measure(folder: str) -> tuple[float, float]:
    logs = {
        "metrics_file": f"{folder}/m.jsonl",
        "tensorboard_dir": folder,
        "wandb_project": "p",
        "wandb_save_dir": folder,
    }
    job, ranks, model_seconds = prepare(to_argv(MODEL | logs)), Ranks(), [0.0]
    import_megatron(on_gpu=False)
    from megatron_ext.parallel.world import join
    from megatron_ext.runtime.meeting import connect
    from megatron_ext.training.loop import Run

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.thread_time()
            result = function(*arguments)
            model_seconds[0] += time.thread_time() - started
            return result

        return call

    store, reporter = connect(job.config, ranks), Reporter(job.config, is_rank_zero=True)
    watchdog = Watchdog(store, ranks, 600)
    with join(job.config, ranks, devices.HOST, store) as world:
        run = Run(job, world, reporter, heartbeat=watchdog.tick)
        run.start()
        run.iterate()
        for name in ("compute_gradients", "update"):
            setattr(run.trainer, name, counted(getattr(run.trainer, name)))
        before = processor_seconds()
        for _ in range(STEPS):
            run.iterate()
        rest = processor_seconds() - before - model_seconds[0]
    watchdog.stop()
    reporter.close()
    return model_seconds[0] / STEPS, rest / STEPS


def main() -> None:
    os.environ["WANDB_MODE"] = "offline"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log, redirect_stdout(log):
        model, rest = measure(folder)
    print(f"model and update {model * 1000:.0f} ms a step; all else {rest * 1000:.1f} ms, which is {rest / model:.2%}")


if __name__ == "__main__":
    main()
