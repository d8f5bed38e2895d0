"""Names a rank that is always slow. All ranks take equally long over a step, so each one's own work is timed."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
import torch

from megatron_ext.runtime import device as devices

# Iterations between the exchanges in which each rank reports its memory and its pace.
REPORT_INTERVAL = 10
_SLOW, _REPORTS_IN_A_ROW, _TIMED_STRETCHES, _MOST_NAMED = 1.3, 3, 64, 4
# A delay below this share of the step is not worth a warning.
_LEAST_SHARE = 0.02

Value = TypeVar("Value", float, np.ndarray)


@dataclass(frozen=True)
class RankReport(Generic[Value]):
    """One rank's figures since its last report. Once they are gathered, each field is an array over the ranks."""

    state_bytes: Value
    memory_bytes: Value
    layer_unit_seconds: Value
    layer_seconds: Value
    update_unit_seconds: Value
    update_seconds: Value
    data_wait_seconds: Value
    # Of the last step. It is shared, since all ranks must reach the same verdict.
    step_seconds: Value


@dataclass(frozen=True)
class Timing:
    # The median for a unit of work, which is NaN if nothing was timed.
    unit_seconds: float
    seconds: float


@dataclass(frozen=True)
class _Stretch:
    start: torch.cuda.Event | float
    end: torch.cuda.Event | float
    units: float

    def seconds(self) -> float | None:
        """None while the GPU is still at work on it."""
        if isinstance(self.start, float) and isinstance(self.end, float):
            return self.end - self.start
        assert isinstance(self.start, torch.cuda.Event) and isinstance(self.end, torch.cuda.Event)
        return self.start.elapsed_time(self.end) / 1000 if self.end.query() else None


class Pace:
    """Times stretches of work on the device's own clock, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = devices.is_gpu(device)
        self._stretches: dict[str, list[_Stretch]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def _now(self) -> torch.cuda.Event | float:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def measure(self, kind: str, units: float) -> Iterator[None]:
        """`kind` is "layers" or "update"."""
        start = self._now()
        yield
        self._counts[kind] += 1
        if units and len(self._stretches[kind]) < _TIMED_STRETCHES:
            self._stretches[kind].append(_Stretch(start, self._now(), units))

    def take(self, kind: str) -> Timing:
        """Since the last call. The stretches that were timed stand for all."""
        stretches, count = self._stretches.pop(kind, []), self._counts.pop(kind, 0)
        timed = [(seconds, one.units) for one in stretches if (seconds := one.seconds()) is not None]
        if not timed:
            return Timing(np.nan, 0.0)
        median = statistics.median(seconds / units for seconds, units in timed)
        return Timing(median, count * statistics.fmean(seconds for seconds, _ in timed))


@dataclass(frozen=True)
class Straggler:
    """It equals that of another report if the same ranks are slow at the same work."""

    ranks: range
    work: str
    cause: str = field(compare=False)


class Stragglers:
    def __init__(self, group: int) -> None:
        """`group` is the number of neighbouring ranks that wait for each other inside a layer, by TP, CP or EP."""
        self._group = group
        self._streaks: Counter[Straggler] = Counter()

    def update(self, reports: RankReport[np.ndarray]) -> list[Straggler]:
        """Those that have now been slow for long enough. Each is returned once."""
        period = REPORT_INTERVAL * reports.step_seconds.max()
        slow = [
            *_slow_at("its layers take", reports.layer_unit_seconds, reports.layer_seconds, self._group, period),
            *_slow_at("its update takes", reports.update_unit_seconds, reports.update_seconds, 1, period),
            *_waiting_for_data(reports.data_wait_seconds, period),
        ]
        self._streaks = Counter({one: self._streaks[one] + 1 for one in slow})
        return [one for one in slow if self._streaks[one] == _REPORTS_IN_A_ROW][:_MOST_NAMED]


def _slow_at(
    work: str, unit_seconds: np.ndarray, seconds: np.ndarray, group: int, period: float
) -> Iterator[Straggler]:
    """The first rank of each group stands for all of it."""
    unit_seconds, seconds = unit_seconds[::group], seconds[::group]
    known = np.sort(unit_seconds[np.isfinite(unit_seconds)])
    if len(known) < 2 or known[0] <= 0:
        return
    ratios = unit_seconds / known[(len(known) - 1) // 2]
    delays = seconds * (1 - 1 / ratios)
    for index in np.flatnonzero((ratios > _SLOW) & (delays > _LEAST_SHARE * period)):
        cause = f"{work} {ratios[index]:.1f} times as long as on most ranks"
        yield Straggler(range(index * group, (index + 1) * group), work, cause)


def _waiting_for_data(seconds: np.ndarray, period: float) -> Iterator[Straggler]:
    for rank in np.flatnonzero(seconds > 5 * _LEAST_SHARE * period):
        cause = f"it waits for data {min(1, seconds[rank] / period):.0%} of the time"
        yield Straggler(range(rank, rank + 1), "data", cause)
