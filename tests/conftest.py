"""torch and megatron-core are imported once, here. Each run is then a fork of this process, and starts at once."""

import fcntl
import os

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "TORCH_CPP_LOG_LEVEL": "ERROR"}
# One thread, because a thread pool does not survive a fork.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import pytest
from hypothesis import settings

from megatron_ext.runtime import device

device.import_megatron(on_gpu=False)

import megatron_ext.training.process  # noqa: E402, F401
from tests import harness  # noqa: E402

# `make gpu-dry-run` and `make gpu-emulated` run those, in an environment of their own.
collect_ignore = ["dry_run", "emulated"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test marked `alone` waits for the other workers' tests, and they for it. Any two files serve as the locks."""
    with open(harness.__file__) as queue, open(__file__) as cores:
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(cores, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(cores, fcntl.LOCK_UN)  # a fork may still have the file open


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Python's documentation topics: as JSON Lines, a tokenizer trained on them, and their tokens."""
    return harness.make_corpus(tmp_path_factory.mktemp("corpus"))
