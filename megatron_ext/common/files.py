"""Reading small files within a limit, and writing files so that a crash leaves the old content or the new."""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import ObjectPath, is_object_url, url_problem
from megatron_ext.common.text import without_secrets

_IS_A_URL = "is a URL, which is not taken here"


def is_url(path: str | Path) -> bool:
    """`Path` has already made one slash of the two, and would take `s3:` for a local folder."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(path)))


def read_small(flag: str, path: str | Path, mebibytes: int, fix: str = "check the path") -> bytes:
    """A file that is read whole. The limit stops a slip, such as a corpus in its place, from filling the memory."""
    named = f"{flag} {path}".strip()
    try:
        with open(path, "rb") as file:
            content = file.read(mebibytes * 2**20 + 1)
    except OSError as error:
        raise InputError(f"{named}: {error.strerror}") from None
    if len(content) > mebibytes * 2**20:
        raise InputError(f"{named} is over {mebibytes} MiB; {fix}")
    return content


@contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """A failed write, as on a full disk, does not say which file it was for."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def url_refusal(url: str | Path) -> str:
    return f"{without_secrets(str(url))} {_IS_A_URL}; mount it, or give a local path"


def path_problem(word: str, remote: bool) -> str | None:
    """Why a word cannot be a path, or with `remote` neither a path nor the URL of objects."""
    if remote and is_object_url(word):
        return url_problem(word)
    if remote and is_url(word):
        return f"{without_secrets(word)} {_IS_A_URL}; give a local path, or one with s3://, gs:// or az://"
    return url_refusal(word) if is_url(word) else None


def unwritable(path: str | Path, is_folder: bool) -> str | None:
    """Why nothing could be written at `path`, found without creating anything. None if it could."""
    if is_object_url(path):
        return None  # only a write would tell
    if is_url(path):
        return _IS_A_URL
    path = Path(path).absolute()
    try:
        nearest = next(p for p in (path, *path.parents) if p.exists())
    except OSError as error:
        return error.strerror
    if nearest == path and path.is_dir() != is_folder:
        return "is not a folder" if is_folder else "is a folder"
    if nearest != path and not nearest.is_dir():
        return f"{nearest} is not a folder"
    return None if os.access(nearest, os.W_OK) else f"no permission to write to {nearest}"


def sync_file(file: IO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in a folder as durable as the files' contents."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path | ObjectPath, content: bytes) -> None:
    if isinstance(path, ObjectPath):
        return path.write_bytes(content)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming(path), open(partial, "wb") as file:
            file.write(content)
            sync_file(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def try_lock(file: IO) -> bool | None:
    """Take a lock that ends with this process, and that its children do not inherit.

    False if another process holds it; None if the file system has no locks.
    """
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True
