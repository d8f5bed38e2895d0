"""Runs on the CPU, for comparison. megatron-core is imported for one device, so they need a process of their own."""

import functools
import multiprocessing
import os
import sys

import pytest

from megatron_ext.commands.train import import_for_cpu_ranks
from megatron_ext.runtime.launcher import die_with_parent

_ours, _theirs = multiprocessing.Pipe()


def start():
    """Call it before megatron-core is imported."""
    if "megatron.core" in sys.modules:
        raise RuntimeError("megatron-core is imported already")
    if not os.fork():
        try:
            _serve()
        finally:
            os._exit(0)
    _theirs.close()


def _serve():
    die_with_parent()
    _ours.close()
    # pytest-xdist waits for the end of its worker's pipes.
    os.closerange(3, _theirs.fileno())
    prepare = functools.cache(import_for_cpu_ranks)
    while True:
        flags = _theirs.recv()
        prepare()
        from tests import harness

        try:
            _theirs.send(harness.train(flags).records)
        except pytest.fail.Exception as failure:
            _theirs.send(str(failure))


def train(flags):
    """Returns the records."""
    _ours.send(flags | {"distributed_backend": "gloo"})
    if isinstance(answer := _ours.recv(), str):
        pytest.fail(f"on the CPU: {answer}")
    return answer
