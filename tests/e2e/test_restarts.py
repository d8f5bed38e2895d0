"""Every way to stop saves, and the same command then goes on as if nothing had happened."""

import os
import random
import resource
import shutil
import signal
import sys

import numpy as np
import psutil
import pytest

from megatron_ext.checkpoint.folder import Folder
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.job import prepare
from megatron_ext.training.persistence import saver
from megatron_ext.training.trainer import Trainer
from tests.e2e.test_faults import ENDLESS, spoil
from tests.harness import (
    GPT,
    Training,
    argv_of,
    assert_same_run,
    command,
    layout,
    one_process,
    refusal,
    train,
    write_tokens,
)
from tests.once import once

GUARDED = GPT | {"num_layers": 2, "train_iters": 26, "spike_factor": 5, "skip_patience": 3, "save_interval": 5}
GUARDED |= {"eval_interval": 4, "eval_iters": 2, "keep_checkpoints": 1, "hidden_dropout": 0.1}
# By their place in the data: a skip that holds a save back, a rollback, a skip, and another rollback.
BAD_BATCHES = (9, 12, 13, 14, 17, 22, 23, 24)
# Where a run is interrupted: in these functions, before or after they do their work.
MOMENTS = {
    "step": (Trainer, "compute_gradients"),
    "microbatches, of an evaluation too": (Trainer, "_run_pipeline"),
    "evaluation": (Trainer, "score"),
    "save": (saver, "write_pieces"),
    "committing": (Folder, "commit"),
    "rewinding": (Folder, "rewind"),
    "rollback": (saver.Saver, "amend"),
}


def in_folder(path):
    return {"save": path / "c", "load": path / "c", "metrics_file": path / "m.jsonl"}


def spoil_bad_batches():
    sampler = Sampler(prepare(argv_of(GUARDED)).datasets["train"], Position(1234, 12))
    data = [sampler.read(sampler.draw(12), slice(0, 1))[0, :-1] for _ in range(40)]
    spoil(lambda _, rows: any(np.array_equal(rows.tokens[0], data[number]) for number in BAD_BATCHES), 1e4)()


def interrupt(moment, call, after, number):
    def patch():
        spoil_bad_batches()
        owner, name = MOMENTS[moment]
        real, calls = getattr(owner, name), []

        def interrupted(*args):
            calls.append(None)
            if len(calls) == call and not after:
                os.killpg(0, number)
            result = real(*args)
            if len(calls) == call and after:
                os.killpg(0, number)
            return result

        setattr(owner, name, interrupted)

    return patch


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(6))
def test_stopped_anywhere_and_restarted_a_run_ends_as_the_unbroken_one(tmp_path, seed):
    chance = random.Random(seed)
    flags = GUARDED | layout(dp=1 + seed % 2, zero=1, async_save=seed % 3 == 0)
    unbroken = once(["unbroken", flags], lambda path: train(flags | in_folder(path), before=spoil_bad_batches).kept())
    assert [event["to_iteration"] for event in unbroken.events("rollback")] == [11, 15]
    flags |= in_folder(tmp_path) | {"exit_interval": chance.choice([None, None, 7, 14, 15])}
    for _ in range(6):
        moment = chance.choice(["step", *MOMENTS])
        call = chance.randint(1, 12 if MOMENTS[moment][1] in ("compute_gradients", "_run_pipeline") else 2)
        number = chance.choice([signal.SIGUSR1, signal.SIGUSR1, signal.SIGKILL])
        run = Training(flags, interrupt(moment, call, chance.random() < 0.5, number))
        assert run.end() in (0, -signal.SIGKILL), run.output
        run.kill()
    for _ in range(8):
        if (run := train(flags, before=spoil_bad_batches)).values("test_loss"):
            break
    assert_same_run(run, unbroken, loss=0, norm=0)
    assert run.values("skipped_total") == unbroken.values("skipped_total")
    assert [path.name for path in (tmp_path / "c").glob("iter_???????")] == ["iter_0000026"]


def test_a_stop_in_the_iteration_of_a_rollback_keeps_it(tmp_path):
    flags = GUARDED | in_folder(tmp_path) | {"exit_interval": 15}
    assert "stopped after iteration 11" in train(flags, before=spoil_bad_batches).output
    run = train(flags, before=spoil_bad_batches)
    assert [event["rollbacks"] for event in run.events("rollback")] == [1]
    assert run.values("skipped_total")[-1] == 5


def test_the_step_of_a_pretrained_checkpoint_does_not_rewind_the_run(tmp_path):
    train(GPT | {"train_iters": 4, "save": tmp_path / "p", "save_interval": 2})
    flags = GPT | {"pretrained_checkpoint": tmp_path / "p", "ckpt_step": 2}
    for _ in range(3):
        run = train(flags | in_folder(tmp_path) | {"save_interval": 2, "exit_interval": 4})
    assert [event["iteration"] for event in run.events("start")] == [1, 5, 9]
    assert_same_run(run, train(flags), loss=0, norm=0)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("SIGUSR2", layout(dp=2)), ("SIGHUP", {}), ("SIGXCPU", layout(dp=2, exit_signal="SIGXCPU"))],
)
def test_other_signals_save_and_stop(tmp_path, name, flags):
    heed_hang_up = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    run = Training(ENDLESS | flags | {"save": tmp_path}, heed_hang_up).reach(2)
    os.kill(run.pid, signal.Signals[name])
    assert (tmp_path / f"iter_{run.wait().values('iteration')[-1]:07}").exists()


def test_under_nohup_a_hang_up_stays_ignored():
    run = Training(ENDLESS | layout(dp=2), lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)).reach(2)
    os.killpg(run.pid, signal.SIGHUP)
    run.reach(run.values("iteration")[-1] + 10).kill()
    assert "stopped" not in run.output


def test_a_signal_cuts_a_long_evaluation_short(tmp_path):
    run = Training(ENDLESS | layout(pp=2, save=tmp_path, eval_interval=2, eval_iters=10**6)).reach(2)
    os.kill(run.pid, signal.SIGUSR1)
    assert "stopped after iteration 2, on a signal" in run.wait().output
    assert (run.values("valid_loss"), (tmp_path / "iter_0000002").exists()) == ([], True)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_token_file_that_is_replaced_ends_the_run_after_a_save(tmp_path, split):
    own = {"train": np.arange(5000) * 7 % 200, "valid": np.arange(5000) * 3 % 200}
    tokens = own[split]
    paths = {f"{name}_data_path": write_tokens(tmp_path / name, [own[name]]) for name in own}
    flags = GPT | paths | {"mock_data": None, "eval_interval": 4}

    def replace_after_iteration_3():
        real = Trainer.update

        def update(self, measures, number, *rates):
            if number == 3 and self.world.is_rank_zero:
                write_tokens(tmp_path / split, [tokens[::-1]])
            real(self, measures, number, *rates)

        Trainer.update = update

    # The middle stage reads nothing, and must still hear of it.
    parallel = layout(pp=3, decoder_first_pipeline_num_layers=2) | in_folder(tmp_path)
    run = train(flags | parallel, status=2, before=replace_after_iteration_3)
    assert run.output.count(f"{split}.bin has changed while it was being read") == 1
    assert (tmp_path / f"c/iter_{run.values('iteration')[-1]:07}").exists()
    write_tokens(tmp_path / split, [tokens])
    assert_same_run(train(flags | parallel), one_process(flags))


def close_the_reader_of_stdout():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115


@pytest.mark.parametrize("close", [close_the_reader_of_stdout, lambda: setattr(sys, "stdout", None)])
def test_without_stdout_a_run_goes_on_and_its_error_is_on_stderr(close):
    assert len(train(GPT, before=close).values("loss")) == 10
    assert "were all skipped" in train(GPT | {"lr": 1e30, "skip_patience": 2}, status=1, before=close).output


def test_a_disk_that_is_full_at_the_start_gets_one_line(tmp_path):
    def fill_disk():
        reader, writer = os.pipe()
        if os.fork() == 0:  # the limit is on files, so the output goes through a process that has none
            os.close(writer)
            shutil.copyfileobj(open(reader), sys.stdout, 1)  # noqa: SIM115
            os._exit(0)
        os.dup2(writer, 2)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    run = train(GPT | {"save": tmp_path}, status=1, before=fill_disk)
    psutil.wait_procs(run.members(), timeout=10)
    assert run.output == f"error: {tmp_path}: File too large\n"


@pytest.fixture
def stopped(tmp_path):
    flags = GPT | in_folder(tmp_path)
    train(flags | {"save_interval": 2, "exit_interval": 6, "keep_checkpoints": 3})
    return flags


def test_a_tracker_with_a_name_and_a_checkpoint_without_its_zeros(stopped):
    folder, tracker = stopped["save"], stopped["save"] / "latest_checkpointed_iteration.txt"
    tracker.write_text("iter_0000002\r\n")
    assert prepare(argv_of(stopped)).start.path.name == "iter_0000002"
    tracker.write_text("latest")
    assert any("says 'latest', which is no checkpoint here" in note.text for note in prepare(argv_of(stopped)).notes)
    (folder / "iter_0000006").rename(folder / "iter_7")
    assert "iter_7 holds iteration 6; rename it to iter_0000006" in refusal(stopped)
    (folder / "iter_7").rename(folder / "iter_6")
    tracker.write_text("6")
    assert "iter_6  " in command("inspect", folder)
    assert_same_run(train(stopped | {"keep_checkpoints": 1}), one_process(GPT))
    assert [path.name for path in folder.glob("iter_*")] == ["iter_0000010"]


def test_a_schedule_that_counts_another_way_gets_one_error(stopped):
    flags = stopped | {
        "train_iters": None,
        "lr": None,
        "train_samples": 240,
        "use_checkpoint_opt_param_scheduler": True,
    }
    assert refusal(flags).startswith("--use-checkpoint-opt_param-scheduler: the schedule of")
