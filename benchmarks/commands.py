"""Runs the real commands, as a user would, and reads what they recorded."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.shapes import Flags
from megatron_ext.config.parse import to_argv
from megatron_ext.metrics import records


def python(*argv: object) -> str:
    done = subprocess.run([sys.executable, *map(str, argv)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(
            f"{argv[:3]} ended with status {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-4000:]}"
        )
    return done.stdout


def train(flags: Flags, before: str = "") -> list[records.Record]:
    """`before` is Python that runs first in the same process."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        program = f"{before}\nimport sys, megatron_ext.__main__ as m\nsys.exit(m.main())"
        python("-c", program, "train", *to_argv(flags | {"metrics_file": metrics}))
        return list(records.read(metrics))


def values(run: list[records.Record], field: str) -> list[float]:
    return [record[field] for record in records.curve(run, field)]
