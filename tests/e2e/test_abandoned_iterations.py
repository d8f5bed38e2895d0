"""After a rewind or a rollback, no reader of the records takes the abandoned iterations for the run's."""

import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ext.commands import api
from megatron_ext.config import schema
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.job import prepare
from megatron_ext.metrics import records
from megatron_ext.metrics.console import Console
from megatron_ext.metrics.curves import Curves
from megatron_ext.metrics.dashboards import TensorBoard
from tests.harness import GPT, OTHER_TOKENIZER, argv_of, command, data_command, train
from tests.processes import Process


def legend(metrics):
    command("plot", metrics, "--output", metrics.with_suffix(".svg"), "--panels", "validation")
    found = re.findall(r"<!-- ([\d.]+) +(m.*?) -->", metrics.with_suffix(".svg").read_text())
    return {name: float(value) for value, name in found}


def last_validation(run):
    return [record["valid_loss"] for record in run.records if "valid_loss" in record][-1]


def test_a_rewind_and_two_branches_in_one_file(tmp_path):
    metrics = tmp_path / "m.jsonl"
    flags = GPT | {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": metrics}
    flags |= {"save_interval": 2, "eval_interval": 2, "lr_decay_style": "constant", "train_iters": 8}
    train(flags)
    rewound = train(flags | {"ckpt_step": 2, "train_iters": 4, "lr": 1e-5})
    last = last_validation(rewound)
    assert legend(metrics) == {"m": pytest.approx(last, abs=5e-4)}
    assert Curves(metrics, ["loss"]).curve("loss")[0].tolist() == [1, 2, 3, 4]
    assert (len(rewound.values("loss")), rewound.values("valid_loss")[1:]) == (4, [last])

    shared, expected = tmp_path / "branches/m.jsonl", {}
    for number, length in ((1, 4), (2, 3)):
        branch = {"branch_from": tmp_path / "c", "ckpt_step": 2, "save": tmp_path / f"b{number}", "load": None}
        run = train(flags | branch | {"train_iters": length, "metrics_file": shared})
        expected[f"m, run {number} (a branch from iteration 2)"] = last_validation(run)
    assert legend(shared) == pytest.approx(expected, abs=5e-4)


def step(iteration, loss):
    speed = {"grad_norm": 1, "lr": 1, "step_time_s": 1, "tokens_per_s": 1, "skipped_total": 0}
    return {"iteration": iteration, "loss": loss} | speed


START = {"iteration": 1, "event": "start", "last_iteration": 9, "run_id": "a"}
# It is stopped before it has come as far as it once was.
ROLLED_BACK = [START, step(1, 3), step(2, 50), {"iteration": 2, "valid_loss": 60}, step(3, 70)]
ROLLED_BACK += [{"iteration": 3, "event": "rollback", "to_iteration": 1}, step(2, 1)]


def write(path, run):
    file = records.MetricsFile(str(path))
    for record in run:
        file.write(record)
    file.close()
    return path


def test_a_rollback_in_the_plot_the_log_and_the_python_api(tmp_path, monkeypatch, capsys):
    curves = Curves(write(tmp_path / "m.jsonl", ROLLED_BACK), ["loss"])
    assert (curves.curve("loss")[1].tolist(), curves.rollbacks, curves.evaluations) == ([3, 1], [1], {})

    console = Console(schema.Logging(log_interval=4), False)
    for record in [*ROLLED_BACK, step(3, 2), step(4, 2)]:
        console.write(record)
    assert "iteration 4/9 | loss 2.0000" in capsys.readouterr().out

    monkeypatch.setattr(api, "_run", lambda argv: write(argv[-1], ROLLED_BACK) and (0, ""))
    returned = api.train()
    assert [record.get("event") or record["loss"] for record in returned] == ["start", 3, "rollback", 1]


def test_a_rollback_in_tensorboard(tmp_path):
    def log():
        board = TensorBoard(str(tmp_path), 1)
        for record in ROLLED_BACK:
            board.write(record)
        board.close()

    Process(log).wait()
    assert [point.value for point in EventAccumulator(str(tmp_path)).Reload().Scalars("lm loss")] == [3, 1]


def test_two_runs_that_write_to_one_file_at_once_stay_apart(tmp_path):
    main, branch = (records.MetricsFile(str(tmp_path / "m.jsonl")) for _ in range(2))
    main.write(START | {"iteration": 7})
    branch.write(START | {"iteration": 3, "run_id": "b"})
    for number in range(2):
        main.write(step(7 + number, 1))
        branch.write(step(3 + number, 2))
    main.close(), branch.close()
    found = {run: Curves(tmp_path / "m.jsonl", ["loss"], run=run).curve("loss")[0].tolist() for run in "ab"}
    assert found == {"a": [7, 8], "b": [3, 4]}


def test_samples_marks_special_tokens_and_abandoned_skips(corpus, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"text": "a </s> b"}\n' * 9)
    tokenizer = shutil.copy(corpus.tokenizer, tmp_path)
    data_command("preprocess", "--input", tmp_path, "--tokenizer-model", tokenizer, "--output-prefix", tmp_path / "p")
    flags = GPT | corpus.flags | {"data_path": tmp_path / "p_text_document", "split": "1,0,0", "seq_length": 24}
    job = prepare(argv_of(flags))
    sampler = Sampler(job.datasets["train"], Position(1, 24))
    skip = {"iteration": 2, "event": "skip", "reason": "why", "samples": list(sampler.describe(sampler.draw(1)))}
    metrics = write(tmp_path / "m.log", [START, skip, ROLLED_BACK[-2], skip])
    shown = command("samples", metrics)
    assert re.findall("=== .*", shown) == [
        "=== iteration 2 (undone by a later rollback or restart): why",
        "=== iteration 2: why",
    ]
    assert "⟦</s>⟧a </s> b⟦</s>⟧" in shown
    shutil.copy(OTHER_TOKENIZER, tokenizer)
    assert "has moved or changed; give the run's --save as --load" in command("samples", metrics, status=2)
