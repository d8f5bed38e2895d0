"""Which samples make up each global batch, and the position that a checkpoint keeps."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from megatron_ext.config.schema import Config
from megatron_ext.data.blend import Blend
from megatron_ext.data.blocks import BlockOrder, Span, by_lane
from megatron_ext.data.packing import Cursor, Packer
from megatron_ext.data.source import Samples, Source

_PASSED_AT_ONCE = 2**20


@dataclass(frozen=True)
class Position:
    """How far a run has read. All maps are keyed by the sources' identities, and `packed` by their cursors' names."""

    seed: int
    seq_length: int
    # Samples cut from each source at this length, also from those that have since left the blend.
    taken: dict[str, int] = field(default_factory=dict)
    # The current blend's weights, and the samples taken since it began.
    weights: dict[str, int] = field(default_factory=dict)
    blended: dict[str, int] = field(default_factory=dict)
    # The run's --data-order. In that by blocks: each length before this one, and the samples that were cut at it.
    order: str = "blocks"
    earlier: dict[str, list[list[int]]] = field(default_factory=dict)
    packed: dict[str, Cursor] = field(default_factory=dict)

    @staticmethod
    def first(config: Config) -> "Position":
        return Position(config.model.seed, config.model.seq_length, order=config.data.data_order)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Position":
        """Before version 4 of the checkpoint there was one order."""
        packed = {key: Cursor(**cursor) for key, cursor in fields.get("packed", {}).items()}
        return replace(Position(**fields), order=fields.get("order", "samples"), packed=packed)

    def tokens_read(self, source: Source) -> int:
        """In the way in which it is read now."""
        if source.is_packed:
            return self.packed.get(source.cursor_name, Cursor()).tokens
        cuts = [*self.earlier.get(source.identity, ()), (self.seq_length, self.taken.get(source.identity, 0))]
        return sum(length * taken for length, taken in cuts)


@dataclass(frozen=True)
class Draw:
    """A global batch: for each row, a source and a sample of it."""

    sources: np.ndarray
    samples: np.ndarray
    after: Position
    # By source and sample, the documents of those that are packed.
    packed: dict[tuple[int, int], list[Span]]


class Sampler:
    def __init__(self, sources: list[Source], position: Position) -> None:
        self.sources, self._start, self._seq_length = sources, position, sources[0].seq_length
        self._by_blocks = position.order == "blocks" and bool(sources[0].file)
        self._taken, self._earlier = dict(position.taken), position.earlier
        if position.seq_length != self._seq_length and self._by_blocks:
            cuts = {key: [position.seq_length, taken] for key, taken in position.taken.items() if taken}
            self._earlier = self._earlier | {key: [*self._earlier.get(key, ()), cut] for key, cut in cuts.items()}
            self._taken = dict.fromkeys(position.taken, 0)
        else:  # where another length cuts other windows, only the count of epochs can be kept
            self._taken = {key: taken * position.seq_length // self._seq_length for key, taken in self._taken.items()}
        self._weights = {source.identity: source.weight for source in sources if source.weight}
        # A changed blend starts level: a new source does not catch up on the past.
        blended = position.blended if position.weights == self._weights else {}
        self._blend = Blend(list(self._weights.values()), [blended.get(key, 0) for key in self._weights])
        self._orders: dict[int, BlockOrder] = {}
        self._packers = {
            index: Packer(source, position.seed, position.packed.get(source.cursor_name, Cursor()))
            for index, source in enumerate(sources)
            if source.is_packed
        }

    @property
    def position(self) -> Position:
        start, blended = self._start, dict(zip(self._weights, self._blend.counts, strict=True))
        packed = start.packed | {self.sources[index].cursor_name: one.cursor for index, one in self._packers.items()}
        taken = dict(self._taken)
        return Position(start.seed, self._seq_length, taken, self._weights, blended, start.order, self._earlier, packed)

    def _choose(self, size: int) -> list[int]:
        return self._blend.take(size)

    def draw(self, size: int) -> Draw:
        chosen, samples, packed = self._choose(size), [], {}
        for index in chosen:
            if packer := self._packers.get(index):
                samples.append(packer.cursor.samples)
                packed[index, samples[-1]] = packer.take()
            else:
                key = self.sources[index].identity
                samples.append(self._taken.get(key, 0))
                self._taken[key] = samples[-1] + 1
        sources, numbers = np.array(chosen), np.array(samples)
        rows = by_lane(sources, numbers) if self._by_blocks else slice(None)
        return Draw(sources[rows], numbers[rows], self.position, packed)

    def pass_over(self, size: int) -> None:
        """As draws of so many samples in all would."""
        for done in range(0, size, _PASSED_AT_ONCE):
            for index, count in Counter(self._choose(min(_PASSED_AT_ONCE, size - done))).items():
                if packer := self._packers.get(index):
                    for _ in range(count):
                        packer.take()
                else:
                    key = self.sources[index].identity
                    self._taken[key] = self._taken.get(key, 0) + count

    def spans(self, draw: Draw, row: int) -> list[Span]:
        return self._spans(draw, int(draw.sources[row]), draw.samples[row : row + 1])[0]

    def _spans(self, draw: Draw, index: int, samples: np.ndarray) -> list[list[Span]]:
        source = self.sources[index]
        if source.is_packed:
            return [draw.packed[index, sample] for sample in samples.tolist()]
        if not self._by_blocks:
            return source.windows(samples, self._start.seed)
        if index not in self._orders:
            key, earlier = source.key(self._start.seed), self._earlier.get(source.identity, ())
            self._orders[index] = BlockOrder(source.tokens, self._seq_length, key, earlier)
        found = map(self._orders[index].spans, samples.tolist())
        return [[(source.first_token + start, count) for start, count in spans] for spans in found]

    def samples(self, draw: Draw, rows: slice) -> Samples:
        sources, numbers = draw.sources[rows], draw.samples[rows]
        if len(indices := np.unique(sources).tolist()) == 1:
            return self._of_source(draw, indices[0], numbers)
        shape = len(numbers), self._seq_length + 1
        result = Samples(np.empty(shape, np.int32), np.empty(shape, np.uint8))
        for index in indices:
            own = sources == index
            result.tokens[own], result.marks[own] = self._of_source(draw, index, numbers[own])
        return result

    def _of_source(self, draw: Draw, index: int, samples: np.ndarray) -> Samples:
        if (source := self.sources[index]).file:
            return source.read(self._spans(draw, index, samples), self._by_blocks)
        return source.mock(samples, self._start.seed)

    def read(self, draw: Draw, rows: slice) -> np.ndarray:
        return self.samples(draw, rows).tokens.astype(np.int64)

    def describe(self, draw: Draw) -> Iterator[dict]:
        """All that is needed to read a batch again, for the record of an event."""
        for index in dict.fromkeys(draw.sources.tolist()):
            source, samples = self.sources[index], np.sort(draw.samples[draw.sources == index])
            yield {
                "path": source.file.location if source.file else None,
                "identity": source.identity,
                "first_token": source.first_token,
                "tokens": source.tokens,
                "seq_length": source.seq_length,
                "vocab": source.vocab,
                "eod": source.eod,
                "seed": self._start.seed,
                "first_sample": int(samples[0]),
                "samples": len(samples),
            } | (self._described_spans(draw, index, samples) if source.file else {})

    def _described_spans(self, draw: Draw, index: int, samples: np.ndarray) -> dict:
        spans, source = self._spans(draw, index, samples), self.sources[index]
        excluded = sorted({one for sample in spans for span in sample for one in source.excluded_within(span)})
        return {"spans": spans} | ({"excluded": excluded} if excluded else {})
