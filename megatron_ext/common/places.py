"""A place is a path in the file system, or the URL of objects. Here is what the two do not do in the same words."""

import os
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from megatron_ext.common import objects
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import path_problem, sync_file
from megatron_ext.common.objects import ObjectPath

Place = Path | ObjectPath
# Ranges of an object that lie this close are read in one request, and this many requests are under way.
_GAP_BYTES, _REQUEST_BYTES, _READS_AHEAD = 2**18, 2**24, 4
_REQUESTS_AT_ONCE = 32
T = TypeVar("T")
U = TypeVar("U")


def place(word: str | Place) -> Place:
    if problem := path_problem(str(word), remote=True):
        raise InputError(problem)
    return ObjectPath(str(word).removesuffix("/")) if objects.is_object_url(word) else Path(str(word))


def absolute(word: str | Place) -> str:
    return str(place(word)) if objects.is_object_url(word) else os.path.abspath(str(word))


def real(word: str | Place) -> str:
    """The same for all names of one place."""
    return str(place(word)) if objects.is_object_url(word) else os.path.realpath(str(word))


def reading(path: Place, buffering: int = -1) -> Any:
    return open(path, "rb", buffering) if isinstance(path, Path) else objects.open_reader(path.url)


@contextmanager
def creating(path: Place) -> Iterator[Any]:
    """A binary file, which is durable once the block has ended."""
    if isinstance(path, ObjectPath):
        with objects.Writer(path.url) as writer:
            yield writer
    else:
        with open(path, "wb") as file:
            yield file
            sync_file(file)


def remove_tree(folder: Place) -> None:
    if isinstance(folder, ObjectPath):
        objects.delete(*(one.url for one in objects.listing(folder.url, recursive=True).objects))
    else:
        shutil.rmtree(folder, ignore_errors=True)


def read_range(path: Place, start: int, length: int) -> bytes:
    if isinstance(path, ObjectPath):
        return path.read_range(start, length)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(min(length, os.fstat(file.fileno()).st_size))


def read_ranges(ranges: Sequence[tuple[Place, int, int]]) -> Iterator[bytes]:
    """Each is a file, a start and a length. From a store they come in few large requests, if they are sorted."""
    if not ranges or isinstance(ranges[0][0], Path):
        yield from (read_range(*one) for one in ranges)
        return
    runs = [[ranges[0]]]
    for path, start, length in ranges[1:]:
        (last_path, first, _), (_, last_start, last_length) = runs[-1][0], runs[-1][-1]
        is_near = path == last_path and 0 <= start - last_start - last_length <= _GAP_BYTES
        if not (is_near and start + length - first <= _REQUEST_BYTES):
            runs.append([])
        runs[-1].append((path, start, length))
    with ThreadPoolExecutor(_READS_AHEAD, "read") as threads:
        under_way: deque[Future[list[bytes]]] = deque()
        for run in runs:
            under_way.append(threads.submit(_read_run, run))
            if len(under_way) == _READS_AHEAD:
                yield from under_way.popleft().result()
        while under_way:
            yield from under_way.popleft().result()


def _read_run(run: list[tuple[Place, int, int]]) -> list[bytes]:
    (path, first, _), (_, last_start, last_length) = run[0], run[-1]
    content = read_range(path, first, last_start + last_length - first)
    return [content[start - first : start - first + length] for _, start, length in run]


def each(function: Callable[[T], U], items: Sequence[T], is_remote: bool) -> list[U]:
    """A request to a store is all waiting, so many are made at once. No thread is left for a later fork to meet."""
    if not is_remote or len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(len(items), _REQUESTS_AT_ONCE), "requests") as pool:
        return list(pool.map(function, items))


def private_folder() -> Path:
    """This user's own, in the temporary folder."""
    (folder := Path(tempfile.gettempdir(), f"megatron-ext-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise InputError(f"{folder} belongs to another user; export TMPDIR with a folder of your own")
    return folder
