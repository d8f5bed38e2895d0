"""torch and megatron-core are imported once, here. Each run is then a fork of this process, and starts at once."""

import fcntl
import os

from tests.forks import allow_forks

allow_forks()

import huggingface_hub.constants
import pytest
from hypothesis import settings

from megatron_ext.commands.train import import_for_cpu_ranks
from megatron_ext.common.objects.library import Library

import_for_cpu_ranks()
pytest.register_assert_rewrite("tests.harness", "tests.distributed.comparison")

from torch._inductor import config as inductor

from tests import harness
from tests.object_store import store  # noqa: F401
from tests.once import once, shared_folder  # noqa: F401
from tests.processes import end_what_still_runs  # noqa: F401

# `make gpu-dry-run` and `make gpu-emulated` run those, in an environment of their own.
collect_ignore = ["dry_run", "emulated"]
_QUICK_SECONDS = 60

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # At the start, no long test is under way that they would have to wait for.
    items.sort(key=lambda item: not item.get_closest_marker("alone"))
    for item in items:
        mostly_slow = item.get_closest_marker("mostly_slow")
        if mostly_slow and max(item.callspec.indices.values()) >= mostly_slow.kwargs.get("quick", 1):
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(_QUICK_SECONDS))


@pytest.fixture(autouse=True)
def quick_tier_has_no_hub_and_no_compiler(request, monkeypatch, tmp_path_factory):
    """A test that needs either then fails on every machine, and not only on one that lacks it."""
    if request.node.get_closest_marker("slow"):
        yield
        return
    cache = str(tmp_path_factory.getbasetemp() / "no-hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", cache)
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": cache, "CC": "no-cc", "CXX": "no-cxx"}.items():
        monkeypatch.setenv(name, value)
    with inductor.patch({"cpp.cxx": ("no-cxx",)}):
        yield


@pytest.fixture(autouse=True)
def only_the_tests_own_store_is_reached(monkeypatch):
    """Anywhere else, a client with no credentials would ask the machine's metadata service for some."""
    client, outside = Library.client, os.readlink("/proc/self/ns/net")

    def guarded(*arguments):
        if os.readlink("/proc/thread-self/ns/net") == outside:
            pytest.fail("a test uses an object store outside the namespace of the `store` fixture")
        return client(*arguments)

    monkeypatch.setattr(Library, "client", guarded)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A test marked `alone` waits for the other workers' tests, and they for it. Any two files serve as the locks.

    This comes before pytest-timeout's hook, so the wait is no part of a test's time.
    """
    with open(harness.__file__) as queue, open(__file__) as cores:
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(cores, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(cores, fcntl.LOCK_UN)  # a fork may still have the file open


@pytest.fixture(scope="session")
def corpus():
    """Python's documentation topics: as JSON Lines, a tokenizer trained on them, and their tokens."""
    return once("corpus", harness.make_corpus)
