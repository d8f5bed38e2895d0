"""Which samples make up each global batch, and the position that a checkpoint keeps."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from megatron_ext.data.blend import Blend
from megatron_ext.data.source import Source


@dataclass(frozen=True)
class Position:
    """How far a run has read. All maps are keyed by the sources' identities."""

    seed: int
    seq_length: int
    # Samples taken from each source, also from those that have since left the blend.
    taken: dict[str, int] = field(default_factory=dict)
    # The current blend's weights, and the samples taken since it began.
    weights: dict[str, int] = field(default_factory=dict)
    blended: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Draw:
    """A global batch: for each row, a source and a sample of it."""

    sources: np.ndarray
    samples: np.ndarray
    after: Position


class Sampler:
    def __init__(self, sources: list[Source], position: Position) -> None:
        self.sources, self.seed, self._seq_length = sources, position.seed, sources[0].seq_length
        self._weights = {source.identity: source.weight for source in sources}
        # Another sequence length cuts other windows. The count of epochs is kept; the order cannot be.
        self._taken = {key: taken * position.seq_length // self._seq_length for key, taken in position.taken.items()}
        # A changed blend starts level: a new source does not catch up on the past.
        blended = position.blended if position.weights == self._weights else {}
        self._blend = Blend(list(self._weights.values()), [blended.get(key, 0) for key in self._weights])

    @property
    def position(self) -> Position:
        blended = dict(zip(self._weights, self._blend.counts, strict=True))
        return Position(self.seed, self._seq_length, dict(self._taken), self._weights, blended)

    def draw(self, size: int) -> Draw:
        chosen = self._blend.take(size)
        samples = []
        for index in chosen:
            key = self.sources[index].identity
            samples.append(self._taken.get(key, 0))
            self._taken[key] = samples[-1] + 1
        return Draw(np.array(chosen), np.array(samples), self.position)

    def read(self, draw: Draw, rows: slice) -> np.ndarray:
        sources, samples = draw.sources[rows], draw.samples[rows]
        tokens = np.empty((len(samples), self._seq_length + 1), np.int64)
        for index in np.unique(sources):
            tokens[sources == index] = self.sources[index].read(samples[sources == index], self.seed)
        return tokens

    def describe(self, draw: Draw) -> Iterator[dict]:
        """All that is needed to read a batch again, for the record of an event."""
        for index, count in Counter(draw.sources.tolist()).items():
            source = self.sources[index]
            yield {
                "path": os.path.abspath(source.file.prefix) if source.file else None,
                "identity": source.identity,
                "first_token": source.first_token,
                "tokens": source.tokens,
                "seq_length": source.seq_length,
                "vocab": source.vocab,
                "eod": source.eod,
                "seed": self.seed,
                "first_sample": int(draw.samples[draw.sources == index][0]),
                "samples": count,
            }
