"""What a user runs on real GPUs: the comparisons of `make gpu-check`, and those of `slurm/selftest.sbatch`."""

import json

import pytest

from benchmarks import commands, comparisons
from tests.dry_run.fresh import python
from tests.dry_run.models import BF16, EXPERTS, LLAMA
from tests.dry_run.rehearsal import rehearse
from tests.emulated import cpu, faults
from tests.harness import argv_of, command, layout, train
from tests.processes import Process

STEPS = comparisons.OURS | comparisons.UNDER_TE


def take(name, fault=None, status=0):
    """With its runs forked, and uncompiled. `make gpu-check DEVICE=emulated` takes all as they are, in far longer."""

    def forked(flags):
        on_cpu = flags.get("distributed_backend") == "gloo"
        return cpu.train(flags) if on_cpu else train(flags | {"compile": False}, before=fault).records

    def step():
        commands.train = forked
        print(STEPS[name]())

    return Process(step).wait(status).output


@pytest.mark.parametrize("name", STEPS)
def test_each_comparison_of_gpu_check_passes(name):
    print(output := take(name))
    assert "_error" in output


@pytest.mark.parametrize("name", ["fp32", "bf16-llama"])
def test_gpu_check_finds_a_wrong_attention_scale(name):
    assert "RuntimeError: the gradient of" in take(name, faults.ATTENTION_SCALE, status=1)


def test_the_script_takes_a_comparison_and_reports_its_figures(tmp_path):
    python("-m", "benchmarks.gpu_check", "te-fp8-matmuls", "--report", tmp_path / "report.jsonl")
    result = json.loads((tmp_path / "report.jsonl").read_text())
    assert result["status"] == "ok" and 0 < result["figures"]["weight_gradient_error"] < 2e-3


def selftest(flags, folder, fault=None, status=0):
    """The script's steps, with --nproc in the place of srun. tests/e2e/test_slurm.py runs the script itself."""
    command("verify", *argv_of(flags | {"nproc": None}), "--world-size", 2, "--write", folder)
    cpu.train({"config": folder / "reference.yaml", "metrics_file": folder / "reference.jsonl"})
    for name, more in (("layout", {"exit_interval": 3}), ("layout", {}), ("layout-fp32", {})):
        rehearse({"config": folder / f"{name}.yaml", "nproc": 2} | more, fault, has_values=True)
    return command("verify", "--compare", folder, status=status)


def test_the_selftest_passes_for_experts_in_bf16(tmp_path):
    print(output := selftest(EXPERTS | BF16 | layout(dp=2, ep=2, zero=1), tmp_path))
    assert "equals one process in fp32" in output and "equals one process in bf16" in output


def test_the_selftest_finds_a_wrong_attention_scale(tmp_path):
    output = selftest(LLAMA | BF16 | layout(tp=2), tmp_path, faults.ATTENTION_SCALE, status=1)
    assert "mismatch in" in output and "the gradient of self_attention." in output
