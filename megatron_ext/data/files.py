"""The files that tokens are read from, by spans of bytes: on a disk, or in an object store."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial

import psutil

from megatron_ext.common import objects, places
from megatron_ext.data.blocks import Span
from megatron_ext.data.cache import Cache
from megatron_ext.runtime.ranks import from_environment

# For this long, the ranks of one launcher take each other's word for an object's size and ETag.
_HEAD_SECONDS = 120


class LocalFile:
    """It is read with `pread`, which holds no file open between batches and lets other threads run."""

    def __init__(self, path: str) -> None:
        self.path, self.stamp = path, _stamp(os.stat(path))
        self.size = self.stamp[0]

    def read(self, spans: Sequence[Span], reads_on: bool = False) -> tuple[bytes, tuple]:
        """The spans, joined, and the `stamp` of the file that they came from."""
        with open(self.path, "rb", buffering=0) as file:
            content = b"".join(os.pread(file.fileno(), count, start) for start, count in spans)
            return content, _stamp(os.fstat(file.fileno()))


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


class RemoteFile:
    """A read fails once the object is replaced, so the stamp never changes."""

    def __init__(self, url: str, size: int, etag: str, cache: Cache | None) -> None:
        self.path, self.size, self.stamp, self._cache = url, size, (size, etag), cache

    def read(self, spans: Sequence[Span], reads_on: bool = False) -> tuple[bytes, tuple]:
        """With `reads_on`, what follows each span will be asked for too, and so is fetched with it."""
        pieces = [piece for span in spans for piece in self._pieces(*span, reads_on)]
        found = [self._cache.look_up(self._key(whole), *part) if self._cache else None for whole, part in pieces]
        missing = list(dict.fromkeys(whole for (whole, _), content in zip(pieces, found, strict=True) if not content))
        parts: dict[Span, list[int]] = {whole: [] for whole in missing}
        for number, (whole, _) in enumerate(pieces):
            parts.get(whole, []).append(number)

        def fill(whole: Span) -> None:
            fetch = partial(objects.read, self.path, *whole, self.stamp[1])
            content = self._cache.fetch(self._key(whole), fetch) if self._cache else fetch()
            for number in parts[whole]:
                start, count = pieces[number][1]
                found[number] = content[start : start + count]

        places.each(fill, missing, is_remote=True)
        return b"".join(filter(None, found)), self.stamp

    def _key(self, whole: Span) -> tuple:
        return self.path, self.stamp, whole

    def _pieces(self, start: int, count: int, reads_on: bool) -> Iterator[tuple[Span, Span]]:
        """Each span to fetch, and what is wanted of it. A small object is fetched whole."""
        start, end, chunk = int(start), min(int(start + count), self.size), self._cache.chunk if self._cache else 0
        if not (chunk and (reads_on or self.size <= chunk)):
            yield from [((start, end - start), (0, end - start))] * (end > start)
            return
        for first in range(start - start % chunk, end if end > start else 0, chunk):
            skipped = max(0, start - first)
            yield (first, min(chunk, self.size - first)), (skipped, min(chunk, end - first) - skipped)


File = LocalFile | RemoteFile


def find(path: str, cache: Cache | None = None) -> File | None:
    if not objects.is_object_url(path):
        return LocalFile(path) if os.path.isfile(path) else None

    def head() -> bytes:
        found = objects.find(path)
        return json.dumps(found and [found.size, found.etag]).encode()

    if cache and from_environment().size > 1:
        launcher = psutil.Process(os.getppid() or None)  # a container's first process has no parent
        age = (time.time() - launcher.create_time()) // _HEAD_SECONDS
        head = partial(cache.fetch, (path, launcher.pid, launcher.create_time(), age), head)
    found = json.loads(head())
    return RemoteFile(path, found[0], found[1], cache) if found else None
