"""torch, megatron-core and Transformer Engine are imported once, here. Each rank is then a fork of this process."""

import os

import pytest

from tests.dry_run.emulated_gpu import build
from tests.forks import allow_forks, hash_the_compilers

if os.environ.get("LD_PRELOAD") != str(build.LIBRARY):
    pytest.exit("these tests need the emulated GPU; run them with `make gpu-emulated`", 2)

allow_forks()
pytest.register_assert_rewrite("tests.dry_run.checks", "tests.harness", "tests.emulated.runs")

from tests.dry_run.null_device.imports import import_megatron_for_forks
from tests.emulated import cpu

cpu.start()
import_megatron_for_forks()

import torch._inductor.compile_fx  # noqa: F401

import megatron_ext.training.process  # noqa: F401
from tests.once import shared_folder  # noqa: F401
from tests.processes import end_what_still_runs  # noqa: F401

hash_the_compilers()
