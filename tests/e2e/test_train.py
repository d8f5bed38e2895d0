"""The trainer as a user meets it."""

import os
import pty
import re
import socket
import subprocess
import sys
import termios
from statistics import mean

import pytest

from megatron_ext.checkpoint import gradients
from megatron_ext.training.trainer import Trainer
from tests.distributed.comparison import measure, reference_of
from tests.harness import (
    GPT,
    LLAMA,
    ROOT,
    Recorded,
    argv_of,
    assert_same_run,
    command,
    layout,
    one_process,
    train,
    write_tokens,
)
from tests.processes import Process


def test_what_a_log_file_and_the_metrics_hold():
    run = train(GPT | layout(pp=2, vpp=2, dp=2, log_interval=4, eval_interval=6, log_throughput=True))
    for expected in (
        "123,504 parameters",
        "PyTorch layers, eager blocks, chunked loss, fused AdamW",
        "12 samples = 3 per microbatch × 2 microbatches × DP 2",
        "0-1    embedding, 1, 3",
        "2-3    2, 4, loss",
    ):
        assert run.output.count(expected) == 1, run.output
    assert re.findall(r"iteration (\d+)/10 \| loss .* TFLOP/s", run.output) == ["4", "8", "10"]
    assert not re.search(r"\r|\x1b|Warning", run.output)
    steps = [record for record in run.records if "loss" in record]
    means = [mean(r["loss"] for r in steps[start : start + 4]) for start in (0, 4, 8)]
    assert list(map(float, re.findall(r"\| loss (\S+)", run.output))) == pytest.approx(means, abs=1e-4)
    assert [(r["iteration"], r["consumed_samples"]) for r in steps] == [(i, 12 * i) for i in range(1, 11)]
    assert all(r["tokens_per_s"] * r["step_time_s"] == pytest.approx(144) and r["state_bytes"] > 0 for r in steps)
    assert [r["iteration"] for r in run.records if "valid_loss" in r] == [6, 10]
    assert [r["iteration"] for r in run.records if "test_loss" in r] == [10]


def test_a_terminal_gets_a_progress_bar():
    reader, terminal = pty.openpty()

    def on_terminal():
        termios.tcsetwinsize(terminal, (24, 100))
        os.dup2(terminal, 1)

    command("train", *argv_of(GPT | {"train_iters": 3}), before=on_terminal)
    os.close(terminal)
    shown = b""
    while b"3/3" not in shown:
        shown += os.read(reader, 2**16)
    assert re.search(r"100% \|█+\| 3/3, 00:00 left, loss \d\.\d+, [\d,]+ tokens/s", shown.decode())


@pytest.mark.slow
def test_a_model_learns_real_text(corpus):
    flags = LLAMA | corpus.flags | {"seq_length": 32, "train_iters": 200, "lr": 1e-2, "eval_interval": 5}
    losses = train(flags | {"micro_batch_size": 12, "init_method_std": 0.02}).values("valid_loss")
    assert losses[-1] < losses[0] - 0.5


def test_separate_paths_and_no_evaluation(corpus, tmp_path):
    valid = write_tokens(tmp_path / "valid", [range(200)])
    flags = GPT | corpus.flags | {"data_path": None, "split": None, "train_data_path": corpus.prefix, "train_iters": 2}
    run = train(flags | {"valid_data_path": valid})
    assert (len(run.values("valid_loss")), run.values("test_loss")) == (1, [])
    assert train(flags | {"valid_data_path": valid, "eval_iters": 0}).values("valid_loss") == []


@pytest.mark.parametrize("change", [{"apply_layernorm_1p": True}, {"deterministic_mode": True}, {"num_workers": 0}])
def test_the_flag_leaves_the_result(change):
    ours, theirs = measure(GPT | change), reference_of(GPT)
    assert gradients.worst_error(ours.gradients, theirs.gradients)[1] < 1e-5
    assert_same_run(ours.run, theirs.run)


def test_fp16_finds_its_loss_scale_and_those_skips_do_not_end_the_run():
    flags = {"fp16": True, "initial_loss_scale": 2**24, "hysteresis": 1, "train_iters": 12, "skip_patience": 2}
    run = train(GPT | flags)
    skipped = [record["iteration"] for record in run.records if record.get("skipped")]
    assert 2 < len(skipped) < 10
    assert skipped[:3] == [1, 2, 3]
    # Each overflow halves it, and nothing else moves it.
    halvings = [sum(one <= iteration for one in skipped) for iteration in range(1, 13)]
    assert run.values("loss_scale") == [2 ** (24 - count) for count in halvings]


@pytest.mark.parametrize("culprit", [0, 3])
def test_when_one_rank_fails_all_stop_and_the_cause_is_printed_once(culprit):
    def fail():
        real = Trainer.update
        Trainer.update = lambda self, *args: 1 / 0 if self.world.rank == culprit else real(self, *args)

    run = train(GPT | layout(tp=2, pp=2), status=1, before=fail)
    assert run.output.count("error:") == run.output.count("Traceback") == run.output.count("ZeroDivisionError") == 1
    assert f"rank {culprit} on" in run.output
    assert run.members() == []


@pytest.mark.slow
def test_under_torchrun_on_two_nodes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    flags = GPT | {"tensor_model_parallel_size": 2, "metrics_file": tmp_path / "m.jsonl"}

    def node(rank):
        argv = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--node-rank", str(rank), *meeting]
        argv += [str(ROOT / "pretrain_gpt.py"), *argv_of(flags)]
        return Process(lambda: subprocess.call(argv))

    for process in [node(0), node(1)]:
        process.wait()
    assert_same_run(Recorded(tmp_path / "m.jsonl"), one_process(GPT))
