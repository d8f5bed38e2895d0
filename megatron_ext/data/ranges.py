"""Ranges of tokens, known by their content: whether two overlap, in one token file or across files.

A checkpoint keeps a range as JSON, with its source's `name` and `identity`, and its `landmarks`. A landmark is a few
documents in a row: their lengths, by which an index can be searched, and a digest of their tokens. It also has some
single `documents`, which a shuffle leaves as they are. None of these depends on whether `preprocess` has put a start or
an end token around each document.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import xxhash

from megatron_ext.common import places
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile

Range = dict[str, Any]
_LANDMARKS, _RUN, _DOCUMENTS, _CANDIDATES = 3, 4, 16, 2**16
# Every rank searches, once for each new source. These hold that to about a second.
_MOST_DOCUMENTS_SEARCHED, _MOST_READS, _TOKENS_OF_A_READ = 2**25, 2**14, 2**12
# In an object store each read is a request or two.
_MOST_REMOTE_READS = 2**10
_STRETCH, _READ_AT_ONCE = 2**20, 64


@dataclass(frozen=True)
class Span:
    """A source's identity, taken apart."""

    fingerprint: str
    first: int
    end: int

    @staticmethod
    def of(identity: str) -> "Span | None":
        """None for mock data."""
        match = re.fullmatch(r"(\w+)/(\d+)\+(\d+)/\d+", identity)
        return match and Span(match[1], int(match[2]), int(match[2]) + int(match[3]))


def overlaps(identities: Iterable[str], others: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The pairs that share tokens of one file, or of its copies."""
    by_file = defaultdict(list)
    for other in others:
        if span := Span.of(other):
            by_file[span.fingerprint].append((other, span))
    for identity in identities:
        if own := Span.of(identity):
            pairs = by_file[own.fingerprint]
            yield from (
                (identity, other) for other, span in pairs if max(own.first, span.first) < min(own.end, span.end)
            )


def _frame(source: Source, file: TokenFile) -> list[int]:
    frame = (source.eod, file.info.eod, file.info.bos) if file.info else (source.eod,)
    return [id for id in frame if id is not None]


def _digests(source: Source, file: TokenFile, sequences: np.ndarray) -> list[tuple[int, str]]:
    """Of each document's text: its length, and a digest."""
    spans = file.sequence_spans([range(number, number + 1) for number in sequences.tolist()])
    found, frame = [], _frame(source, file)
    joined = file.read(spans).astype("<i4")
    for start, end in pairwise([0, *accumulate(count for _, count in spans)]):
        if len(tokens := joined[start:end]) > 2:
            text = tokens[int(tokens[0] in frame) : len(tokens) - int(tokens[-1] in frame)]
            found.append((len(text), xxhash.xxh3_64_hexdigest(text.tobytes())))
    return found


def _digests_of_runs(source: Source, file: TokenFile, firsts: list[int]) -> Iterator[str]:
    spans = file.sequence_spans([range(first, first + _RUN) for first in firsts])
    for run in range(0, len(spans), _READ_AT_ONCE * _RUN):
        tokens = file.read(own := spans[run : run + _READ_AT_ONCE * _RUN]).astype("<i4")
        is_text = ~np.isin(tokens, _frame(source, file))
        for start, end in pairwise([0, *accumulate(count for _, count in own)][::_RUN]):
            yield xxhash.xxh3_64_hexdigest(tokens[start:end][is_text[start:end]].tobytes())


def range_of(source: Source, name: str) -> Range:
    landmarks, documents = [], []
    if (file := source.file) and len(sequences := source.sequences) >= _RUN:
        firsts = sorted(set(np.linspace(sequences.start, sequences.stop - _RUN, _LANDMARKS, dtype=int).tolist()))
        for first, digest in zip(firsts, _digests_of_runs(source, file, firsts), strict=True):
            landmarks.append({"lengths": file.lengths(first, _RUN).tolist(), "digest": digest})
        # Each stretch gives the document with its rarest length, which few in another file will have.
        lengths, chosen = file.lengths(sequences.start, min(len(sequences), _CANDIDATES)), []
        _, kinds, counts = np.unique(lengths, return_inverse=True, return_counts=True)
        commonness = counts[kinds] * 2**31 - lengths
        for first, end in pairwise(np.linspace(0, len(lengths), min(_DOCUMENTS, len(lengths)) + 1, dtype=int).tolist()):
            chosen.append(sequences.start + first + commonness[first:end].argmin())
        documents = [list(pair) for pair in dict.fromkeys(_digests(source, file, np.array(chosen)))]
    return {"name": name, "identity": source.identity, "landmarks": landmarks, "documents": documents}


def _keys(lengths: np.ndarray) -> np.ndarray:
    """One number for each run of documents, from the steps between their lengths."""
    steps, count = np.diff(lengths.astype(np.int64)).view(np.uint64), max(0, len(lengths) - _RUN + 1)
    keys = np.zeros(count, np.uint64)
    for shift in range(_RUN - 1):
        keys = keys * np.uint64(65_599) + steps[shift : shift + count]
    return keys


def _places_of(wanted: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`wanted` is sorted."""
    if not len(wanted):
        return np.zeros(0, np.int64)
    return np.flatnonzero(wanted.take(wanted.searchsorted(values), mode="clip") == values)


class _Search:
    def __init__(self, ranges: list[Range], reads: int) -> None:
        self._ranges, self._by_digest = ranges, defaultdict(list)
        for number, one in enumerate(ranges):
            for digest in [*(mark["digest"] for mark in one["landmarks"]), *map(tuple, one.get("documents", ()))]:
                self._by_digest[digest].append(number)
        runs = [_keys(np.array(landmark["lengths"]))[0] for one in ranges for landmark in one["landmarks"]]
        self._runs = np.unique(np.array(runs, np.uint64))
        # With up to two tokens around each.
        self._lengths = np.unique(
            [n + more for one in ranges for n, _ in one.get("documents", ()) for more in range(3)]
        )
        self._reads = max(_DOCUMENTS, reads)

    def shared_with(self, source: Source) -> list[Range]:
        """One landmark tells. Of the single documents it takes a third, since any two corpora have a few in common."""
        file = source.file
        assert file
        sequences, runs, counts = source.sequences, list[int](), np.zeros(len(self._lengths), np.int64)
        # The documents with the rarest of the wanted lengths, and the place of each one's length among those.
        candidates = np.zeros((2, 0), np.int64)
        for start in range(sequences.start, sequences.stop, _STRETCH):
            lengths = file.lengths(start, min(_STRETCH + _RUN - 1, sequences.stop - start))
            runs += (start + _places_of(self._runs, _keys(lengths))[: self._reads - len(runs)]).tolist()
            found = _places_of(self._lengths, lengths[:_STRETCH])
            counts += np.bincount(kinds := self._lengths.searchsorted(lengths[found]), minlength=len(counts))
            candidates = np.hstack([candidates, [start + found, kinds]])
            candidates = candidates[:, np.argsort(counts[candidates[1]], kind="stable")[: self._reads]]
        digests = _digests_of_runs(source, file, runs)
        numbers = {number for digest in digests for number in self._by_digest.get(digest, ())}
        is_read = (1 + self._lengths[candidates[1]] // _TOKENS_OF_A_READ).cumsum() <= self._reads
        documents = set(_digests(source, file, candidates[0, is_read]))
        for number, count in Counter(n for one in documents for n in self._by_digest.get(one, ())).items():
            if count >= max(_RUN, len(self._ranges[number]["documents"]) / 3):
                numbers.add(number)
        shared = (self._ranges[number] for number in sorted(numbers))
        return [one for one in shared if not one["identity"].startswith(file.fingerprint())]


def copies(ranges: list[Range], sources: Iterable[Source]) -> Iterator[tuple[Range, Source]]:
    """The ranges whose text a source in another file has, as after a merge or a shuffle, or when a corpus has grown."""
    ranges = [one for one in ranges if one["landmarks"]]
    files, searched, left = {one["identity"].partition("/")[0] for one in ranges}, [], _MOST_DOCUMENTS_SEARCHED
    for source in sources:
        if (file := source.file) and file.sequences <= left and files - {file.fingerprint()}:
            searched.append(source)
            left -= file.sequences
    is_remote = any(source.is_remote for source in searched)
    search = _Search(ranges, (_MOST_REMOTE_READS if is_remote else _MOST_READS) // max(1, len(searched)))
    for source, shared in zip(searched, places.each(search.shared_with, searched, is_remote), strict=True):
        yield from ((one, source) for one in shared)
