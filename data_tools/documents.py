"""Some whole documents, as the commands pass them on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from megatron_ext.data.origins import RECORD, Origins
from megatron_ext.data.token_file import TokenFile

# The entries of an index, and the tokens, that are read at a time.
STRETCH, BATCH_TOKENS = 2**16, 2**21


class Documents(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    # Of `origins.RECORD`.
    origins: np.ndarray
    # Of chats: a byte for each token.
    mask: np.ndarray | None = None

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)

    def pick(self, order: np.ndarray) -> "Documents":
        ends = self.lengths.cumsum(dtype=np.int64)[order]
        slices = list(map(slice, (ends - self.lengths[order]).tolist(), ends.tolist()))

        def picked(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array[:0], *map(array.__getitem__, slices)])

        mask = None if self.mask is None else picked(self.mask)
        return Documents(picked(self.tokens), self.lengths[order], self.origins[order], mask)

    @staticmethod
    def joined(batches: Sequence["Documents"]) -> "Documents":
        columns = zip(*batches, strict=True)
        return Documents(*(None if column[0] is None else np.concatenate(column) for column in columns))  # type: ignore[arg-type]


def origins_of(files: np.ndarray | int, lines: np.ndarray | Sequence[int]) -> np.ndarray:
    records = np.zeros(len(lines), RECORD)
    records["file"], records["line"] = files, lines
    return records


def numbered(origins: np.ndarray, first: int) -> np.ndarray:
    origins["number"] = first + np.arange(len(origins))
    return origins


def in_batches(lengths: np.ndarray) -> Iterator[slice]:
    """Of about `BATCH_TOKENS` each."""
    ends, first = lengths.cumsum(dtype=np.int64), 0
    while first < len(ends):
        stop = max(first + 1, int(ends.searchsorted(ends[first] - lengths[first] + BATCH_TOKENS, "right")))
        yield slice(first, stop)
        first = stop


def _sequences(file: TokenFile, origins: Origins) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start in range(0, file.sequences, STRETCH):
        yield file.lengths(start, STRETCH), origins.records(start, STRETCH).copy()


def _documents(file: TokenFile, origins: Origins) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Those that have a sequence."""
    for start in range(0, file.documents, STRETCH):
        edges = np.unique(file.document_starts(start, STRETCH + 1))
        first, count = int(edges[0]), int(edges[-1] - edges[0])
        ends = np.append(0, file.lengths(first, count).cumsum(dtype=np.int64))
        yield np.diff(ends[edges - first]).astype("<i4"), origins.records(first, count)[edges[:-1] - first]


class Joined:
    """Token files, one after another. The origins of each are counted on from those before it."""

    def __init__(self, files: Iterable[TokenFile]) -> None:
        self._files = [(file, Origins(file)) for file in files]
        width = max(file.dtype.itemsize + bool(file.chats) for file, _ in self._files)
        self.bytes = sum(width * file.tokens + (4 + RECORD.itemsize) * file.sequences for file, _ in self._files)
        self.names = [name for _, origins in self._files for name in origins.names]

    def batches(self, joins_sentences: bool) -> Iterator[Documents]:
        """A file of Megatron-LM's may have several sequences for a document. They stay so, or become one."""
        names = numbers = 0
        for file, origins in self._files:
            offset = 0
            for lengths, records in (_documents if joins_sentences else _sequences)(file, origins):
                records["file"] += names
                records["number"] += numbers
                for own in in_batches(lengths):
                    span = [(offset, int(lengths[own].sum(dtype=np.int64)))]
                    mask = file.read_mask(span) if file.chats else None
                    yield Documents(file.read(span), lengths[own], records[own], mask)
                    offset += span[0][1]
            names, numbers = names + len(origins.names), numbers + file.sequences
