"""Which source gives the next sample."""

import heapq
from collections.abc import Sequence


class Blend:
    """Keeps every source within one sample of its share, at every point.

    A source's next sample is allowed once its share has reached the samples it gave, and is due when the share
    reaches one more. The earliest due goes first (proportionate-fair scheduling). The choice depends only on the
    counts, so they are the whole state, and it costs log(sources).
    """

    def __init__(self, weights: Sequence[int], counts: Sequence[int] | None = None) -> None:
        self.weights, self.counts = list(weights), list(counts or [0] * len(weights))
        self._total, self._now = sum(weights), sum(self.counts)
        self._waiting = sorted((self._allowed(source), source) for source in range(len(weights)))
        self._ready: list[tuple[int, int]] = []

    def _allowed(self, source: int) -> int:
        return self.counts[source] * self._total // self.weights[source]

    def _due(self, source: int) -> int:
        return -(-(self.counts[source] + 1) * self._total // self.weights[source])

    def take(self, samples: int) -> list[int]:
        if len(self.weights) == 1:
            self.counts[0] += samples
            return [0] * samples
        return [self._next() for _ in range(samples)]

    def _next(self) -> int:
        while self._waiting and self._waiting[0][0] <= self._now:
            _, source = heapq.heappop(self._waiting)
            heapq.heappush(self._ready, (self._due(source), source))
        _, source = heapq.heappop(self._ready)
        self.counts[source] += 1
        self._now += 1
        heapq.heappush(self._waiting, (self._allowed(source), source))
        return source
