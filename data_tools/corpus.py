"""Reading a corpus as people save it: JSON Lines, plain text and Parquet, compressed or not."""

import codecs
import glob
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from megatron_ext.errors import InputError

TEXT_UNITS = ("line", "paragraph", "file")
_KINDS = {".jsonl": "json", ".json": "json", ".ndjson": "json", ".txt": "text", ".text": "text", ".parquet": "parquet"}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_UNREAD = (".csv", ".tsv", ".zip", ".tar", ".tgz", ".xz", ".bz2", ".arrow", ".pdf", ".docx", ".xlsx", ".bin", ".idx")
_OUR_FILES = (".meta.json", ".skipped.txt", ".journal.json")
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_BATCH_CHARACTERS = 2**18


@dataclass(frozen=True)
class Reading:
    keys: tuple[str, ...] = ("text",)
    text_unit: str = "line"
    limit: int = 16 * 10**6
    skip_bad_lines: bool = False


@dataclass(frozen=True)
class Batch:
    """Numbered lines or rows of one file, not yet parsed. None stands for one beyond the limit."""

    path: str
    kind: str
    items: list[tuple[int, Any]]
    bytes_read: int


class BadLine(ValueError):
    """One line is wrong, and the next may be fine."""


def _ending(path: str) -> str:
    name = Path(path.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix


def find_files(inputs: Sequence[str]) -> list[str]:
    """In the order given, and by name within a glob or a folder. No file is taken twice."""
    files: dict[str, str] = {}
    problems = []
    for word in map(os.path.expanduser, inputs):
        found = []
        for path in [word] if os.path.exists(word) else sorted(glob.glob(word, recursive=True)):
            if os.path.isdir(path):
                inside = sorted(glob.glob(os.path.join(glob.escape(path), "**", "*"), recursive=True))
                found += [
                    p for p in inside if _ending(p) in _KINDS and os.path.isfile(p) and not p.endswith(_OUR_FILES)
                ]
            else:
                found.append(path)
        if not found:
            lack = f"holds no file that ends in {', '.join(_KINDS)}" if os.path.isdir(word) else "no such file"
            problems.append(f"--input {word}: {lack}")
        for path in found:
            files.setdefault(os.path.realpath(path), path)
            if _ending(path) in _UNREAD:
                problems.append(f"--input {path}: {_ending(path)} is not read; give JSON Lines, plain text or Parquet")
    if problems:
        raise InputError(*problems[:10])
    return list(files.values())


def batches(path: str, reading: Reading) -> Iterator[Batch]:
    with ExitStack() as stack:
        raw = stack.enter_context(open(path, "rb"))
        number = 0
        try:
            kind, items = _open(path, raw, reading, stack)
            batch: list[tuple[int, Any]] = []
            characters = 0
            for number, item in items:
                batch.append((number, item))
                characters += 16 + (len(item) if isinstance(item, str) else len(str(item)))
                if characters >= _BATCH_CHARACTERS or item is None:
                    yield Batch(path, kind, batch, raw.tell() if raw.seekable() else 0)
                    batch, characters = [], 0
            yield Batch(path, kind, batch, os.path.getsize(path))
        except (OSError, EOFError, zlib.error, ValueError) as error:
            raise InputError(
                f"{path}:{number + 1}: the file is cut short or damaged ({error}); fetch it again"
            ) from None


def _open(path: str, raw: io.BufferedReader, reading: Reading, stack: ExitStack) -> tuple[str, Iterator]:
    """Compression and encoding are told from the first bytes, and so is the format where the name does not say."""
    start = raw.peek(4)
    if start.startswith(b"PAR1") or _ending(path) == ".parquet":
        return "parquet", _rows(path, raw, reading.keys)
    stream: Any = raw
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    elif start[:4] in (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"):
        import pyarrow

        # Unlike the zstandard package's reader, this one tells of a stream that ends early.
        stream = io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.PythonFile(_Kept(raw), "r"), "zstd"))
    start = stream.peek(256)[:256]
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")
    opening = start.decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    if "\0" in opening:
        raise InputError(f"{path}:1: not text, or UTF-16 without its byte-order mark; save it as UTF-8")
    kind = _KINDS.get(_ending(path)) or ("json" if opening.startswith("{") else "text")
    if kind == "json" and opening.startswith("["):
        raise InputError(f"{path}:1: a JSON array, not JSON Lines; write one object a line, as `jq -c '.[]'` does")
    # Bad bytes become lone surrogates, so that they are reported with their line.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    lines = _lines(stack.enter_context(io.TextIOWrapper(stream, encoding, errors)), reading.limit)
    if kind == "json" or reading.text_unit == "line":
        return kind, ((number, line) for number, line in lines if line is None or line.strip())
    return kind, _joined(lines, reading)


class _Kept:
    """A file that its reader cannot close, since its position still measures the progress."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read

    def close(self) -> None:
        pass


def _lines(text: io.TextIOWrapper, limit: int) -> Iterator[tuple[int, str | None]]:
    number = 0
    while line := text.readline(limit + 1):
        number += 1
        if len(line) > limit and not line.endswith("\n"):
            yield number, None
            while (rest := text.readline(2**20)) and not rest.endswith("\n"):
                pass
        else:
            # Files joined with `cat` have a mark at each seam.
            yield number, line.removesuffix("\n").removeprefix("\ufeff")


def _joined(lines: Iterator[tuple[int, str | None]], reading: Reading) -> Iterator[tuple[int, str | None]]:
    """Paragraphs, or the whole file. Every line ends with a newline, the last too."""
    held: list[str] = []
    first = size = 0
    for number, line in lines:
        if reading.text_unit == "paragraph" and line is not None and not line.strip():
            if 0 < size <= reading.limit:
                yield first, "".join(held)
            held, size = [], 0
        elif size <= reading.limit:
            first = first if size else number
            size += reading.limit + 1 if line is None else len(line) + 1
            held.append(f"{line}\n")
            if size > reading.limit:
                yield first, None
    if 0 < size <= reading.limit:
        yield first, "".join(held)


def _rows(path: str, raw: BinaryIO, keys: tuple[str, ...]) -> Iterator[tuple[int, dict]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        if absent := [key for key in keys if key not in file.schema_arrow.names]:
            raise InputError(f"{path}: no column {absent[0]!r}; choose --json-keys from {file.schema_arrow.names}")
        groups = file.iter_batches(256, columns=list(keys), use_threads=False)
        yield from enumerate((row for group in groups for row in group.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise ValueError(str(error).strip()) from None


def parse(kind: str, item: Any, reading: Reading) -> list[str]:
    """One text for each key. Null counts as empty."""
    too_long = f"the document is over the limit of {reading.limit:,} characters; split it, or raise --max-document-mb"
    if item is None:
        raise BadLine(too_long)
    if kind == "text":
        if len(reading.keys) > 1:
            raise InputError("plain text has one text for each document; give one name in --json-keys")
        return [_checked(item, "not valid UTF-8; save the file as UTF-8")]
    record = _object(item) if kind == "json" else item
    texts = []
    for key in reading.keys:
        if key not in record:
            raise BadLine(f"no key {key!r}; choose --json-keys from {list(record)[:20]}")
        text = "" if record[key] is None else record[key]
        if not isinstance(text, str):
            raise BadLine(f"{key!r} holds a value of type {type(text).__name__}, not text")
        if len(text) > reading.limit:
            raise BadLine(too_long)
        texts.append(_checked(text, f"{key!r} holds half of a surrogate pair, which is no character"))
    return texts


def _checked(text: str, cause: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadLine(cause) from None
    return text


def _object(line: str) -> dict:
    _checked(line, "not valid UTF-8; save the file as UTF-8")
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep or long"
        raise BadLine(f"not valid JSON ({cause}); each line must be one whole object") from None
    if not isinstance(record, dict):
        raise BadLine('not a JSON object; each line must look like {"text": "..."}')
    return record


def bad_line(batch: Batch, number: int, error: ValueError, reading: Reading) -> str:
    """The line for the list of skipped ones, or the error that stops the run."""
    message = f"{batch.path}:{number}: {error}"
    if not reading.skip_bad_lines:
        raise InputError(f"{message} (--skip-bad-lines skips such lines)") from None
    return message
