"""Megatron's token files: `P.bin` holds the tokens back to back, and `P.idx` says where each sequence starts.

megatron-core's own reader imports torch and maps both files whole. This one checks them within the second that
flags get, and reads with `pread`, which holds no file open between batches and lets other threads run.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import is_url, read_small, url_refusal
from megatron_ext.common.versions import is_readable

MAGIC = b"MMIDIDX\0\0"
# Magic, version, token type, sequences, documents + 1. Then int32 lengths, int64 byte offsets, int64 document starts.
HEADER = struct.Struct("<9sQBQQ")
TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
INFO_SUFFIX = ".meta.json"
INFO_VERSION = 2
_REDO = "copy both files again, or run data_tools preprocess"


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65_500 else "<i4")


@dataclass(frozen=True)
class Info:
    """The small file beside the tokens. Files from Megatron-LM have none."""

    tokenizer: str
    tokenizer_fingerprint: str
    # The flags that opened it, so that `inspect` can decode without being told.
    tokenizer_flags: dict
    append_eod: bool
    documents: int
    tokens: int
    # From version 2. The tokenizer's end token, and the token that --prepend-bos put before each document.
    eod: int | None = None
    bos: int | None = None
    # Under --part: its index, the count of parts, and a digest of the input files that were dealt out to them.
    part: tuple[int, int, str] | None = None

    def dumps(self) -> str:
        return json.dumps({"version": INFO_VERSION, **asdict(self)}, indent=1) + "\n"


class TokenFile:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix = _find_prefix(prefix)
        self.bin, self.idx = prefix + ".bin", prefix + ".idx"
        self._stamp, self._fingerprint = _stamp(os.stat(self.bin)), ""
        with open(self.idx, "rb") as file:
            header = file.read(HEADER.size)
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise InputError(f"{self.idx} is not a Megatron token index; {_REDO}")
        _, version, code, self.sequences, starts = HEADER.unpack(header)
        if version != 1 or code not in TOKEN_TYPES:
            raise InputError(f"{self.idx} has version {version} and token type {code}, which are unknown; {_REDO}")
        self.dtype, self.documents = np.dtype(TOKEN_TYPES[code]), starts - 1
        expected, found = HEADER.size + 12 * self.sequences + 8 * starts, os.path.getsize(self.idx)
        if found != expected or not starts:
            raise InputError(f"{self.idx} has {found:,} bytes, and its header promises {expected:,}; {_REDO}")
        with self.index_open():
            self.tokens = self._check_index()
        self.info = self._read_info()

    @contextmanager
    def index_open(self) -> Iterator[None]:
        """For many small reads: on a cluster's file system, opening costs more than reading."""
        try:
            with open(self.idx, "rb", buffering=0) as self._index:
                yield
        finally:
            vars(self).pop("_index", None)

    def _column(self, offset: int, dtype: str, start: int, count: int) -> np.ndarray:
        width = np.dtype(dtype).itemsize
        with nullcontext(self._index) if hasattr(self, "_index") else open(self.idx, "rb", buffering=0) as file:
            return np.frombuffer(os.pread(file.fileno(), count * width, HEADER.size + offset + start * width), dtype)

    def lengths(self, start: int, count: int) -> np.ndarray:
        return self._column(0, "<i4", start, min(count, self.sequences - start))

    def _offsets(self, start: int, count: int) -> np.ndarray:
        return self._column(4 * self.sequences, "<i8", start, min(count, self.sequences - start))

    def document_starts(self, start: int, count: int) -> np.ndarray:
        """The first sequence of each document. Entry `documents` is the end."""
        return self._column(12 * self.sequences, "<i8", start, min(count, self.documents + 1 - start))

    def _damaged(self) -> InputError:
        return InputError(f"{self.idx} is damaged: its lengths and offsets disagree; {_REDO}")

    def _check_index(self) -> int:
        """Check stretches spread over the index, both ends included, and return the number of tokens."""
        end = 0
        for start in _spread(self.sequences, 4096, 16):
            offsets = self._offsets(start, 4096)
            sizes = self.lengths(start, 4096).astype(np.int64) * self.dtype.itemsize
            if sizes.min() < 0 or offsets[0] < 0 or (start == 0 and offsets[0]) or _have_gaps(offsets, sizes):
                raise self._damaged()
            end = int(offsets[-1]) + int(sizes[-1])
        for start in _spread(self.documents + 1, 4096, 16):
            firsts = self.document_starts(start, 4096)
            if firsts.min() < 0 or (start == 0 and firsts[0]) or (np.diff(firsts) < 0).any():
                raise self._damaged()
        if firsts[-1] != self.sequences:
            raise self._damaged()
        if (found := os.path.getsize(self.bin)) != end:
            cause = "is cut short" if found < end else "does not belong to its index"
            raise InputError(f"{self.bin} {cause}: it has {found:,} bytes, and {self.idx} describes {end:,}; {_REDO}")
        return end // self.dtype.itemsize

    def _read_info(self) -> Info | None:
        path = Path(self.prefix + INFO_SUFFIX)
        if not path.exists():
            return None
        try:
            fields = json.loads(read_small("", path, 1))
            if not is_readable(fields.pop("version"), INFO_VERSION):
                raise InputError(f"{path} was written by a later release; upgrade megatron-ext")
            info = Info(**fields | {"part": tuple(fields["part"]) if fields.get("part") else None})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{path} is damaged; remove it to train without the tokenizer check") from None
        if (info.documents, info.tokens) != (self.documents, self.tokens):
            raise InputError(f"{path} describes other tokens than {self.bin} holds; remove it, or {_REDO}")
        return info

    def document_offset(self, document: int) -> int:
        """The index of a document's first token. Document `documents` is the end."""
        return self.sequence_offset(int(self.document_starts(document, 1)[0]))

    def sequence_offset(self, sequence: int) -> int:
        if not 0 <= sequence <= self.sequences:
            raise self._damaged()
        offset = (
            self.tokens if sequence == self.sequences else int(self._offsets(sequence, 1)[0]) // self.dtype.itemsize
        )
        if not 0 <= offset <= self.tokens:
            raise self._damaged()
        return offset

    def read(self, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """The tokens of each (start, count), joined. They are those of the file as it was when it was opened."""
        with open(self.bin, "rb", buffering=0) as file:
            tokens = self._read(file.fileno(), spans)
            if (stamp := _stamp(os.fstat(file.fileno()))) != self._stamp:
                # A file that was only touched, or restored from a copy, still has the tokens that a resume knows it by.
                if stamp[0] != self._stamp[0] or self._digest(file.fileno()) != self._fingerprint:
                    raise self._replaced()
                self._stamp = stamp
        return tokens

    def _read(self, descriptor: int, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        width = self.dtype.itemsize
        content = b"".join(os.pread(descriptor, count * width, start * width) for start, count in spans)
        if len(content) != width * sum(count for _, count in spans):
            raise self._replaced()
        return np.frombuffer(content, self.dtype)

    def _replaced(self) -> InputError:
        return InputError(
            f"{self.bin} has changed while it was being read; put the old file back, or start again to take the new one"
        )

    def _stretches(self, budget: int) -> list[tuple[int, int]]:
        if self.tokens <= budget:
            return [(0, self.tokens)]
        return [(start, budget // 16) for start in _spread(self.tokens, budget // 16, 16)]

    def probe(self, budget: int) -> np.ndarray:
        """All tokens if there are at most `budget`, else that many, from all over the file."""
        return self.read(self._stretches(budget))

    def fingerprint(self) -> str:
        """Tells files apart by content, so that a corpus keeps its order and position when it is moved or renamed."""
        if not self._fingerprint:
            with open(self.bin, "rb", buffering=0) as file:
                self._fingerprint = self._digest(file.fileno())
        return self._fingerprint

    def _digest(self, descriptor: int) -> str:
        digest = hashlib.sha256(f"{self.documents} {self.tokens}".encode())
        digest.update(self._read(descriptor, self._stretches(4096)).astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def _have_gaps(offsets: np.ndarray, sizes: np.ndarray) -> bool:
    return bool((np.diff(offsets) != sizes[:-1]).any())


def _spread(total: int, width: int, most: int) -> Iterator[int]:
    """Starts of at most `most` stretches of `width` items, from the first item to the last."""
    stretches = min(most, -(-total // width))
    return (max(0, total - width) * i // max(1, stretches - 1) for i in range(stretches))


def _find_prefix(path: str) -> str:
    if is_url(path):
        raise InputError(url_refusal(path))
    for prefix in (path, path.removesuffix(".bin"), path.removesuffix(".idx")):
        if os.path.isfile(prefix + ".idx") and os.path.isfile(prefix + ".bin"):
            return prefix
    absent = next(path + ending for ending in (".idx", ".bin") if not os.path.isfile(path + ending))
    if os.path.isfile(f"{path}_text_document.idx"):
        raise InputError(f"{absent}: no such file; did you mean {path}_text_document?")
    raise InputError(f"{absent}: no such file; give the prefix of the .bin and .idx that data_tools preprocess wrote")
