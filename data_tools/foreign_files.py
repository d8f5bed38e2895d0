"""The token files of other tools: where their tokens are, how wide they are, and whether the files are whole."""

import csv
import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from data_tools import storage
from data_tools.documents import BATCH_TOKENS
from data_tools.storage import open_input
from megatron_ext.common.errors import InputError

ENDINGS = {"datatrove": ".ds", "dolma": ".npy", "llm.c": ".bin", "nanogpt": ".bin"}
# llm.c's magic number, and its version and bytes in a token: for GPT-2, and for Llama 3.
_LLM_C = {20240520: (1, 2), 20240801: (7, 4)}
_LLM_C_QUESTIONS, _LLM_C_HEADER = 20240522, 1024
_ROWS = 2**14
_AGAIN = "copy it again"


def size_of(path: str) -> int | None:
    """None if there is no such file."""
    return storage.status(path).size if storage.is_file(path) else None


class Origins(NamedTuple):
    """Document i is from `names[files[i]]`, where it is line or document `lines[i]`, counted from 1."""

    names: list[str]
    files: np.ndarray
    lines: np.ndarray

    @classmethod
    def counted(cls, name: str, before: int, count: int) -> "Origins":
        return cls([name], np.zeros(count, np.int64), before + 1 + np.arange(count))

    def take(self, which: slice | np.ndarray) -> "Origins":
        return Origins(self.names, self.files[which], self.lines[which])


@dataclass(frozen=True)
class Shard:
    path: str
    format: str
    # The bytes of one token.
    width: int
    tokens: int
    # The file that says where each document ends. Without one, a token says so.
    index: str | None = None
    # The tokenizer's name, where the format records it.
    made_by: str = ""

    @property
    def offset(self) -> int:
        return _LLM_C_HEADER if self.format == "llm.c" else 0


def _beginning(path: str, count: int) -> bytes:
    with open_input(path) as file:
        return file.read(count)


def _magic(path: str) -> int:
    return int.from_bytes(_beginning(path, 4), "little")


def _dolma_index(path: str) -> str:
    return f"{path.removesuffix('.npy')}.csv.gz"


def certain_format(path: str) -> str | None:
    if _magic(path) in (*_LLM_C, _LLM_C_QUESTIONS):
        return "llm.c"
    if path.endswith(".ds"):
        return "datatrove"
    return "dolma" if path.endswith(".npy") and size_of(_dolma_index(path)) is not None else None


def open_shard(path: str, format: str | None, width: int | None) -> Shard:
    """`format` and `width` are what the user gave, if anything."""
    if (size := size_of(path)) is None:
        raise InputError(f"{path} is a broken link, or no regular file; mend it, or leave it out of --input")
    if _beginning(path, 6) == b"\x93NUMPY":
        raise InputError(
            f"{path} has NumPy's header, which dolma does not write; save its tokens with "
            "numpy.load(path).astype('<u4').tofile('tokens.bin'), and give --format nanogpt --token-bytes 4"
        )
    certain = certain_format(path)
    if format and certain and format != certain:
        raise InputError(f"{path} is a file of {certain}, not of {format}; give --format {certain}, or leave it out")
    if not (format := format or certain):
        likely = "dolma" if path.endswith(".npy") else "nanogpt"
        raise InputError(f"{path} does not say which tool wrote it; give --format, as in --format {likely}")
    if format == "llm.c":
        shard = _llm_c(path, size)
    elif format == "datatrove":
        shard = _datatrove(path, size, width)
    elif format == "dolma":
        shard = _dolma(path, size, width)
    else:
        shard = _bare(path, format, size, width or 2)
    if width and shard.tokens and shard.width != width:
        raise InputError(f"{path} has tokens of {shard.width} bytes, not {width}; leave out --token-bytes")
    return shard


def _llm_c(path: str, size: int) -> Shard:
    magic, version, tokens = struct.unpack("<3i", _beginning(path, 12).ljust(12, b"\0"))
    if magic == _LLM_C_QUESTIONS:
        raise InputError(f"{path} holds llm.c's evaluation questions, not documents; leave it out of --input")
    if magic not in _LLM_C:
        raise InputError(f"{path} lacks llm.c's header; for bare tokens, give --format nanogpt")
    known, width = _LLM_C[magic]
    if size < _LLM_C_HEADER:
        raise InputError(f"{path} is cut short within its header; {_AGAIN}")
    if version != known:
        raise InputError(f"{path} has version {version} of llm.c's header, and only {known} is read; {_AGAIN}")
    if size != (expected := _LLM_C_HEADER + tokens * width):
        raise InputError(f"{path} has {size:,} bytes, and its header promises {expected:,}; {_AGAIN}")
    return Shard(path, "llm.c", width, tokens)


def _bare(path: str, format: str, size: int, width: int) -> Shard:
    if size % width:
        fix = _AGAIN if size % 2 else f"check --token-bytes, or {_AGAIN}"
        raise InputError(f"{path} has {size:,} bytes, and so ends within a token of {width} bytes; {fix}")
    return Shard(path, format, width, size // width)


def _unindexed(path: str, format: str, size: int, width: int | None, index: str) -> Shard:
    if not width:
        raise InputError(
            f"{path} does not say how wide its tokens are; put {index} beside it, or give --token-bytes 2 or 4"
        )
    return _bare(path, format, size, width)


def _width(path: str, size: int, record: str, tokens: int, widths: tuple[int, ...] = (2, 4)) -> int:
    for width in widths:
        if size == tokens * width:
            return width
    raise InputError(
        f"{path} has {size:,} bytes, and {record} describes {tokens:,} tokens of {' or '.join(map(str, widths))} "
        "bytes; one of them is cut short or is from another run, so copy both again"
    )


def _datatrove(path: str, size: int, width: int | None) -> Shard:
    index, metadata = f"{path}.index", f"{path}.metadata"
    made_by, widths = "", tuple[int, ...]((2, 4))
    if size_of(metadata) is not None:
        first, count, *_ = [*_beginning(metadata, 2**16).decode(errors="replace").splitlines(), "", ""]
        if not (count.isdecimal() and len(count) < 20):
            raise InputError(f"{metadata} has no count of tokens on its second line; {_AGAIN}, or remove it")
        # Early releases wrote only the tokenizer's name.
        made_by, widths = (first[:-2], (int(first[-1]),)) if first.endswith(("|2", "|4")) else (first, widths)
        width = _width(path, size, metadata, int(count), widths)
        widths = (width,)
    if size_of(index) is None:
        shard = _unindexed(path, "datatrove", size, width, index)
        return Shard(path, "datatrove", shard.width, shard.tokens, made_by=made_by)
    tokens = _last_end("datatrove", path, index)
    return Shard(path, "datatrove", _width(path, size, index, tokens, widths), tokens, index, made_by)


def _dolma(path: str, size: int, width: int | None) -> Shard:
    if size_of(index := _dolma_index(path)) is None:
        return _unindexed(path, "dolma", size, width, index)
    tokens = _last_end("dolma", path, index)
    # dolma makes each file at its full size, and does not shrink one that got no document.
    if not tokens and not any(_beginning(path, 2**12)):
        return Shard(path, "dolma", 2, 0, index)
    return Shard(path, "dolma", _width(path, size, index, tokens), tokens, index)


def _last_end(format: str, path: str, index: str) -> int:
    return max((int(ends[-1]) for ends, _ in document_ends(format, path, index)), default=0)


def document_ends(format: str, path: str, index: str) -> Iterator[tuple[np.ndarray, Origins]]:
    """For some documents at a time: the count of tokens in the file up to the end of each, and its origin."""
    return _dolma_ends(index) if format == "dolma" else _datatrove_ends(path, index)


def _datatrove_ends(path: str, index: str) -> Iterator[tuple[np.ndarray, Origins]]:
    documents = last = 0
    with open_input(index) as file:
        while content := file.read(8 * _ROWS):
            ends = np.frombuffer(content, "<i8", len(content) // 8)
            if len(content) % 8 or ends.min() < 0 or np.diff(ends, prepend=last).min() < 0:
                raise InputError(f"{index} is cut short or damaged; {_AGAIN}")
            yield ends, Origins.counted(path, documents, len(ends))
            documents, last = documents + len(ends), int(ends[-1])


def _dolma_ends(index: str) -> Iterator[tuple[np.ndarray, Origins]]:
    documents = last = 0
    with open_input(index) as file, io.TextIOWrapper(gzip.open(file), "utf-8", "surrogateescape", "") as lines:
        reader = filter(None, csv.reader(lines))
        try:
            while rows := list(islice(reader, _ROWS)):
                if set(map(len, rows)) != {5}:
                    raise ValueError("a row is not start, end, id, path and line")
                columns = list(zip(*rows, strict=True))
                # dolma counts lines from 1, as we do.
                starts, ends, numbers = (np.fromiter(map(int, columns[i]), np.int64) for i in (0, 1, 4))
                if (odd := (starts != np.append(last, ends[:-1])) | (ends < starts)).any():
                    raise ValueError(f"row {documents + odd.argmax() + 1:,} does not follow the one before it")
                names = {name: number for number, name in enumerate(dict.fromkeys(columns[3]))}
                yield ends, Origins([*names], np.fromiter(map(names.__getitem__, columns[3]), np.int64), numbers)
                documents, last = documents + len(rows), int(ends[-1])
        except (ValueError, OverflowError, EOFError, csv.Error, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{index} is cut short or damaged ({error}); {_AGAIN}") from None


def masked_tokens(shard: Shard) -> int:
    """How many tokens datatrove's loss file, with a byte for each token, keeps out of the loss."""
    path, masked = f"{shard.path}.loss", 0
    if shard.format != "datatrove" or (size := size_of(path)) is None:
        return 0
    if size != shard.tokens:
        raise InputError(f"{path} has {size:,} bytes for {shard.tokens:,} tokens; {_AGAIN}, or remove it")
    with open_input(path) as file:
        while content := file.read(BATCH_TOKENS):
            masked += content.count(0)
    return masked
