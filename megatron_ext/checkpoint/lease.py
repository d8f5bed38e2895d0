"""Makes one job the only writer of a folder in an object store. No torch import.

The lease is an object that its holder keeps rewriting, and that another job may take over once it has stopped changing.
Each write names the ETag that it replaces, so of two jobs only one succeeds.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import psutil

from megatron_ext.checkpoint.lock import refusal, taken_over, this_process
from megatron_ext.common import objects
from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import ObjectPath
from megatron_ext.runtime.ranks import this_kernel

# Google Cloud Storage takes one write of an object in a second.
_RENEWAL_SECONDS = 2.0
# A lease has lapsed once this many looks, half a renewal apart, have found it the same. An outage adds no look.
_LOOKS = 15


def _these_processes() -> str:
    """The same wherever a process id means the same."""
    return f"{this_kernel()} {os.stat('/proc/self/ns/pid').st_ino}"


def _has_ended(lease: str) -> bool:
    """Whether its holder is known to be gone, so that nobody needs to wait."""
    _, _, rest = lease.partition("\n")
    where, _, pid = rest.partition("\n")[0].rpartition(" ")
    if where != _these_processes() or not pid.isdecimal():
        return not lease
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return not psutil.pid_exists(int(pid))


class Lease:
    def __init__(self, folder: ObjectPath) -> None:
        self._folder, self._url = folder, (folder / ".lease").url
        # A lease has these three lines, and then the count of its renewals. One that is released is empty.
        self._own = f"{this_process()}\n{_these_processes()} {os.getpid()}\n{uuid.uuid4().hex}\n"
        self._renewals, self._renewed_at = count(), 0.0
        self._etag: str | None = None
        self._successor: str | None = None
        self._writing, self._released = threading.Lock(), threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="lease", daemon=True)

    def acquire(self, heartbeat: Callable[[], None]) -> None:
        holder, etag = self._watch(heartbeat)
        if not holder:
            try:
                self._write(etag)
            except (FileExistsError, objects.Changed):
                holder = self._read()[0].partition("\n")[0] or "unknown"
        if holder:
            raise InputError(refusal(self._folder, holder))
        self._renewing.start()

    def check(self) -> None:
        """Raises if another job has taken the lease. Else none can for some ten seconds."""
        with self._writing:
            while not self._successor and time.monotonic() - self._renewed_at > _RENEWAL_SECONDS:
                try:
                    self._write(self._etag)
                except (FileExistsError, objects.Changed):
                    # It may be a renewal of our own that seemed to fail, or someone may have removed the lease.
                    lease, self._etag = self._read()
                    if self._etag and not lease.startswith(self._own):
                        self._successor = lease.partition("\n")[0] or "which has ended"
            if self._successor:
                raise taken_over(self._folder, self._successor)

    def release(self) -> None:
        """It is emptied and not deleted, since some servers let a write replace an object that is gone."""
        self._released.set()
        if self._renewing.is_alive():
            self._renewing.join()
            with suppress(OSError):
                self.check()
                objects.put(self._url, b"", etag=self._etag)

    def holder(self) -> str | None:
        return self._watch(lambda: None)[0]

    def _watch(self, heartbeat: Callable[[], None]) -> tuple[str | None, str | None]:
        """Who holds the lease, if anyone does, and its ETag."""
        lease, etag = self._read()
        for _ in range(0 if _has_ended(lease) else _LOOKS):
            heartbeat()
            time.sleep(_RENEWAL_SECONDS / 2)
            if (now := self._read()) != (lease, etag):
                return now[0].partition("\n")[0] or None, now[1]
        return None, etag

    def _read(self) -> tuple[str, str | None]:
        while True:
            try:
                etag = objects.head(self._url).etag
                return objects.read(self._url, 0, 1000, etag).decode(errors="replace"), etag
            except FileNotFoundError:
                return "", None
            except objects.Changed:
                continue

    def _write(self, etag: str | None) -> None:
        started, content = time.monotonic(), f"{self._own}{next(self._renewals)}\n".encode()
        self._etag, self._renewed_at = objects.put(self._url, content, new=not etag, etag=etag), started

    def _renew(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS / 4):
            with suppress(OSError):
                self.check()
