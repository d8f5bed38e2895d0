"""Makes one job a folder's only writer, on any file system. No torch import.

Some file systems have no locks, and some have locks that hold only within a node. So beside its lock the writer keeps
a lease: a file that it rewrites every second, and that another job may take over once it has stopped changing.
"""

import errno
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import naming, sync_file, try_lock
from megatron_ext.common.places import Place
from megatron_ext.runtime.ranks import this_kernel

_LOCK_WAIT_SECONDS = 2
_RENEWAL_SECONDS = 1.0
# A lease has lapsed after this many renewals are missed.
_MISSED_RENEWALS = 15


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def refusal(folder: Place, holder: str) -> str:
    return f"--save {folder} is in use by another job ({holder}); stop it, or give another folder"


def taken_over(folder: Place, holder: str) -> OSError:
    return OSError(errno.EBUSY, f"another job ({holder}) has taken it over", str(folder))


class Lock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock_path, self._lease = folder, folder / ".lock", folder / ".lease"
        self._file: IO[bytes] | None = None
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="lease", daemon=True)
        # A lease has these three lines, and then the count of its renewals.
        self._own = f"{this_process()}\n{this_kernel()}\n{uuid.uuid4().hex}\n"

    def acquire(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        self._file = open(self._lock_path, "a+b", buffering=0)  # noqa: SIM115
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while (locked := try_lock(self._file)) is False and time.monotonic() < deadline:
            time.sleep(0.1)
        if holder := self._other_holder(locked, heartbeat):
            self._file.close()
            raise InputError(refusal(self._folder, holder))

    def take_lease(self) -> None:
        """After `acquire`. It is a step of its own, since the disk may be full until the holder has cleared it."""
        with naming(self._folder):
            self._write(0, "w")
        self._renewing.start()

    def check(self) -> None:
        """Raises if another job has taken the lease: it began in the same moment, or while this one was frozen."""
        if (lease := self._read()) and not lease.startswith(self._own):
            raise taken_over(self._folder, lease.splitlines()[0])

    def release(self) -> None:
        self._released.set()
        if self._renewing.is_alive():
            self._renewing.join()
        if self._read().startswith(self._own):
            with suppress(OSError):
                self._lease.unlink()
        if self._file:
            self._file.close()

    def holder(self) -> str | None:
        """Who writes in the folder, if another process does."""
        with suppress(OSError), open(self._lock_path, "r+b") as file:
            return self._other_holder(try_lock(file), lambda: None)
        return None

    def _other_holder(self, locked: bool | None, heartbeat: Callable[[], None]) -> str | None:
        lease = self._read()
        name, _, rest = lease.partition("\n")
        if locked is False:
            return name or "unknown"
        # Any lock holds within one kernel, so a lease from there without its lock is a dead job's.
        if not lease or (locked and rest.startswith(this_kernel())):
            return None
        for _ in range(_MISSED_RENEWALS):
            heartbeat()
            time.sleep(_RENEWAL_SECONDS)
            if (now := self._read()) != lease:
                return now.partition("\n")[0] or None
        return None

    def _read(self) -> str:
        """Opened anew each time, since only that makes NFS ask its server."""
        with suppress(OSError), open(self._lease, errors="replace") as file:
            return file.read(1000)
        return ""

    def _write(self, renewals: int, mode: str) -> None:
        with open(self._lease, mode) as file:
            file.write(f"{self._own}{renewals}\n")
            sync_file(file)

    def _renew(self) -> None:
        for renewals in count(1):
            if self._released.wait(_RENEWAL_SECONDS):
                return
            with suppress(OSError):
                self.check()
                self._write(renewals, "r+")  # in place, which a full disk still allows
