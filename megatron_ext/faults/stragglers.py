"""Names a rank that is always slow. All ranks take equally long over a step, so each one's own work is timed."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from megatron_ext.runtime import device as devices

_SLOW, _SURVEYS_IN_A_ROW, _TIMED_STRETCHES = 1.3, 3, 64
# A delay below this share of the step is not worth a warning.
_LEAST_SHARE = 0.02


class Pace:
    """Times stretches of work on the device's own clock, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = devices.is_gpu(device)
        self._stretches: dict[str, list[tuple[Any, Any, float]]] = {"layers": [], "update": []}
        self._counts: Counter[str] = Counter()

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def measure(self, kind: str, amount: float) -> Iterator[None]:
        start = self._now()
        yield
        self._counts[kind] += 1
        if amount and len(self._stretches[kind]) < _TIMED_STRETCHES:
            self._stretches[kind].append((start, self._now(), amount))

    def take(self) -> list[float]:
        """For each kind since the last call: the median seconds for a unit of work, and the seconds in all."""
        result = []
        for kind, stretches in self._stretches.items():
            if self._on_gpu:
                timed = [(start.elapsed_time(end) / 1000, n) for start, end, n in stretches if end.query()]
            else:
                timed = [(end - start, n) for start, end, n in stretches]
            total = sum(seconds for seconds, _ in timed) * self._counts.pop(kind, 0) / max(1, len(timed))
            result += [statistics.median([seconds / n for seconds, n in timed] or [np.nan]), total]
            stretches.clear()
        return result


class Stragglers:
    def __init__(self, group: int) -> None:
        self._group = group
        self._streaks: Counter[tuple[int, str]] = Counter()

    def update(self, table: np.ndarray, seconds: float) -> list[tuple[list[int], str]]:
        """`table` has a row for each rank: `Pace.take`, then its wait for data. Returns those newly found slow."""
        slow = {}
        # The ranks of a TP, CP or EP group wait for each other inside a layer, so layers can only convict all of it.
        for work, rows, width in (
            ("its layers take", table[:: self._group, 0:2], self._group),
            ("its update takes", table[:, 2:4], 1),
        ):
            known = np.sort(rows[np.isfinite(rows[:, 0]), 0])
            if len(known) > 1 and known[0] > 0:
                times = rows[:, 0] / known[(len(known) - 1) // 2]
                for index in np.flatnonzero((times > _SLOW) & (rows[:, 1] * (1 - 1 / times) > _LEAST_SHARE * seconds)):
                    slow[int(index) * width, work] = width, f"{work} {times[index]:.1f} times as long as on most ranks"
        for rank in np.flatnonzero(table[:, 4] > 5 * _LEAST_SHARE * seconds):
            slow[int(rank), "data"] = 1, f"it waits for data {min(1, table[rank, 4] / seconds):.0%} of the time"
        self._streaks = Counter({key: self._streaks[key] + 1 for key in slow})
        found = [key for key in slow if self._streaks[key] == _SURVEYS_IN_A_ROW]
        return [(list(range(key[0], key[0] + slow[key][0])), slow[key][1]) for key in found[:4]]
