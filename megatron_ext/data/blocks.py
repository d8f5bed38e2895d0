"""The order by blocks: like `order.py` a pure function with no index, but one that reads on where it has read before.

An epoch cuts the source into equal stripes, and shuffles the blocks within each. A lane reads one stripe from its
beginning to its end, and the samples come from the lanes in turn. So a batch has text from all over the source, while
what has been read is one stretch of each lane. When the samples' length changes, what is left of the lanes is joined
and dealt out again, and no token is lost or read twice.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np

from megatron_ext.common.seeds import derive_seed
from megatron_ext.data.order import mix, permute, shift

LANES = 1024
# A lane moves only among the places of its own group: those with its remainder by this.
_GROUPS = 64
BLOCK_TOKENS = 2**20
# The first token, and the count.
Span = tuple[int, int]


def joined(spans: Iterable[Span]) -> list[Span]:
    """Without the empty ones, and with neighbours made one."""
    result: list[Span] = []
    for start, count in spans:
        if result and sum(result[-1]) == start:
            result[-1] = (result[-1][0], result[-1][1] + count)
        elif count:
            result.append((start, count))
    return result


def _scrambled(number: int) -> int:
    """Of 32 bits. It is far cheaper than a hash, and is needed for every sample."""
    number = number * 0x9E3779B97F4A7C15 & 2**64 - 1
    return ((number ^ number >> 29) * 0xBF58476D1CE4E5B9 & 2**64 - 1) >> 32


class _Deal:
    """Some spans, read as one text, cut into windows of one length, and dealt out to the lanes."""

    def __init__(self, spans: list[Span], length: int, key: int) -> None:
        self.spans, self.length, self._key = spans, length, key
        self._edges = [0, *accumulate(count for _, count in spans)]
        self.windows = self._edges[-1] // length
        self.lanes = min(LANES, self.windows)
        self._groups = math.gcd(self.lanes, _GROUPS)

    @property
    def stripes(self) -> np.ndarray:
        """The lanes in the order in which their stripes lie in the text."""
        return np.argsort(mix(np.uint64(self._key) + np.arange(self.lanes, dtype=np.uint64)))

    @property
    def stripe_starts(self) -> np.ndarray:
        """In windows, with the end of the last."""
        return np.append(0, self._given(self.windows).cumsum())

    @cached_property
    def _lane_starts(self) -> memoryview:
        """A view gives single numbers faster than an array."""
        return self.stripe_starts[np.argsort(self.stripes)].data

    def _lane(self, turn: int, place: int) -> int:
        """Each turn takes the lanes in another order, but for the last, in which only the first lanes have a window."""
        if turn == self.windows // self.lanes:
            return place
        return (place + self._groups * _scrambled(self._key + turn * _GROUPS + place % self._groups)) % self.lanes

    def _given(self, windows: int) -> np.ndarray:
        """How many of the first `windows` each stripe gives."""
        turns, more = divmod(windows, self.lanes)
        given = np.full(self.lanes, turns)
        given[slice(more) if windows == self.windows else [self._lane(turns, place) for place in range(more)]] += 1
        return given[self.stripes]

    def window(self, number: int) -> list[Span]:
        turn, place = divmod(number, self.lanes)
        return self._stretch((self._lane_starts[self._lane(turn, place)] + turn) * self.length, self.length)

    def rest(self, taken: int) -> list[Span]:
        """What the first `taken` windows leave."""
        if not taken:
            return self.spans
        starts = (self.stripe_starts[:-1] + self._given(taken)) * self.length
        ends = [*(self.stripe_starts[1:-1] * self.length).tolist(), self._edges[-1]]
        pairs = zip(starts.tolist(), ends, strict=True)
        return joined(span for start, end in pairs for span in self._stretch(start, end - start))

    def _stretch(self, start: int, count: int) -> list[Span]:
        found = []
        while count:
            index = bisect_right(self._edges, start) - 1
            size = min(count, self._edges[index + 1] - start)
            found.append((self.spans[index][0] + start - self._edges[index], size))
            start, count = start + size, count - size
        return found


class _Epoch:
    def __init__(self, number: int, size: int, length: int, block: int, key: int) -> None:
        self.number, self._size, self._key = number, size, derive_seed(key, "blocks", number)
        self.first_deal = deal = _Deal([(0, size - 1)], length, self._key)
        # Later epochs put the stripes elsewhere, and cut the samples at other tokens.
        self._shift = (self._key % deal.windows * length + shift(number, length, key)) if number else 0
        self._block = max(1, block // length) * length
        # In each stripe. What lies beyond them stays at its end.
        self._blocks = deal.windows // deal.lanes * length // self._block
        self._shuffled = lru_cache(64)(self._shuffle)

    def _shuffle(self, block: int) -> int:
        return int(permute(np.array([block]), self._blocks, self._key)[0])

    @cached_property
    def _edges(self) -> memoryview:
        return np.append(self.first_deal.stripe_starts[:-1] * self.first_deal.length, self._size - 1).data

    def in_source(self, spans: list[Span]) -> list[Span]:
        """Where some spans of the epoch's text lie, with the token that follows the last. The source is a ring."""
        found = spans if self._blocks < 2 else self._unshuffled(spans)
        found[-1] = (found[-1][0], found[-1][1] + 1)
        pieces = []
        for start, count in found:
            start = (start + self._shift) % self._size
            beyond = start + count - self._size
            pieces += [(start, count - beyond), (0, beyond)] if beyond > 0 else [(start, count)]
        return joined(pieces) if len(pieces) > 1 else pieces

    def _unshuffled(self, spans: list[Span]) -> list[Span]:
        found, edges = [], self._edges
        for start, count in spans:
            while count:
                stripe = bisect_right(edges, start) - 1
                block, offset = divmod(start - edges[stripe], self._block)
                if block < self._blocks:
                    turned = (self._shuffled(block) + _scrambled(self._key - stripe)) % self._blocks
                    place, size = start + (turned - block) * self._block, min(count, self._block - offset)
                else:
                    place, size = start, min(count, edges[stripe + 1] - start)
                found.append((place, size))
                start, count = start + size, count - size
        return found


class BlockOrder:
    """Of `size` tokens. `earlier` has each length that they were read at before, and the samples taken at it."""

    def __init__(self, size: int, length: int, key: int, earlier: Iterable[Sequence[int]] = (), block: int = 0) -> None:
        self._size, self._key, self._block = size, key, block or BLOCK_TOKENS
        self._epoch = lru_cache(2)(self._new_epoch)
        # The epoch that was under way at the last change of the length, and what was left of it.
        self._begun: _Epoch | None = None
        self._rest = _Deal([], length, key)
        for before, taken in earlier:
            self._rest = _Deal(self._rest.spans, before, key)
            self._begun, deal, number = self._find(taken - 1)
            self._rest = _Deal(deal.rest(number + 1), length, key)

    def _new_epoch(self, number: int, length: int) -> _Epoch:
        return _Epoch(number, self._size, length, self._block, self._key)

    def _find(self, sample: int) -> tuple[_Epoch, _Deal, int]:
        if self._begun and sample < self._rest.windows:
            return self._begun, self._rest, sample
        epochs, number = divmod(sample - self._rest.windows, (self._size - 1) // self._rest.length)
        epoch = self._epoch(epochs + (self._begun.number + 1 if self._begun else 0), self._rest.length)
        return epoch, epoch.first_deal, number

    def spans(self, sample: int) -> list[Span]:
        """The `length + 1` tokens of a sample. There is more than one span where a block ends within it."""
        epoch, deal, number = self._find(sample)
        return epoch.in_source(deal.window(number))


def by_lane(sources: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """An order for a batch's rows in which a group of lanes has about the same place in every batch.

    A node then meets only its own share of the lanes, and need not fetch the others' blocks. With their bits
    reversed, any run of numbers lies evenly over the whole range.
    """
    bits = np.arange(_GROUPS.bit_length() - 1)
    groups = samples + (mix(sources.astype(np.uint64)) % np.uint64(_GROUPS)).astype(np.int64)
    return np.argsort((groups[:, None] >> bits & 1) @ (1 << bits[::-1]), kind="stable")
