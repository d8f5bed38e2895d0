"""A run on some layout against one process: every tensor's first gradient, and three iterations."""

import math
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks import comparisons
from benchmarks.activations import peak_saved_bytes
from megatron_ext.checkpoint import gradients
from megatron_ext.commands.verify import Tolerances
from megatron_ext.config.schema import Config
from megatron_ext.runtime import device
from megatron_ext.training.loop import Run
from tests.distributed.traffic import counted_destinations, counted_traffic
from tests.harness import Recorded, assemble, assert_same_run, model_of, pieces_of, save_only_first_gradients, train
from tests.once import once

TOLERANCES = {
    "fp32": Tolerances(1e-5, 1e-4, 1e-5),
    "bf16": Tolerances(2e-3, 2e-2, 5e-2),
    "fp16": Tolerances(2e-3, 2e-2, 1e-2),
}
# Only the second update reports on its layers, so that the others take the usual path.
_WATCHED = {"train_iters": 3, "log_interval": 2, "log_layer_norms": True, "log_params_norm": True}
_BY_LAYER = ("grad_norm_by_layer", "weight_norm_by_layer", "update_norm_by_layer")


@dataclass
class Rank:
    config: Config
    stage: int
    # The most that autograd held in the first step, and what the second sent.
    saved_bytes: int = 0
    sent_bytes: float = 0
    destinations: tuple = ()
    # After the last update.
    weights: tuple = ()


@dataclass
class Measured:
    run: Recorded
    gradients: gradients.Gradients
    ranks: list[Rank]

    @property
    def config(self):
        return self.ranks[0].config


def _measure_into(folder):
    iterate, ranks = Run.iterate, {}
    save_only_first_gradients()
    # ZeRO-2 and 3 would hand each buffer back to the system, which only costs time here.
    device.tune_host_allocator = lambda *_: device.set_host_allocator(hand_back=False)

    def measured(run):
        trainer, rank = run.trainer, ranks.setdefault(run.world.rank, Rank(run.config, run.world.place.pp))
        if run.progress.iteration == 0:
            units = [unit for chunk in trainer.stages for unit in chunk.units()]
            rank.saved_bytes = peak_saved_bytes(lambda: iterate(run), units)
        elif run.progress.iteration == 1:
            own = trainer.world.groups.ep.rank()
            with counted_traffic(trainer) as sent, counted_destinations(run.config, own) as destinations:
                iterate(run)
            rank.sent_bytes, rank.destinations = sum(sent), tuple(destinations)
        else:
            iterate(run)
            rank.weights = pieces_of(trainer)
            Path(folder, f"rank-{run.world.rank}").write_bytes(pickle.dumps(rank))

    Run.iterate = measured


def measure(flags, before=None):
    """`before` runs first, to break something."""
    runs = []
    with tempfile.TemporaryDirectory() as folder:

        def watched(flags):
            runs.append(train(flags, before=lambda: (before and before(), _measure_into(folder))).kept())
            return runs[0].records

        outcome = comparisons.outcome_of(flags | _WATCHED, watched)
        ranks = [pickle.loads(path.read_bytes()) for path in Path(folder).iterdir()]
    return Measured(runs[0], outcome.gradients, ranks)


def reference_of(flags):
    """One process in fp32, which takes each batch whole where its size does not change."""
    whole = math.gcd(flags["global_batch_size"], *flags.get("rampup_batch_size", ())[:2])
    flags = model_of(flags) | {"micro_batch_size": whole} | _WATCHED
    return once(["measured", flags], lambda _: measure(flags))


def assert_same(ours, theirs):
    tolerances = TOLERANCES[ours.config.precision.name]
    name, error = gradients.worst_error(ours.gradients, theirs.gradients)
    print(f"gradient {error:.1e}")
    assert error <= tolerances.gradient, f"the gradient of {name} is off by {error:.1e}"
    assert_same_run(ours.run, theirs.run, tolerances.loss, tolerances.grad_norm)
    assert ours.run.values("params_norm") == pytest.approx(theirs.run.values("params_norm"), rel=tolerances.loss / 10)
    for field in _BY_LAYER:
        (found,), (expected,) = ours.run.values(field), theirs.run.values(field)
        assert found == pytest.approx(expected, rel=tolerances.grad_norm), field
    # The ranks hold every element between them, and all copies of one are equal bit for bit.
    assemble(piece for rank in ours.ranks for piece in rank.weights)


def assert_equals_one_process(flags, before=None):
    assert_same(measured := measure(flags, before), reference_of(flags))
    return measured
