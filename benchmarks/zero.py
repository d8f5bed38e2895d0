"""Each ZeRO stage's memory as the operating system sees it: 150M parameters on 4 CPU ranks, start-up included."""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import commands, shapes
from megatron_ext.common import text
from megatron_ext.config.parse import to_argv
from megatron_ext.metrics import records

RANKS = 4
MODEL = shapes.shape(12, 1024, 16, 64, 4096, 1, 2 * RANKS)
IDLE = shapes.shape(1, 16, 1, 8, 16, 1, RANKS)

# Each rank is a fresh process, so that none shares pages with a parent. It reports its own high-water mark.
_RANK = """
import os, pathlib, resource, sys
from megatron_ext.__main__ import main
status = main(["train", *sys.argv[2:]])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
pathlib.Path(sys.argv[1], "peak" + os.environ["RANK"]).write_text(str(peak))
sys.exit(status)
"""


def measure(flags: shapes.Flags) -> tuple[list[int], list[records.Record]]:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        argv = to_argv(flags | {"train_iters": 4, "distributed_backend": "gloo", "metrics_file": metrics})
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--no-python"]
        program = [sys.executable, "-c", _RANK, folder, *argv]
        commands.python(*launcher, "--nproc-per-node", RANKS, *program)
        return [int(Path(folder, f"peak{rank}").read_text()) for rank in range(RANKS)], list(records.read(metrics))


def main() -> None:
    idle = max(measure(IDLE)[0])
    rows: list[list[object]] = [
        ["stage", "peak of each rank, MiB", "above idle", "over stage 0", "state_bytes", "step"]
    ]
    above: list[int] = []
    for stage in range(4):
        peaks, run = measure(MODEL | {"zero_stage": stage, "overlap_grad_reduce": True})
        above.append(max(peaks) - idle)
        seconds = statistics.median(commands.values(run, "step_time_s")[1:])
        each, state = " ".join(str(peak >> 20) for peak in peaks), commands.values(run, "state_bytes")[-1]
        rows.append(
            [stage, each, text.size(above[-1]), f"{above[-1] / above[0]:.2f}", text.size(state), f"{seconds:.1f} s"]
        )
    print(f"An idle rank, which trains a model of no size, peaks at {text.size(idle)}.\n{text.table(rows, '')}")


if __name__ == "__main__":
    main()
