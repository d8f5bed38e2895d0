"""The documents that a sample is made of, and where they came from."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from megatron_ext.data.blocks import Span
from megatron_ext.data.origins import Origins
from megatron_ext.data.token_file import TokenFile

_origins = lru_cache(1024)(Origins)


class Piece(NamedTuple):
    """Of a document. `place` is that of its first token in the sample."""

    document: int
    place: int
    tokens: int


def pieces(file: TokenFile, spans: Sequence[Span]) -> Iterator[Piece]:
    place = 0
    for start, count in spans:
        document, at = file.document_at(start), start
        while at < start + count:
            end = min(sum(file.document_span(document)), start + count)
            if end > at:
                yield Piece(document, place + at - start, end - at)
            document, at = document + 1, end
        place += count


def origin(file: TokenFile, document: int) -> tuple[str, int]:
    """Its raw file and line. Where those are not recorded, the token file and its number there, from 1."""
    known = _origins(file).of(int(file.document_starts(document, 1)[0]))
    name, _, line = (known or f"{file.bin}:{document + 1}").rpartition(":")
    return name, int(line)
