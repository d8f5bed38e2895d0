"""torch, megatron-core and Transformer Engine are imported once, here. Each rank is then a fork of this process."""

import os

import pytest

from tests.dry_run.null_device import build
from tests.forks import allow_forks, hash_the_compilers

if os.environ.get("LD_PRELOAD") != str(build.LIBRARY):
    pytest.exit("these tests need the null device; run them with `make gpu-dry-run`", 2)

allow_forks()
# No kernel runs here, so there is no gain in optimizing its machine code.
os.environ["DISABLE_PTXAS_OPT"] = "1"
pytest.register_assert_rewrite("tests.dry_run.checks", "tests.harness")

from tests.dry_run.null_device.imports import import_megatron_for_forks

import_megatron_for_forks()

import torch._inductor.compile_fx
import triton.runtime.autotuner

import megatron_ext.training.process  # noqa: F401
from tests.dry_run.null_device.tuning import tune_no_kernel
from tests.processes import end_what_still_runs  # noqa: F401

hash_the_compilers()
# Nor in compiling a pointwise kernel for several block sizes.
torch._inductor.config.triton.autotune_pointwise = False
tune_no_kernel(triton.runtime.autotuner)
