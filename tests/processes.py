"""A function in a fork of the test's process. pytest-timeout ends a wait that takes too long."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from megatron_ext.runtime.launcher import die_with_parent

_started = []
# The main thread, and that in which pytest-xdist reads its own pipe.
_HARMLESS_THREADS = psutil.Process().num_threads()


def _refuse_other_threads():
    """A lock that one held at the fork would stay locked in the child for good, and that only once in a while."""
    deadline = time.monotonic() + 2  # a thread that was joined is still counted for a moment
    while (count := psutil.Process().num_threads()) > _HARMLESS_THREADS:
        if time.monotonic() > deadline:
            names = [thread.name for thread in threading.enumerate()]
            pytest.fail(f"{count} threads at a fork, of which Python knows {names}; start them in a Process")
        time.sleep(0.005)


class Process:
    """It has a process group of its own. `before` runs there first, to break something."""

    def __init__(self, function, before=None):
        _refuse_other_threads()
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        (self.folder / "output").touch()
        self._process = multiprocessing.get_context("fork").Process(target=self._child, args=(function, before))
        self._process.start()
        self.pid = self._process.pid
        _started.append(self)

    def _child(self, function, before):
        os.setsid()
        die_with_parent()
        gc.freeze()  # a collection would copy each page of the parent's objects
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        log = os.open(self.folder / "output", os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
        faulthandler.register(signal.SIGPROF, 2)
        if before:
            before()
        sys.exit(function())

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    @property
    def has_ended(self):
        return self._process.exitcode is not None

    def members(self):
        """The live processes of its group."""
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self.pid and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def until(self, condition):
        while not condition():
            if self.has_ended and not condition():
                pytest.fail(f"it ended before the awaited moment:\n{self.output}")
            time.sleep(0.005)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()  # it may not have made its group yet
        self._process.join()
        while self.members():
            time.sleep(0.01)

    def end(self):
        """Its exit status."""
        self._process.join()
        return self._process.exitcode

    def wait(self, status=0):
        # Not an assertion, which a test that expects a comparison to fail would take for its own.
        if (ended := self.end()) != status or (status == 2 and "Traceback" in self.output):
            pytest.fail(f"exit status {ended}, where {status} was expected:\n{self.output}")
        return self


@pytest.fixture(autouse=True)
def end_what_still_runs():
    """After a failure or a timeout, the report shows where each rank stood."""
    yield
    while _started:
        if not (process := _started.pop()).has_ended:
            for member in process.members():
                with suppress(psutil.Error):
                    member.send_signal(signal.SIGPROF)
                    time.sleep(0.2)
            process.kill()
            print(f"process {process.pid} was still running:\n{process.output}")
