"""Objects as binary files, in bounded memory."""

import errno
import io
import os
import time
from collections.abc import Callable
from typing import Any, Self

from megatron_ext.common.objects import library, operations
from megatron_ext.common.objects.failures import Unreachable
from megatron_ext.common.objects.operations import Stored
from megatron_ext.common.objects.retries import note_outage, once, request
from megatron_ext.common.objects.urls import split

# S3 takes 10,000 parts, so an object can have 312 GiB.
_PART_BYTES = 2**25
_PARTS_UNDER_WAY = 4
# The server copies an object in one request, which has a timeout, and which S3 refuses above 5 GB.
_LARGEST_COPY = 2**30


class _Ranges(io.RawIOBase):
    def __init__(self, stored: Stored) -> None:
        self._stored, self._position, self.name = stored, 0, stored.url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._stored.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def _take(self, length: int) -> bytes:
        length = min(length, self._stored.size - self._position)
        content = operations.read(self.name, self._position, length, self._stored.etag)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._take(self._stored.size)


def open_reader(source: str | Stored, buffer_bytes: int = 2**23) -> io.BufferedReader:
    """It stays with the object as it is now, or as it was listed, and raises `Changed` once that is replaced."""
    return io.BufferedReader(_Ranges(operations.head(source) if isinstance(source, str) else source), buffer_bytes)


class Writer:
    """The object appears at `close`, or when a `with` block ends without an error. Until then an older one stays."""

    def __init__(self, url: str) -> None:
        self.name, self.closed = url, False
        self._buffer, self._size = bytearray(), 0
        self._upload: Any = None

    def write(self, content: Any) -> int:
        view = memoryview(content)
        rest = view.cast("B") if view.nbytes else memoryview(b"")
        while rest:
            room = _PART_BYTES - len(self._buffer)
            self._buffer += rest[:room]
            rest = rest[room:]
            if len(self._buffer) == _PART_BYTES:
                self._send()
        self._size += view.nbytes
        return view.nbytes

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        pass

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._upload is None:
            operations.put(self.name, bytes(self._buffer))
        else:
            self._send()
            self._call(self._upload.close)
        self._buffer, self._upload = bytearray(), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        self.closed, self._buffer, self._upload = True, bytearray(), None

    def _send(self) -> None:
        if self._upload is None:
            self._upload = request(self.name, lambda _, key: self._begin(key))
        part, self._buffer = self._buffer, bytearray()
        self._call(lambda: self._upload.write(part))

    def _begin(self, key: str) -> Any:
        own = library.own()
        client = own.client(split(self.name)[0], library.Use.UPLOAD)
        return own.module().open_writer(client, key, buffer_size=_PART_BYTES, max_concurrency=_PARTS_UNDER_WAY)

    def _call(self, call: Callable[[], object]) -> None:
        started = time.monotonic()
        try:
            once(self.name, call)
        except Unreachable:
            note_outage(split(self.name)[0], started)
            raise


def copy(source: Stored, url: str, heartbeat: Callable[[], None] = lambda: None) -> None:
    """Within a bucket. A large object passes through this process."""
    if source.size <= _LARGEST_COPY:
        request(source.url, lambda client, key: client.copy(key, split(url)[1]))
    else:
        with Writer(url) as file:
            for start in range(0, source.size, _PART_BYTES):
                file.write(operations.read(source.url, start, _PART_BYTES, source.etag))
                heartbeat()
    heartbeat()
