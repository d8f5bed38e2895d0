"""Local copies of a stored checkpoint's tokenizer and Hugging Face files, for the libraries that open only files."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import ObjectPath


def _holds(content: bytes, expected: tuple[int, str]) -> bool:
    return xxhash.xxh3_64_hexdigest(content) == expected[1]


def fetch(source: ObjectPath, files: Mapping[str, tuple[int, str]]) -> tuple[Path, str | None]:
    """`files` has their checksums. Returns the copy, and the name of a file that is not as it should be.

    A copy is named by its content, so all checkpoints of a run and all ranks of a machine share one.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megatron-ext", "checkpoints")
    copy = cache / xxhash.xxh3_64_hexdigest(repr(sorted(files.items())).encode()) / source.name
    for name, expected in files.items():
        if name.startswith("/") or ".." in name:
            return copy, name
        with suppress(OSError):
            if _holds((copy / name).read_bytes(), expected):
                continue
        try:
            content = (source / name).read_bytes()
        except FileNotFoundError:
            return copy, name
        if not _holds(content, expected):
            return copy, name
        _keep(copy / name, content)
    return copy, None


def _keep(file: Path, content: bytes) -> None:
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")  # other ranks write the same file
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise InputError(f"{file}: {error.strerror}; export XDG_CACHE_HOME with a folder that can be written") from None
