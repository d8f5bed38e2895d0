"""Some releases of megatron-core import Triton unasked, and PyTorch's builds for CPUs come without it."""

import subprocess
import sys

import pytest

from tests.harness import GPT, MEGATRON, ROOT, Recorded, argv_of, assert_same_run, layout, one_process

SCRIPT = """
import sys
from importlib.machinery import PathFinder

find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name == "triton" else find_spec(name, *more)
from megatron_ext.__main__ import main

status = main(sys.argv[1:])
sys.exit(status or "triton" in sys.modules)
"""


@pytest.mark.slow
def test_a_cpu_trains_all_the_same(tmp_path):
    flags = GPT | MEGATRON | layout(tp=2, sp=True, metrics_file=tmp_path / "m")
    subprocess.run([sys.executable, "-c", SCRIPT, "train", *argv_of(flags)], cwd=ROOT, check=True)
    assert_same_run(Recorded(tmp_path / "m"), one_process(GPT))
