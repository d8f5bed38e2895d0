"""Megatron's token files: `P.bin` holds the tokens back to back, and `P.idx` says where each sequence starts.

megatron-core's own reader imports torch and maps both files whole. This one checks them within the second that
flags get, and reads only what it is asked for.
"""

import hashlib
import json
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import path_problem
from megatron_ext.common.objects import is_object_url
from megatron_ext.common.places import absolute
from megatron_ext.common.versions import is_readable
from megatron_ext.config.data_flags import TokenizerFlags
from megatron_ext.data import files
from megatron_ext.data.blocks import Span
from megatron_ext.data.cache import Cache

MAGIC = b"MMIDIDX\0\0"
# Magic, version, token type, sequences, documents + 1. Then int32 lengths, int64 byte offsets, int64 document starts.
HEADER = struct.Struct("<9sQBQQ")
TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
INFO_SUFFIX = ".meta.json"
INFO_VERSION = 3
_MOST_INFO_BYTES, _FINGERPRINTED = 2**20, 4096
# Beside chats. It has a byte for each token, with these bits.
MASK_SUFFIX = ".mask"
LEARNED, BEGINS_CHAT = 1, 2
_COPY_ALL = "copy all files of this prefix again, or run data_tools preprocess"
_REDO = "copy both files again, or run data_tools preprocess"


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65_500 else "<i4")


@dataclass(frozen=True)
class Chats:
    """What an export needs to know of the chats that its model has learned."""

    template: str
    # The ids that end an assistant's turn. The first is that of a last turn with a plain answer.
    turn_ends: list[int]
    # What the template was given under that name.
    eos_token: str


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
    # From version 3. The seed by which the documents are shuffled, if they are.
    seed: int | None = None
    chats: Chats | None = None

    def flags(self) -> TokenizerFlags:
        return TokenizerFlags(**{k: tuple(v) if isinstance(v, list) else v for k, v in self.tokenizer_flags.items()})  # type: ignore[arg-type]

    def dumps(self) -> str:
        return json.dumps({"version": INFO_VERSION, **asdict(self)}, indent=1) + "\n"


class _Column(NamedTuple):
    """Of the index."""

    offset: int
    dtype: np.dtype
    size: int


class TokenFile:
    def __init__(self, prefix: str, cache: Cache | None = None) -> None:
        """The `cache` is for a file in an object store."""
        self.prefix, self._tokens, self._index = _find(prefix, cache)
        self.cache, self.is_remote, self.location = cache, is_object_url(prefix), absolute(self.prefix)
        self.bin, self.idx = self._tokens.path, self._index.path
        self._stamp, self._fingerprint = self._tokens.stamp, ""
        header, _ = self._index.read([(0, min(HEADER.size, self._index.size))])
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise InputError(f"{self.idx} is not a Megatron token index; {_REDO}")
        _, version, code, self.sequences, starts = HEADER.unpack(header)
        if version != 1 or code not in TOKEN_TYPES:
            raise InputError(f"{self.idx} has version {version} and token type {code}, which are unknown; {_REDO}")
        self.dtype, self.documents = np.dtype(TOKEN_TYPES[code]), starts - 1
        expected, found = HEADER.size + 12 * self.sequences + 8 * starts, self._index.size
        if found != expected or not starts:
            raise InputError(f"{self.idx} has {found:,} bytes, and its header promises {expected:,}; {_REDO}")
        self._lengths = _Column(HEADER.size, np.dtype("<i4"), self.sequences)
        self._offsets = _Column(HEADER.size + 4 * self.sequences, np.dtype("<i8"), self.sequences)
        self._starts = _Column(HEADER.size + 12 * self.sequences, np.dtype("<i8"), starts)
        self.tokens = self._check_index()
        # Where --split has cut, so that no search is needed for it.
        self._sequence_at = {self.tokens: self.sequences, 0: 0}
        self.info = self._read_info()
        self.chats = self.info.chats if self.info else None
        self._mask = self._find_mask()

    def _entries(self, column: _Column, starts: Iterable[int], count: int) -> list[np.ndarray]:
        """From each of `starts`, `count` of them, or as many as there are."""
        width, spans = column.dtype.itemsize, [(start, min(count, column.size - start)) for start in starts]
        content, _ = self._index.read([(column.offset + start * width, size * width) for start, size in spans])
        if len(content) != width * sum(size for _, size in spans):
            raise self._replaced()
        entries = np.frombuffer(content, column.dtype)
        return [entries[start:end] for start, end in pairwise([0, *accumulate(size for _, size in spans)])]

    def lengths(self, start: int, count: int) -> np.ndarray:
        return self._entries(self._lengths, [start], count)[0]

    def some_lengths(self, budget: int) -> np.ndarray:
        """Of all sequences, or of `budget` of them from all over the file."""
        spans = _stretches(self.sequences, budget)
        return np.concatenate(self._entries(self._lengths, [start for start, _ in spans], spans[0][1]))

    def document_starts(self, start: int, count: int) -> np.ndarray:
        """The first sequence of each document. Entry `documents` is the end."""
        return self._entries(self._starts, [start], count)[0]

    def _damaged(self) -> InputError:
        return InputError(f"{self.idx} is damaged: its lengths and offsets disagree; {_REDO}")

    def _check_index(self) -> int:
        """Check stretches spread over the index, both ends included, and return the number of tokens."""
        most = 2 if self.is_remote else 16
        end, starts = 0, list(_spread(self.sequences, 4096, most))
        columns = (self._entries(column, starts, 4096) for column in (self._offsets, self._lengths))
        for start, offsets, lengths in zip(starts, *columns, strict=True):
            sizes = lengths.astype(np.int64) * self.dtype.itemsize
            if sizes.min() < 0 or offsets[0] < 0 or (start == 0 and offsets[0]) or _have_gaps(offsets, sizes):
                raise self._damaged()
            end = int(offsets[-1]) + int(sizes[-1])
        starts = list(_spread(self.documents + 1, 4096, most))
        for start, firsts in zip(starts, self._entries(self._starts, starts, 4096), strict=True):
            if firsts.min() < 0 or (start == 0 and firsts[0]) or (np.diff(firsts) < 0).any():
                raise self._damaged()
        if firsts[-1] != self.sequences:
            raise self._damaged()
        if (found := self._tokens.size) != end:
            cause = "is cut short" if found < end else "does not belong to its index"
            raise InputError(f"{self.bin} {cause}: it has {found:,} bytes, and {self.idx} describes {end:,}; {_REDO}")
        return end // self.dtype.itemsize

    def _read_info(self) -> Info | None:
        if not (file := files.find(path := self.prefix + INFO_SUFFIX, self.cache)):
            return None
        try:
            fields = json.loads(file.read([(0, min(file.size, _MOST_INFO_BYTES))])[0])
            if not is_readable(fields.pop("version"), INFO_VERSION):
                raise InputError(f"{path} was written by a later release; upgrade megatron-ext")
            fields["part"] = tuple(fields["part"]) if fields.get("part") else None
            info = Info(**fields | {"chats": Chats(**fields["chats"]) if fields.get("chats") else None})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{path} is damaged; remove it to train without the tokenizer check") from None
        if (info.documents, info.tokens) != (self.documents, self.tokens):
            raise InputError(f"{path} describes other tokens than {self.bin} holds; remove it, or {_REDO}")
        return info

    def _find_mask(self) -> files.File | None:
        path = self.prefix + MASK_SUFFIX
        mask = files.find(path, self.cache) if self.chats or not self.info else None
        if mask and not self.info:
            raise InputError(f"{self.prefix} holds chats, and lacks its {INFO_SUFFIX}; {_COPY_ALL}")
        if self.chats and not (mask and mask.size == self.tokens):
            raise InputError(f"{path}, which says what is learned of the chats, is missing or cut short; {_COPY_ALL}")
        return mask

    def document_offset(self, document: int) -> int:
        """The index of a document's first token. Document `documents` is the end."""
        if document in (0, self.documents):
            return self.tokens if document else 0
        sequence = int(self.document_starts(document, 1)[0])
        self._sequence_at[offset := self.sequence_offset(sequence)] = sequence
        return offset

    def document_span(self, document: int) -> Span:
        first, end = map(self.sequence_offset, self.document_starts(document, 2).tolist())
        return first, end - first

    def document_at(self, token: int) -> int:
        """The one that has this token."""
        sequence = self.sequence_at(token + 1) - 1
        if self.documents == self.sequences:
            return sequence
        return bisect_right(range(self.documents), sequence, key=lambda one: self.document_starts(one, 1)[0]) - 1

    def sequence_offset(self, sequence: int) -> int:
        if not 0 <= sequence <= self.sequences:
            raise self._damaged()
        return self.tokens if sequence == self.sequences else self.sequence_spans([range(sequence, sequence + 1)])[0][0]

    def sequence_at(self, token: int) -> int:
        """The first that begins at this token or later."""
        if token in self._sequence_at:
            return self._sequence_at[token]
        return bisect_left(range(self.sequences), token, key=self.sequence_offset)

    def sequence_spans(self, runs: Sequence[range]) -> list[Span]:
        """Of each sequence in these runs."""
        found, longest = list[Span](), max(map(len, runs), default=0)
        for run, offsets in zip(runs, self._entries(self._offsets, (r.start for r in runs), longest + 1), strict=True):
            edges = [*(offsets // self.dtype.itemsize).tolist(), self.tokens][: len(run) + 1]
            found += [(start, end - start) for start, end in pairwise(edges)]
        if not all(0 <= start <= start + count <= self.tokens for start, count in found):
            raise self._damaged()
        return found

    def read(self, spans: Sequence[Span], reads_on: bool = False) -> np.ndarray:
        """The tokens of each (start, count), joined. They are those of the file as it was when it was opened."""
        tokens, stamp = self._read(spans, reads_on)
        if stamp != self._stamp:
            # A file that was only touched, or restored from a copy, still has the tokens that a resume knows it by.
            if stamp[0] != self._stamp[0] or self._digest() != self._fingerprint:
                raise self._replaced()
            self._stamp = stamp
        return tokens

    def _read(self, spans: Sequence[Span], reads_on: bool = False) -> tuple[np.ndarray, tuple]:
        width = self.dtype.itemsize
        content, stamp = self._tokens.read([(start * width, count * width) for start, count in spans], reads_on)
        if len(content) != width * sum(count for _, count in spans):
            raise self._replaced()
        return np.frombuffer(content, self.dtype), stamp

    def read_mask(self, spans: Sequence[Span], reads_on: bool = False) -> np.ndarray:
        assert self._mask
        if len(content := self._mask.read(spans, reads_on)[0]) != sum(count for _, count in spans):
            raise self._replaced()
        return np.frombuffer(content, np.uint8)

    def learned_share(self, budget: int) -> float:
        """Of the chats' tokens, or of `budget` of them."""
        return float((self.read_mask(_stretches(self.tokens, budget)) & LEARNED).mean())

    def _replaced(self) -> InputError:
        return InputError(
            f"{self.bin} has changed while it was being read; put the old file back, or start again to take the new one"
        )

    def probe(self, budget: int) -> np.ndarray:
        """All tokens if there are at most `budget`, else that many, from all over the file. Of an object, few."""
        return self.read(_stretches(self.tokens, _FINGERPRINTED if self.is_remote else budget))

    def fingerprint(self) -> str:
        """Tells files apart by content, so that a corpus keeps its order and position when it is moved or renamed."""
        self._fingerprint = self._fingerprint or self._digest()
        return self._fingerprint

    def _digest(self) -> str:
        digest = hashlib.sha256(f"{self.documents} {self.tokens}".encode())
        digest.update(self._read(_stretches(self.tokens, _FINGERPRINTED))[0].astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def _stretches(total: int, budget: int) -> list[Span]:
    if total <= budget:
        return [(0, total)]
    return [(start, budget // 16) for start in _spread(total, budget // 16, 16)]


def _have_gaps(offsets: np.ndarray, sizes: np.ndarray) -> bool:
    return bool((np.diff(offsets) != sizes[:-1]).any())


def _spread(total: int, width: int, most: int) -> Iterator[int]:
    """Starts of at most `most` stretches of `width` items, from the first item to the last."""
    stretches = min(most, -(-total // width))
    return (max(0, total - width) * i // max(1, stretches - 1) for i in range(stretches))


def _find(path: str, cache: Cache | None) -> tuple[str, files.File, files.File]:
    """The prefix, the tokens and the index."""
    if problem := path_problem(path, remote=True):
        raise InputError(problem)
    find = partial(files.find, cache=cache)
    for prefix in dict.fromkeys((path, path.removesuffix(".bin"), path.removesuffix(".idx"))):
        if (index := find(prefix + ".idx")) and (tokens := find(prefix + ".bin")):
            return prefix, tokens, index
    absent = next(path + ending for ending in (".idx", ".bin") if not find(path + ending))
    for key in ("text", "messages"):
        if find(f"{path}_{key}_document.idx"):
            raise InputError(f"{absent}: no such file; did you mean {path}_{key}_document?")
    raise InputError(f"{absent}: no such file; give the prefix of the .bin and .idx that data_tools preprocess wrote")
