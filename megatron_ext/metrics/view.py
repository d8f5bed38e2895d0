"""The horizontal axis of a plot: where each iteration of each run lies, in iterations, tokens, seconds or FLOPs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_ext.common.errors import InputError
from megatron_ext.common.text import count, plural
from megatron_ext.metrics.curves import Curves

# For each --x-axis, the fields that it reads.
AXES: dict[str, tuple[str, ...]] = {
    "iteration": (),
    "tokens": ("consumed_tokens",),
    "time": ("step_time_s", "consumed_tokens"),
    "flops": ("flops", "consumed_tokens"),
}
_NOUNS = {"tokens": "tokens", "time": "time", "flops": "FLOPs"}
_TIME_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
# The steps after a gap in a file, from whose cost that of the gap is estimated.
_SAMPLED_STEPS = 100


@dataclass(frozen=True)
class Scale:
    """Some iterations of a run, and the place of each on the axis."""

    iterations: np.ndarray
    places: np.ndarray
    # The iterations that no file records, and whose cost is estimated.
    estimated: int = 0


@dataclass(frozen=True)
class PlottedRun:
    curves: Curves
    name: str
    colour: Any
    # None on an axis of iterations.
    scale: Scale | None = None

    def places(self, iterations: Any) -> np.ndarray:
        if not self.scale:
            return np.asarray(iterations)
        return np.interp(iterations, self.scale.iterations, self.scale.places)


@dataclass(frozen=True)
class View:
    axis: str = "iteration"
    # Iterations in a training curve's running mean.
    smooth: int = 1
    first: float = -np.inf
    last: float = np.inf

    def shown(self, run: PlottedRun, iterations: Any, *values: np.ndarray) -> list[np.ndarray]:
        """Points outside the range are left out, so that the vertical axis fits the rest."""
        places = run.places(iterations)
        return [column[(self.first <= places) & (places <= self.last)] for column in (places, *values)]

    def set_ticks(self, axes: Any) -> str:
        """Returns the axis's title."""
        from matplotlib.ticker import MaxNLocator

        if self.axis == "time":
            low, high = axes.get_xlim()
            name, unit = next((item for item in _TIME_UNITS.items() if high >= 3 * item[1]), ("seconds", 1))
            ticks = [n for n in MaxNLocator(6).tick_values(low / unit, high / unit) if low <= n * unit <= high]
            axes.set_xticks([n * unit for n in ticks], [f"{n:g}" for n in ticks])
            return f"time in training steps ({name})"
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
        if self.axis == "tokens":
            axes.xaxis.set_major_formatter(lambda tokens, _: count(tokens).replace(".0", ""))
        elif self.axis == "flops":
            axes.xaxis.set_major_formatter(lambda flops, _: f"{flops:.4g}".replace("e+0", "e").replace("e+", "e"))
        return _NOUNS.get(self.axis, self.axis)


def _summed(curves: Curves, field: str, parent: Scale | None) -> Scale:
    """The running total of a cost of each step. What the run has abandoned is not in it."""
    iterations, costs = curves.curve(field)
    counted, tokens = curves.curve("consumed_tokens")
    work = np.diff(np.interp(iterations, counted, tokens) if len(counted) else iterations, prepend=0)
    steps = np.diff(iterations, prepend=0)
    # An iteration that was passed over has a `skip` event alone, and cost nothing.
    passed_over = np.searchsorted(np.setdiff1d(curves.skips, iterations), iterations)
    missing = np.maximum(0, steps - 1 - np.diff(passed_over, prepend=0))
    # Each step's tokens. Those of the one after a gap are taken from the next.
    sizes = np.maximum(1, work / np.maximum(1, steps))
    sizes[:-1] = np.where(steps[:-1] > 1, sizes[1:], sizes[:-1])
    branched, before = curves.starts[0].after if curves.starts else 0, np.zeros(len(costs))
    estimated = int(missing.sum())
    if parent and parent.iterations[0] <= branched <= parent.iterations[-1] and branched <= missing[0]:
        before[0], missing[0] = np.interp(branched, parent.iterations, parent.places), missing[0] - branched
        estimated += parent.estimated - branched
    rates = costs / sizes
    for gap in np.flatnonzero(missing):
        unrecorded = max(0, work[gap] - sizes[gap]) * missing[gap] / (steps[gap] - 1)
        before[gap] += unrecorded * np.median(rates[gap : gap + _SAMPLED_STEPS])
    places = np.cumsum(before + costs)
    return Scale(np.insert(iterations, 0, iterations[0] - 1), np.insert(places, 0, before[0]), estimated)


def scales(runs: Mapping[str, Curves], axis: str) -> dict[str, Scale | None]:
    """By the runs' names. A branch goes on from its parent's time or FLOPs, if the parent is among the runs."""
    if axis == "iteration":
        return dict.fromkeys(runs)
    found: dict[str, Scale | None] = {}
    # A parent starts before its branches.
    for name, curves in sorted(runs.items(), key=lambda run: run[1].starts[0].after if run[1].starts else 0):
        if not len(curves.curve(field := AXES[axis][0])[0]):
            raise InputError(f"{name} does not count its {_NOUNS[axis]}; use --x-axis iteration")
        parent = next((found[other] for other in found if curves.parent and runs[other].id == curves.parent), None)
        found[name] = Scale(*curves.curve(field)) if axis == "tokens" else _summed(curves, field, parent)
    return found


def estimates(runs: list[PlottedRun], axis: str) -> Iterator[str]:
    for run in runs:
        if run.scale and run.scale.estimated:
            remedy = "; give its parent's file too" * bool(run.curves.parent)
            yield (
                f"{run.name} has no record of {plural(run.scale.estimated, 'iteration')}, so their {_NOUNS[axis]} "
                f"had to be estimated from the steps that follow{remedy}"
            )
