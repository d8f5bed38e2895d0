"""W&B with its real client, TensorBoard, and the metrics file."""

import os
import re
import runpy
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ext.common.errors import InputError
from megatron_ext.metrics import dashboards, records
from megatron_ext.planner import hardware
from megatron_ext.training.trainer import Trainer
from tests import wandb_files, wandb_server
from tests.harness import GPT, ROOT, Training, layout, train
from tests.processes import Process

KEY = "0123456789abcdef0123456789abcdef01234567"


def aim_wandb(address, home, **more):
    for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(WANDB_BASE_URL=address, NETRC=str(home / "netrc"), HOME=str(home), **more)
    os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture
def no_server(tmp_path):
    """Sets up a process whose W&B server is a local port that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield partial(aim_wandb, f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path)


@pytest.fixture
def server(tmp_path):
    """The same for a server that answers, and a function that gives its runs."""
    with wandb_server.serve() as (address, runs):
        yield partial(aim_wandb, address, tmp_path), runs


def test_one_run_across_restarts_with_every_metric_of_the_dashboard(tmp_path, no_server):
    def setup():
        no_server()
        hardware.recognize = lambda name: hardware.KNOWN["h100-80gb"]  # a CPU has no peak to give an MFU

    flags = GPT | {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": tmp_path / "m.jsonl"}
    flags |= {"wandb_project": "p", "tensorboard_dir": tmp_path / "tb", "fp16": True, "loss_scale": 64}
    flags |= {"log_layer_norms": True, "log_interval": 5}
    first = train(flags | layout(dp=2, exit_interval=4), before=setup)
    assert first.output.count("W&B is offline, as there is no key") == first.output.count("wandb sync") == 1
    run = train(flags, before=setup)

    ids, config, rows = wandb_files.read(tmp_path / "c")
    assert ids == {(tmp_path / "c/run_id.txt").read_text().strip()}
    assert config["hidden_size"] == 48
    assert [(row["iteration"], row["lm loss"]) for row in rows if "lm loss" in row] == list(
        enumerate(run.values("loss"), 1)
    )
    workspace = runpy.run_path(str(ROOT / "examples/dashboard.py"))["workspace"]("team", "p")
    panels = [panel for section in workspace.sections for panel in section.panels]
    logged = {name for row in rows for name in row}
    assert {name for panel in panels for name in (panel.x, *(panel.y or ()))} <= logged
    patterns = {panel.metric_regex for panel in panels if panel.metric_regex}
    # The tasks' own tests look for their scores.
    assert {pattern for pattern in patterns if not any(re.match(pattern, name) for name in logged)} == {"^task_scores/"}
    assert all(0 < value < 1 for value in run.values("goodput"))

    board = EventAccumulator(str(tmp_path / "tb")).Reload()
    assert [point.value for point in board.Scalars("grad-norm")] == pytest.approx(run.values("grad_norm"))


def test_with_a_key_and_no_network_it_goes_offline_and_keeps_the_key_to_itself(tmp_path, no_server):
    run = train(GPT | {"wandb_project": "p", "save": tmp_path / "c"}, before=lambda: no_server(WANDB_API_KEY=KEY))
    assert "its server cannot be reached" in run.output
    assert len(wandb_files.read(tmp_path / "c")[2]) >= 10
    assert KEY not in run.output
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def crash_at(iteration, rank=0):
    real = Trainer.update

    def update(self, measures, number, *rates):
        return 1 / 0 if (number, self.world.rank) == (iteration, rank) else real(self, measures, number, *rates)

    Trainer.update = update


def curve_on(runs):
    """The iterations of the one run that the server holds, whose own steps must never go back."""
    (rows,) = runs()["rows"].values()
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    return [row["iteration"] for row in rows if "lm loss" in row]


def test_online_through_a_crash_with_the_key_in_a_netrc_that_others_can_read(tmp_path, server):
    aim, runs = server

    def log_in():
        aim()
        (tmp_path / "netrc").write_text(f"machine {os.environ['WANDB_BASE_URL'][7:]} login user password {KEY}\n")
        (tmp_path / "netrc").chmod(0o644)

    flags = GPT | {"wandb_project": "p", "save": tmp_path / "c", "load": tmp_path / "c", "save_interval": 4}
    crashed = train(flags | layout(pp=2), status=1, before=lambda: (log_in(), crash_at(7, rank=1)))
    assert re.search(r"W&B: http://127.0.0.1:\d+/team/p/runs/", crashed.output)
    train(flags, before=log_in)
    assert curve_on(runs)[:6] + curve_on(runs)[-6:] == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9, 10]
    assert list(runs()["exit_codes"].values()) == [[1, 0]]


def test_a_server_that_refuses_the_key_sends_the_run_offline(tmp_path):
    with wandb_server.serve(refuses=True) as (address, _):
        aim = partial(aim_wandb, address, tmp_path, WANDB_API_KEY=KEY)
        run = train(GPT | {"wandb_project": "p", "save": tmp_path / "c"}, before=aim)
    assert "W&B is offline, as it refused the run" in run.output
    assert KEY not in run.output
    assert len(wandb_files.read(tmp_path / "c")[2]) >= 10


@pytest.mark.slow
def test_offline_starts_upload_as_one_run_after_a_crash_and_two_kills(tmp_path, server):
    aim, runs = server
    flags = GPT | {"wandb_project": "p", "save": tmp_path / "c", "load": tmp_path / "c", "save_interval": 4}
    flags |= {"lr_decay_style": "constant"}

    def killed():
        hang = lambda: (aim(), setattr(Trainer, "update", lambda *_: time.sleep(100)))  # noqa: E731
        run = Training(flags | {"train_iters": 20}, hang)
        run.until(lambda: "wandb sync" in run.output)
        for process in [*psutil.Process(run.pid).children(recursive=True), psutil.Process(run.pid)]:
            process.kill()
        run.kill()
        # The client may or may not have written its first block by then.
        os.truncate(max(tmp_path.glob("c/wandb/offline-run-*/*.wandb"), key=os.path.getmtime), wandb_files.HEADER.size)

    train(flags, status=1, before=lambda: (aim(), crash_at(7)))
    killed()
    upload = re.search("`(for .*)`", train(flags, before=aim).output)[1]
    killed()
    assert len(list(tmp_path.glob("c/wandb/offline-run-*"))) == 3
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    Process(lambda: subprocess.call(upload, shell=True, cwd=tmp_path), lambda: aim(WANDB_API_KEY=KEY, PATH=path)).end()
    assert curve_on(runs) == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9, 10]


@pytest.mark.slow
def test_training_outlives_wandbs_service_and_a_full_disk_for_metrics(tmp_path, no_server):
    def kill_the_service_at_iteration_3():
        no_server()
        real = dashboards.Wandb.write

        def write(self, record):
            for child in psutil.Process().children(recursive=True) if record["iteration"] == 3 else ():
                child.kill()
                child.wait()
            real(self, record)

        dashboards.Wandb.write = write

    flags = GPT | {"wandb_project": "p", "save": tmp_path, "metrics_file": "/dev/full"}
    run = train(flags, before=kill_the_service_at_iteration_3)
    assert run.output.count("logging to --metrics-file failed, and training goes on") == 1
    assert "test loss" in run.output
    assert "Traceback" not in run.output


def test_the_metrics_file_after_a_kill_and_a_restart(tmp_path):
    (path := tmp_path / "m.jsonl").write_text('{"iteration": 1, "loss": 3}\n{"iteration": 2, "loss": 2}\n{"iterat')
    file = records.MetricsFile(str(path))
    file.write({"iteration": 2, "loss": float("nan")})
    file.close()
    assert [record["loss"] for record in records.curve(list(records.read(path)))] == [3, None]
    path.write_text("step,loss\n")
    with pytest.raises(InputError, match=r"m\.jsonl:1: not a metrics record"):
        list(records.read(path))


def test_a_branch_is_a_run_of_its_own_and_eval_only_stays_off_the_curves(tmp_path, no_server):
    flags = GPT | {"wandb_project": "p", "tensorboard_dir": tmp_path / "tb", "eval_interval": 2}
    train(flags | {"save": tmp_path / "main", "save_interval": 4}, before=no_server)
    branch = {"branch_from": tmp_path / "main", "ckpt_step": 4, "save": tmp_path / "b", "tensorboard_dir": None}
    train(flags | branch, before=no_server)
    later = {"load": tmp_path / "main", "ckpt_step": 4, "eval_only": True, "wandb_save_dir": tmp_path / "e"}
    train(flags | later | {"eval_iters": 2}, before=no_server)

    ((parent,), _, _), ((own,), config, _) = (wandb_files.read(tmp_path / name) for name in ("main", "b"))
    assert own != parent
    assert config["parent"] == {"run_id": parent, "iteration": 4, "path": str(tmp_path / "main/iter_0000004")}
    names = {name for row in wandb_files.read(tmp_path / "e")[2] for name in row}
    assert "eval-only/lm loss validation" in names and "lm loss validation" not in names
    board = EventAccumulator(str(tmp_path / "tb")).Reload()
    assert [point.step for point in board.Scalars("lm loss validation")] == [2, 4, 6, 8, 10]
