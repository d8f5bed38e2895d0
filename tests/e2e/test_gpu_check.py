"""The script of `make gpu-check`, rehearsed on a CPU."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.harness import ROOT


def gpu_check(report, *argv):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--report", report, *argv]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done, [json.loads(line) for line in report.read_text().splitlines()]


@pytest.mark.slow
def test_a_step_runs_by_name_and_its_figures_are_in_the_report(tmp_path):
    done, (result,) = gpu_check(tmp_path / "report.jsonl", "learns")
    assert (done.returncode, result["step"], result["status"]) == (0, "learns", "ok"), done.stdout
    assert result["figures"]["valid_loss"] < result["figures"]["entropy_of_bytes"] < result["figures"]["first_loss"]


@pytest.mark.slow
def test_a_step_is_stopped_at_its_deadline_and_the_rest_are_named(tmp_path):
    done, results = gpu_check(tmp_path / "report.jsonl", "speed-tiny", "fp32", "--minutes", "0.02")
    assert [result["status"] for result in results] == ["timed out", "not run"]
    assert done.returncode == 1
    assert "ARGS='speed-tiny fp32'" in done.stdout
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not any("speed-tiny" in command for command in commands)
