"""Ranges of tokens, known by their content: whether two overlap, in one token file or across files.

A checkpoint keeps a range as JSON, with its source's `name` and `identity`, and its `landmarks`. A landmark is a few
documents in a row: their lengths, by which an index can be searched, and a digest of their tokens. Neither depends on
whether `preprocess` has put a start or an end token around each document.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile

Range = dict[str, Any]
_LANDMARKS, _DOCUMENTS = 3, 4
# Every rank searches, once for each new source. These hold that to about a second.
_MOST_DOCUMENTS_SEARCHED, _MOST_PLACES_READ = 2**25, 2**14
_STRETCH = 2**20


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


def _sequences(source: Source, file: TokenFile) -> range:
    ends = (source.first_token, source.first_token + source.tokens)
    with file.index_open():
        return range(*(bisect_left(range(file.sequences), end, key=file.sequence_offset) for end in ends))


def _digest(source: Source, file: TokenFile, sequence: int, lengths: Iterable[int]) -> str:
    tokens = file.read([(file.sequence_offset(sequence), int(sum(lengths)))]).astype("<i4")
    frame = (source.eod, file.info.eod, file.info.bos) if file.info else (source.eod,)
    return xxhash.xxh3_64_hexdigest(tokens[~np.isin(tokens, [id for id in frame if id is not None])].tobytes())


def range_of(source: Source, name: str) -> Range:
    landmarks = []
    if (file := source.file) and len(sequences := _sequences(source, file)) >= _DOCUMENTS:
        for first in sorted(
            set(np.linspace(sequences.start, sequences.stop - _DOCUMENTS, _LANDMARKS, dtype=int).tolist())
        ):
            lengths = file.lengths(first, _DOCUMENTS).tolist()
            landmarks.append({"lengths": lengths, "digest": _digest(source, file, first, lengths)})
    return {"name": name, "identity": source.identity, "landmarks": landmarks}


def _keys(lengths: np.ndarray) -> np.ndarray:
    """One number for each run of documents, from the steps between their lengths."""
    steps, count = np.diff(lengths.astype(np.int64)).view(np.uint64), len(lengths) - _DOCUMENTS + 1
    keys = np.zeros(count, np.uint64)
    for shift in range(_DOCUMENTS - 1):
        keys = keys * np.uint64(65_599) + steps[shift : shift + count]
    return keys


def copies(ranges: list[Range], sources: Iterable[Source]) -> Iterator[tuple[Range, Source]]:
    """The ranges of which a source in another file has a landmark, as after a merge, or when a corpus has grown."""
    wanted = defaultdict(list)
    for one in ranges:
        for landmark in one["landmarks"]:
            wanted[landmark["digest"]].append(one)
    runs = [_keys(np.array(landmark["lengths"]))[0] for one in ranges for landmark in one["landmarks"]]
    keys, documents_left, places_left = np.array(runs, np.uint64), _MOST_DOCUMENTS_SEARCHED, _MOST_PLACES_READ
    for source in sources if wanted else ():
        if not (file := source.file) or file.sequences > documents_left:
            continue
        documents_left -= file.sequences
        sequences = _sequences(source, file)
        for start in range(sequences.start, sequences.stop - _DOCUMENTS + 1, _STRETCH):
            lengths = file.lengths(start, min(_STRETCH + _DOCUMENTS - 1, sequences.stop - start))
            for place in np.flatnonzero(np.isin(_keys(lengths), keys))[:places_left].tolist():
                places_left -= 1
                found = wanted.get(_digest(source, file, start + place, lengths[place : place + _DOCUMENTS]), ())
                yield from ((one, source) for one in found if not one["identity"].startswith(file.fingerprint()))
