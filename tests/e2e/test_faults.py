"""Signals, dead, hung and slow ranks, and bad gradients."""

import ctypes
import os
import signal
import time

import numpy as np
import pytest
import torch

from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.job import prepare
from megatron_ext.nn.stage import Stage
from megatron_ext.training.persistence import saver
from megatron_ext.training.trainer import Trainer
from tests.harness import (
    GPT,
    ROOT,
    Training,
    argv_of,
    assemble,
    assert_same_run,
    batches,
    command,
    layout,
    on_ranks,
    one_process,
    pieces_of,
    train,
)

ENDLESS = GPT | {"train_iters": 10**6, "lr_decay_style": "constant"}


def rank_process(run, rank):
    return sorted((p for p in run.members() if p.pid != run.pid), key=lambda p: (p.create_time(), p.pid))[rank]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_process_during_an_async_save(tmp_path, number):
    def slow_saves():
        real = saver.write_pieces
        saver.write_pieces = lambda *args: (time.sleep(1), real(*args))[1]

    flags = ENDLESS | layout(tp=2, pp=2, save=tmp_path, save_interval=3, async_save=True)
    run = Training(flags, slow_saves)
    run.until(lambda: any(tmp_path.glob(".iter_*.partial")))
    os.killpg(run.pid, number)
    last = run.wait().values("iteration")[-1]
    assert f"stopped after iteration {last}, on a signal" in run.output
    assert "checksums match" in command("inspect", tmp_path / f"iter_{last:07}")
    assert run.members() == []


def test_one_ranks_signal_stops_all_at_one_iteration(tmp_path):
    run = Training(ENDLESS | layout(pp=2, dp=2, save=tmp_path)).reach(2)
    rank_process(run, 2).send_signal(signal.SIGUSR1)
    last = run.wait().values("iteration")[-1]
    assert [path.name for path in tmp_path.glob("iter_*")] == [f"iter_{last:07}"]


def test_stopping_by_the_clock(tmp_path):
    assert "at --exit-duration-in-mins" in train(ENDLESS | {"exit_duration_in_mins": 0.01}).output
    limit = lambda: os.environ.update(SLURM_JOB_END_TIME=str(time.time() + 2))  # noqa: E731
    assert "before the job's time limit" in train(ENDLESS | {"save": tmp_path}, before=limit).output
    assert list(tmp_path.glob("iter_*"))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_rank_is_named(number, rank):
    run = Training(ENDLESS | layout(tp=2, pp=2, distributed_timeout_minutes=0.1)).reach(8)
    rank_process(run, rank).send_signal(number)
    run.wait(1)
    assert run.output.count("is dead or frozen") == 1, run.output
    assert f"rank {rank} on {os.uname().nodename} is dead or frozen" in run.output
    assert run.members() == []


@pytest.mark.slow
def test_a_rank_that_crashes_prints_its_stack():
    def crash():
        def crashes_here(self, *args):
            ctypes.string_at(0) if self.world.rank == 1 else real(self, *args)

        real, Trainer.update = Trainer.update, crashes_here

    output = train(ENDLESS | layout(dp=2), status=1, before=crash).output
    assert "rank 1 was killed by SIGSEGV" in output and "in crashes_here" in output


@pytest.mark.slow
def test_a_hung_rank_is_told_from_those_that_wait_for_it():
    def hang():
        real = Trainer.update

        def stuck_here(self, *args):
            time.sleep(1000 * (self.world.rank == 1))
            real(self, *args)

        Trainer.update = stuck_here

    output = train(ENDLESS | layout(dp=2, distributed_timeout_minutes=0.1), status=1, before=hang).output
    assert (
        output.index("rank 1 on") < output.index("is stuck") < output.index("stuck_here") < output.index("is waiting")
    )


@pytest.mark.slow
def test_a_rank_that_is_always_slow_is_named():
    def slow_down():
        real = Stage._run_blocks
        Stage._run_blocks = lambda *inputs: (time.sleep(0.08 * torch.distributed.get_rank()), real(*inputs))[1]

    run = train(GPT | layout(dp=2, micro_batch_size=6, train_iters=45), before=slow_down)
    assert [event["ranks"] for event in run.events("slow_rank") if "layers" in event["cause"]] == [[1]]
    assert "warning: slow rank 1 on" in run.output


def spoil(iterations, factor, rank=0):
    """Multiplies the gradient of one weight, on one rank, at the given iterations."""

    def patch():
        real = Trainer.compute_gradients

        def compute(self, rows, samples, iteration, *args):
            hooks = []
            if iterations(iteration, rows) and self.world.rank == rank:
                layer = next(iter(self.stages[0].blocks.values()))
                hooks = [
                    layer.register_forward_pre_hook(
                        lambda m, _: hooks.append(m.input_layernorm.weight.register_hook(lambda g: g * factor))
                    )
                ]
            measures = real(self, rows, samples, iteration, *args)
            for hook in hooks:
                hook.remove()
            return measures

        Trainer.compute_gradients = compute

    return patch


@pytest.mark.mostly_slow
@pytest.mark.parametrize("zero", [0, 1, 3])
def test_a_nan_on_one_rank_of_one_stage_is_skipped_by_all(zero):
    third = lambda iteration, rows: iteration == 3  # noqa: E731
    flags = GPT | {"train_iters": 4, "micro_batch_size": 6}
    run = train(flags | layout(pp=2, dp=2, zero=zero), before=spoil(third, np.nan, rank=3))
    assert [record["iteration"] for record in run.records if record.get("skipped")] == [3]
    assert "iteration 3: update skipped: non-finite gradient" in run.output
    assert_same_run(run, train(flags, before=spoil(third, np.nan)))
    assert run.values("loss")[3] != one_process(flags).values("loss")[3]


def test_replicas_stay_equal_through_a_skip():
    def work(job, trainer):
        skipped = []
        for number, rows in enumerate(batches(job, trainer, 4), 1):
            if (measures := trainer.compute_gradients(rows, 12, number)).finite:
                trainer.update(measures, number, 1e-2, 1e-2)
            skipped.append(not measures.finite)
        return skipped, pieces_of(trainer)

    results = on_ranks(GPT | layout(tp=2, pp=2), work, spoil(lambda iteration, rows: iteration == 2, np.nan, rank=3))
    assert [skipped for skipped, _ in results] == [[False, True, False, False]] * 4
    assert assemble(piece for _, pieces in results for piece in pieces)


def test_lasting_nans_end_the_run():
    run = train(ENDLESS | {"skip_patience": 3}, status=1, before=spoil(lambda iteration, rows: iteration > 2, np.inf))
    assert "the 3 updates up to iteration 5 were all skipped" in run.output


def test_the_guard_rolls_back_steps_over_bad_batches_and_shows_them(tmp_path, corpus):
    flags = GPT | corpus.flags | {"train_iters": 20, "spike_factor": 5, "skip_patience": 3, "save_interval": 5}
    job = prepare(argv_of(flags))
    sampler = Sampler(job.datasets["train"], Position(1234, 12))
    data = [sampler.read(sampler.draw(12), slice(None)) for _ in range(24)]
    bad = lambda iteration, rows: any(np.array_equal(rows.tokens, batch[:, :-1]) for batch in data[11:14])  # noqa: E731

    run = train(flags | {"save": tmp_path / "a"}, before=spoil(bad, 1e4))
    assert [event["iteration"] for event in run.events("skip")] == [12, 13, 14]
    assert [(event["iteration"], event["to_iteration"]) for event in run.events("rollback")] == [(14, 10)]
    assert [record["iteration"] for record in run.records if "loss" in record] == [*range(1, 15), *range(11, 21)]
    assert not any(value > 50 for value in run.values("grad_norm"))
    shown = command("samples", run.metrics, "--iteration", 13)
    assert all(job.tokenizer.decode(sample.tolist()) in shown for sample in data[12])
    command("plot", run.metrics, ROOT / "tests/fixtures/v1/metrics.jsonl", "--output", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    always = spoil(lambda iteration, rows: iteration > 11, 1e4)
    hopeless = train(flags | {"save": tmp_path / "b", "max_rollbacks": 2}, status=1, before=always)
    assert len(hopeless.events("rollback")) == 2
    assert "all 2 rollbacks are used" in hopeless.output
