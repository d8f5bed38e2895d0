"""Reading a corpus as people save it: JSON Lines, plain text and Parquet, compressed or not."""

import io
import json
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

from xopen import xopen

from data_tools import storage
from data_tools.chats.messages import RECORD_KEYS, Chat, is_chat, read_chat
from data_tools.inputs import KINDS, ending
from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import Changed, StoreError

TEXT_UNITS = ("line", "paragraph", "file")
_BATCH_CHARACTERS = 2**18


@dataclass(frozen=True)
class Reading:
    keys: tuple[str, ...] = ("text",)
    # One of TEXT_UNITS. No default suits both a book and a file that has a document on each line.
    text_unit: str | None = None
    limit: int = 16 * 10**6
    skip_bad_lines: bool = False


@dataclass(frozen=True)
class RawBatch:
    """Numbered lines or rows of one file, not yet parsed. None stands for one beyond the limit."""

    path: str
    kind: str
    items: list[tuple[int, Any]]
    bytes_read: int


class BadLine(ValueError):
    """One line is wrong, and the next may be fine."""


class NoTextUnit(InputError):
    """A file is plain text, and nothing says where its documents end."""


class _Nameless(io.RawIOBase):
    def __init__(self, file: io.BufferedReader) -> None:
        self.readable, self.readinto = file.readable, file.readinto  # type: ignore[method-assign,assignment]
        self.seekable, self.seek, self.tell = file.seekable, file.seek, file.tell  # type: ignore[method-assign]


def batches(path: str, reading: Reading) -> Iterator[RawBatch]:
    with ExitStack() as stack:
        raw = stack.enter_context(storage.open_input(path))
        # Without a name xopen goes by the content, and a wrong name does no harm.
        raw = stack.enter_context(io.BufferedReader(_Nameless(raw)))
        number = 0
        try:
            kind, items = _open(path, raw, reading, stack)
            batch: list[tuple[int, Any]] = []
            characters = 0
            for number, item in items:
                if item is None and not reading.skip_bad_lines:
                    # The line is the end of the run, and may have no end of its own.
                    yield RawBatch(path, kind, [*batch, (number, item)], 0)
                    return
                batch.append((number, item))
                characters += 16 + (len(item) if isinstance(item, str) else len(str(item)))
                if characters >= _BATCH_CHARACTERS or item is None:
                    yield RawBatch(path, kind, batch, raw.tell() if raw.seekable() else 0)
                    batch, characters = [], 0
            # The readers of xz and bz2 stop in silence at a damaged seam between two streams.
            if kind != "parquet" and raw.read(1):
                raise ValueError("bytes follow the end of its compressed stream")
            yield RawBatch(path, kind, batch, storage.status(path).size)
        except (InputError, MemoryError, StoreError, Changed):
            raise
        except Exception as error:  # each decompressor has errors of its own
            raise InputError(
                f"{path}:{number + 1}: the file is cut short or damaged ({error}); fetch it again"
            ) from None


def _open(path: str, raw: io.BufferedReader, reading: Reading, stack: ExitStack) -> tuple[str, Iterator]:
    """The format is told from the first bytes where the name does not say."""
    if raw.peek(4).startswith(b"PAR1") or path.lower().endswith(".parquet"):
        return "parquet", _rows(path, raw, reading.keys)
    if ending(path) == ".parquet":
        raise InputError(f"{path}: Parquet is not read inside an archive; unpack it")
    # pzstd begins its files with a frame that xopen does not know for zstd's.
    stream: Any = xopen(raw, "rb", threads=0, format="zst" if raw.peek(4).startswith(b"P*M\x18") else None)
    start = stream.peek(256)[:256]
    encoding = json.detect_encoding(start)
    opening = start.decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    if "\0" in opening or encoding.endswith(("-le", "-be")):
        raise InputError(f"{path}:1: not text, or UTF-16 without its byte-order mark; save it as UTF-8")
    kind = KINDS.get(ending(path)) or ("json" if opening.startswith("{") else "text")
    if kind == "json" and opening.startswith("["):
        raise InputError(f"{path}:1: a JSON array, not JSON Lines; write one object a line, as `jq -c '.[]'` does")
    if kind == "text" and not reading.text_unit:
        raise NoTextUnit(
            f"{path} is plain text, which does not say where a document ends; give --text-unit file, paragraph "
            "(both keep the newlines) or line, or leave the file out of --input"
        )
    # Bad bytes become lone surrogates, so that they are reported with their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    lines = _lines(stack.enter_context(io.TextIOWrapper(stream, encoding, errors)), reading.limit)
    if kind == "json" or reading.text_unit == "line":
        return kind, ((number, line) for number, line in lines if line is None or line.strip())
    return kind, _joined(lines, reading)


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
        names = file.schema_arrow.names
        columns = [key if key in names else key.partition(".")[0] for key in keys]
        if absent := [column for column in columns if column not in names]:
            first = next((row for group in file.iter_batches(1, use_threads=False) for row in group.to_pylist()), None)
            raise InputError(f"{path}: no column {absent[0]!r}; {_way_on(first or dict.fromkeys(names))}")
        if is_nested := any(pyarrow.types.is_nested(file.schema_arrow.field(column).type) for column in columns):
            columns += [key for key in RECORD_KEYS if key in names]
        groups = file.iter_batches(256, columns=list(dict.fromkeys(columns)), use_threads=False)
        rows = (row for group in groups for row in group.to_pylist())
        yield from enumerate(({key: _present(value) for key, value in r.items()} if is_nested else r for r in rows), 1)
    except pyarrow.ArrowException as error:
        raise ValueError(str(error).strip()) from None


def _present(value: Any, in_list: bool = False) -> Any:
    """Parquet gives each object of a list every field that any of them has."""
    if isinstance(value, list):
        return [_present(item, in_list=True) for item in value]
    if isinstance(value, dict):
        return {key: _present(item, in_list) for key, item in value.items() if not (in_list and item is None)}
    return value


def parse(kind: str, item: Any, reading: Reading) -> list[str | Chat]:
    """One text or chat for each key. Null counts as empty."""
    too_long = f"the document is over the limit of {reading.limit:,} characters; split it, or raise --max-document-mb"
    if item is None:
        raise BadLine(too_long)
    if kind == "text":
        if len(reading.keys) > 1:
            raise InputError("plain text has one text for each document; give one name in --json-keys")
        return [_checked(item, "not valid UTF-8; save the file as UTF-8")]
    record = _object(item) if kind == "json" else item
    texts: list[str | Chat] = []
    for key in reading.keys:
        try:
            text = _value(record, key)
        except KeyError:
            raise BadLine(f"no key {key!r}; {_way_on(record)}") from None
        if is_chat(text):
            if kind == "parquet" and len(str(text)) > reading.limit:
                raise BadLine(too_long)
            texts.append(read_chat(text, record) if text else "")
            continue
        if not isinstance(text, str):
            raise BadLine(f"{key!r} holds a value of type {type(text).__name__}, not text; {_way_on(record)}")
        if len(text) > reading.limit:
            raise BadLine(too_long)
        texts.append(_checked(text, f"{key!r} holds half of a surrogate pair, which is no character"))
    return texts


def _value(record: dict, key: str) -> Any:
    """`a.b` is the key of that name or, without one, the key b of the object under a."""
    outer, _, inner = (key, "", "") if key in record else key.partition(".")
    if record[outer] is None:
        return ""
    if inner and not isinstance(record[outer], dict):
        raise KeyError(key)
    return _value(record[outer], inner) if inner else record[outer]


def _way_on(record: dict) -> str:
    """How to get at the text of a record that has none under --json-keys."""
    for key, turns in record.items():
        if turns and is_chat(turns):
            return f"{key!r} holds a chat, so give --json-keys {shlex.quote(key)}"
    keys = list(islice(_text_keys(record), 20))
    return f"choose --json-keys from {keys}" if keys else "each document must be one string, under a key"


def _text_keys(record: dict, depth: int = 4) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, str | None):
            yield key
        elif isinstance(value, dict) and depth:
            yield from (f"{key}.{inner}" for inner in _text_keys(value, depth - 1))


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


def rows(
    batch: RawBatch, reading: Reading, prepare: Callable[[list[str | Chat]], list] = lambda texts: texts
) -> tuple[dict[int, list], list[str]]:
    """By its number, the texts of each good line; and the message for each one that is skipped.

    `prepare` may put something in a text's place, or raise a ValueError.
    """
    good, bad = {}, []
    for number, item in batch.items:
        try:
            good[number] = prepare(parse(batch.kind, item, reading))
        except ValueError as error:
            bad.append(f"{batch.path}:{number}: {error}")
    if bad and not reading.skip_bad_lines:
        # Where no line has text, skipping would leave nothing.
        raise InputError(bad[0] + " (--skip-bad-lines skips such lines)" * any(map(any, good.values())))
    return good, bad
