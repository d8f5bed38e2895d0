"""A node's bounded cache of what its ranks read from an object store. What several of them need is fetched once."""

import fcntl
import hashlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from megatron_ext.common.places import private_folder
from megatron_ext.config.data_flags import Data
from megatron_ext.data.blocks import LANES
from megatron_ext.runtime.ranks import this_kernel

_LEAST_CHUNK, _LARGEST_CHUNK = 2**14, 2**20
# What an entry takes on a disk at least.
_PAGE = 2**12
_ENTRY = re.compile(r"[0-9a-f]{32}(\.\w+)?")
# An entry is written in moments, so a partial file or a lock of this age is a dead process's.
_ABANDONED_SECONDS = 3600
_PATIENCE_SECONDS = 10


@contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    """Against other threads too. It gives up on a holder that has been stopped, as another job's may be."""
    with open(path, "a+b", buffering=0) as file:
        began = time.monotonic()
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if (waited := time.monotonic() - began) > _PATIENCE_SECONDS:
                    raise
                time.sleep(min(0.1, 0.001 + waited / 8))
        yield file


@dataclass(frozen=True)
class Cache:
    path: str
    most_bytes: int
    # The token files that are read side by side.
    files: int = 1

    @staticmethod
    def of(data: Data, files: int = 1) -> "Cache":
        return Cache(data.object_storage_cache_path, int(data.object_storage_cache_gb * 2**30), files)

    @property
    def chunk(self) -> int:
        """The bytes that are fetched at once for a lane. A few of them for every lane must fit."""
        room = self.most_bytes // (4 * LANES * self.files)
        return min(_LARGEST_CHUNK, max(_LEAST_CHUNK, 2 ** room.bit_length() // 2))

    @cached_property
    def _folder(self) -> Path:
        folder = Path(self.path, "megatron-ext-tokens") if self.path else private_folder() / "tokens"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def _entry(self, key: object) -> Path:
        """Entries are not synced, so none is trusted after the node has restarted."""
        return self._folder / hashlib.blake2b(ascii((this_kernel(), key)).encode(), digest_size=16).hexdigest()

    def look_up(self, key: object, start: int = 0, count: int = 2**20) -> bytes | None:
        try:
            with open(self._entry(key), "rb", buffering=0) as file:
                os.utime(file.fileno())
                return os.pread(file.fileno(), count, start)
        except OSError:
            return None

    def fetch(self, key: object, fetch: Callable[[], bytes]) -> bytes:
        """All of an entry. If the disk is full, it is only not kept."""
        entry = self._entry(key)
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(_locked(lock := entry.with_suffix(".lock")))
                stack.callback(lock.unlink, missing_ok=True)
                return entry.read_bytes()
            content = fetch()
            with suppress(OSError):
                self._keep(entry, content)
        return content

    def _keep(self, entry: Path, content: bytes) -> None:
        if (size := max(_PAGE, len(content))) > self.most_bytes // 4:
            return
        with _locked(self._folder / "size") as counter:
            held = int.from_bytes(os.pread(counter.fileno(), 8, 0), "little")
            held = (held if held + size <= self.most_bytes else self._evict()) + size
            counter.truncate(0)
            counter.write(held.to_bytes(8, "little"))
        partial = entry.with_suffix(f".{uuid.uuid4().hex}")
        try:
            partial.write_bytes(content)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)

    def _evict(self) -> int:
        """Those that were used longest ago, until a quarter is free. Returns the bytes that are left."""
        found = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(entry.name):
                    found.append((entry.stat().st_mtime, max(_PAGE, entry.stat().st_size), entry))
        held = sum(size for _, size, _ in found)
        for used, size, entry in sorted(found, key=lambda one: one[0]):
            if held > self.most_bytes * 3 // 4 and ("." not in entry.name or used < time.time() - _ABANDONED_SECONDS):
                Path(entry).unlink(missing_ok=True)
                held -= size
        return held
