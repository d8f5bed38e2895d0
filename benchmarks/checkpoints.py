"""What checkpoints cost on 200M parameters: an async save against a blocking one, and the checksums in a load."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks import shapes
from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.start import open_start
from megatron_ext.common import text
from megatron_ext.config.parse import to_argv
from megatron_ext.job import prepare
from megatron_ext.mcore.loading import import_megatron
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.ranks import Ranks

MODEL = shapes.shape(16, 1024, 16, 64, 1024, 1)


def seconds(action: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def measure(folder: str, rounds: int) -> dict[str, list[float]]:
    job, ranks = prepare(to_argv(MODEL | {"save": folder, "keep_checkpoints": 1})), Ranks()
    import_megatron(devices.uses_gpus(job.config))
    from megatron_ext.parallel.world import join
    from megatron_ext.runtime.meeting import connect
    from megatron_ext.training.persistence.restore import restore
    from megatron_ext.training.persistence.saver import Saver
    from megatron_ext.training.trainer import Trainer

    with join(job.config, ranks, devices.select(job.config, ranks), connect(job.config, ranks)) as world:
        trainer, times = Trainer(job.config, world), dict[str, list[float]]()
        progress, savers = restore(trainer, job.start, print).progress, {}
        for name, is_async in (("blocking save", False), ("async save", True)):
            config = replace(job.config, checkpoint=replace(job.config.checkpoint, async_save=is_async))
            savers[name] = Saver(replace(job, config=config), trainer, Reporter(config, False), Folder(folder), "", {})
        for _ in range(rounds):
            for name, saver in savers.items():
                progress.iteration += 1
                times.setdefault(name, []).append(seconds(saver.save, progress))
                saver.wait(required=True)
            start = open_start("", folder)
            assert start.path and start.manifest
            checksums = seconds(manifests.verify, start.path, start.manifest, start.manifest.files)
            times.setdefault("load", []).append(seconds(restore, trainer, start, print))
            times.setdefault("load without checksums", []).append(times["load"][-1] - checksums)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="where to write 5 GB of scratch files [here]")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        times = measure(folder, options.rounds)
    rows = []
    for first, second in (("async save", "blocking save"), ("load", "load without checksums")):
        ratio = statistics.median(a / b for a, b in zip(times[first], times[second], strict=True))
        rows.append(
            [*(f"{name} {statistics.median(times[name]):.2f} s" for name in (first, second)), f"ratio {ratio:.2f}"]
        )
    print(text.table(rows, ""))


if __name__ == "__main__":
    main()
