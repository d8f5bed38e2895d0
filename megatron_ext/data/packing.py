"""Samples of whole documents. It needs no index: a pool of documents at a time is drawn, and packed by best fit."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from megatron_ext.common.errors import InputError
from megatron_ext.common.seeds import derive_seed
from megatron_ext.data.blocks import BlockOrder, Span
from megatron_ext.data.order import permute
from megatron_ext.data.source import Source

# A pool's last sample is half empty, so a pool fills many. It is drawn in runs of neighbouring documents.
_POOL_SAMPLES, _LEAST_RUNS, _MOST_RUNS = 256, 256, 2**13
_LONGEST_RUN, _BLOCK_RUNS = 16, 64
_DOCUMENTS_FOR_AN_ESTIMATE = 2**14


@dataclass(frozen=True)
class Cursor:
    """How far a source has been packed. A checkpoint keeps it."""

    epoch: int = 0
    # The first run of the pool that is in use.
    run: int = 0
    # Each --seq-length at which that pool has been packed, and the samples taken at it. At a new length, what is left
    # of the pool is packed again, with the next runs.
    taken: tuple[tuple[int, int], ...] = ()
    # So far: the samples, their tokens without the padding, and the chats that were too long for one.
    samples: int = 0
    tokens: int = 0
    too_long: int = 0


def best_fit(documents: Iterable[Span], capacity: int) -> list[list[Span]]:
    """From the longest down, each goes into the fullest sample that has room for it."""
    samples: list[list[Span]] = []
    rooms: list[tuple[int, int]] = []
    for document in sorted(documents, key=lambda span: -span[1]):
        if (place := bisect_left(rooms, (document[1], 0))) < len(rooms):
            room, number = rooms.pop(place)
        else:
            room, number = capacity, len(samples)
            samples.append([])
        samples[number].append(document)
        insort(rooms, (room - document[1], number))
    return samples


def _pieces(documents: Iterable[Span], length: int, are_chats: bool) -> Iterator[Span]:
    """A chat that does not fit is left out. A longer text is cut where each sample is full."""
    for start, count in documents:
        if not are_chats or count <= length + 1:
            yield from ((start + cut, min(length + 1, count - cut)) for cut in range(0, count - 1, length))


class Packer:
    def __init__(self, source: Source, seed: int, cursor: Cursor) -> None:
        self._source, self._key, self.cursor = source, derive_seed(seed, source.identity, "packed"), cursor
        self._documents = source.sequences
        self._run_length = min(_LONGEST_RUN, 1 + len(self._documents) // 2**14)
        self._runs = -(-len(self._documents) // self._run_length)
        # The samples that the pool has left, the last first; and the run that follows it. None before the first take.
        # They are arrays, since a wide blend holds a pool for each source.
        self._left: list[np.ndarray] | None = None
        self._next_run = cursor.run

    def take(self) -> list[Span]:
        if self._left is None:
            self._resume()
        first_epoch = self.cursor.epoch
        while not self._left:
            epochs, run = divmod(self._next_run, self._runs)
            self.cursor, self._next_run = replace(self.cursor, epoch=self.cursor.epoch + epochs, run=run, taken=()), run
            if self.cursor.epoch > first_epoch + 1:
                raise InputError(f"no document of {self._source.name} fits in a sample; raise --seq-length")
            self._resume()
        sample, cursor = _spans(self._left.pop()), self.cursor
        *before, (length, taken) = cursor.taken
        tokens = cursor.tokens + sum(count for _, count in sample)
        self.cursor = replace(cursor, taken=(*before, (length, taken + 1)), samples=cursor.samples + 1, tokens=tokens)
        return sample

    def _resume(self) -> None:
        """Build the pool that the cursor is in."""
        self._left, length = [], self._source.seq_length
        for before, taken in self.cursor.taken:
            self._refill(before)
            del self._left[len(self._left) - taken :]
        if not self.cursor.taken or self.cursor.taken[-1][0] != length:
            too_long = self.cursor.too_long + self._refill(length)
            self.cursor = replace(self.cursor, taken=(*self.cursor.taken, (length, 0)), too_long=too_long)

    def _refill(self, length: int) -> int:
        """Returns the number of chats that it leaves out."""
        documents = [span for sample in self._left or () for span in _spans(sample)] + self._draw(length)
        samples = best_fit(_pieces(documents, length, are_chats := self._source.holds_chats), length + 1)
        order = permute(
            np.arange(len(samples)), len(samples), derive_seed(self._key, self.cursor.epoch, self._next_run)
        )
        self._left = [np.array(samples[number]) for number in order.tolist()]
        return sum(count > length + 1 for _, count in documents) if are_chats else 0

    def _draw(self, length: int) -> list[Span]:
        assert self._source.file
        wanted = _POOL_SAMPLES * length * self._runs // max(1, self._source.tokens)
        wanted, left = min(max(wanted, _LEAST_RUNS), _MOST_RUNS), self._runs - self._next_run
        numbers = range(self._next_run, self._next_run + (wanted if left >= 2 * wanted else left))
        self._next_run = numbers.stop
        # A run is a sample of length 1, in an order of the epoch's own, which begins at another run too.
        key = derive_seed(self._key, "runs", self.cursor.epoch)
        order = BlockOrder(self._runs + 1, 1, key, block=_BLOCK_RUNS)
        starts = ((order.spans(number)[0][0] + key) % self._runs * self._run_length for number in numbers)
        return self._source.file.sequence_spans([self._documents[start : start + self._run_length] for start in starts])


def _spans(sample: np.ndarray) -> list[Span]:
    return [(start, count) for start, count in sample.tolist()]


def estimated_epoch(source: Source) -> tuple[int, int]:
    """Its samples, and its tokens without the chats that are left out, judged by the first documents."""
    assert source.file
    lengths = source.file.lengths(source.sequences.start, min(len(source.sequences), _DOCUMENTS_FOR_AN_ESTIMATE))
    # Fewer of very long ones tell as much.
    lengths = lengths[: 1 + lengths.cumsum().searchsorted(_DOCUMENTS_FOR_AN_ESTIMATE * source.seq_length)].tolist()
    pieces = list(_pieces(((0, count) for count in lengths), source.seq_length, source.holds_chats))
    samples, tokens = len(best_fit(pieces, source.seq_length + 1)), sum(count for _, count in pieces)
    scale = source.tokens / max(1, sum(lengths))
    return max(1, round(samples * scale)), max(1, round(tokens * scale))


def samples_in_first_epoch(source: Source, seed: int, most: int | None) -> int:
    packer, count = Packer(source, seed, Cursor()), 0
    while count != most and packer.take() and not packer.cursor.epoch:
        count += 1
    return count
