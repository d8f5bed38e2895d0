"""A run on the emulated GPU, against one CPU process in fp32.

A new feature joins through the factors of `test_cover.py`, or else by passing its flags to `assert_equals_cpu`.
"""

import functools
import json
import tempfile
from pathlib import Path

import pytest

from benchmarks import comparisons
from benchmarks.comparisons import Outcome
from megatron_ext.architecture import architecture_of
from megatron_ext.checkpoint import gradients
from megatron_ext.commands.verify import TOLERANCES
from megatron_ext.config import schema
from megatron_ext.job import prepare
from megatron_ext.training.persistence import gradients as saving
from tests.dry_run.checks import assert_sound
from tests.dry_run.rehearsal import rehearse
from tests.emulated import cpu
from tests.harness import Recorded, argv_of

# Closer than a real GPU is held to: here no matmul is in TF32, and every sum in fp32 is a CPU's.
_TOLERANCES = TOLERANCES | {"fp32": TOLERANCES["fp32"]._replace(grad_norm=1e-5, gradient=1e-5)}
# What the reference leaves out.
_HOW_IT_RUNS = schema.names_in(schema.Parallel, schema.Memory, schema.Kernels, schema.Precision, schema.Checkpoint)


def _outcome(flags, train):
    with tempfile.TemporaryDirectory() as folder:
        saved = {"save": folder, "save_wgrads_interval": 1, "metrics_file": Path(folder, "metrics.jsonl")}
        train(flags | saved)
        architecture = architecture_of(prepare(argv_of(flags)).config)
        first = gradients.read(gradients.folder_of(folder, 1), architecture)
        return Outcome(Recorded(saved["metrics_file"]).records, first)


def on_gpu(flags, before=None):
    """It must also pass the dry run's checks. `before` runs first, to break something."""

    def save_only_first_gradients():
        """Saving waits for the device, and the later steps' waits are counted."""
        save = saving.save_if_due
        saving.save_if_due = lambda trainer, iteration, *rest: iteration == 1 and save(trainer, iteration, *rest)
        if before:
            before()

    def train(flags):
        ranks = rehearse(flags, save_only_first_gradients, has_values=True)
        if flags["train_iters"] > 1:  # the checks are of the later steps
            assert_sound(ranks)

    return _outcome(flags, train)


def on_cpu(flags):
    """Each is made once."""
    return _on_cpu(json.dumps(flags, sort_keys=True, default=str))


@functools.cache
def _on_cpu(flags):
    return _outcome(json.loads(flags), cpu.train)


def model_of(flags):
    return {name: value for name, value in flags.items() if name not in _HOW_IT_RUNS}


def assert_equals_cpu(flags, before=None):
    """Raises `RuntimeError` with the first thing that differs. With `pytest -rP` it shows the errors."""
    run, reference = on_gpu(flags, before), on_cpu(model_of(flags))
    config = prepare(argv_of(flags)).config
    if config.precision.fp8_format:
        figures = comparisons.compare_fp8(run, on_cpu(model_of(flags) | comparisons.FP8), reference)
        loss = comparisons.FP8_LOSS_TOLERANCE
    else:
        tolerances = _TOLERANCES[config.precision.name]
        figures, loss = comparisons.compare(run, reference, tolerances), tolerances.loss
    print(config.precision.fp8_format or config.precision.name, *(f"{n} {x:.1e}" for n, x in figures.items()))
    ours, theirs = ([r["valid_loss"] for r in one.records if "valid_loss" in r] for one in (run, reference))
    assert ours == pytest.approx(theirs, rel=loss)
