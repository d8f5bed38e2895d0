"""Processes that start afresh, as a user's do."""

import os
import subprocess
import sys

from tests.harness import ROOT, argv_of


def python(*argv, status=0, **variables):
    """With a user's environment, not that which lets the other tests fork."""
    for_forks = ("OMP_NUM_THREADS", "PYTORCH_NVML_BASED_CUDA_CHECK")
    env = {name: value for name, value in os.environ.items() if name not in for_forks} | variables
    done = subprocess.run([sys.executable, *map(str, argv)], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def pretrain(flags, **options):
    return python("pretrain_gpt.py", *argv_of(flags), **options)
