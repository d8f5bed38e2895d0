"""Draws runs side by side: a panel for each training curve, and one for each result of their evaluations."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_ext.metrics.curves import Curves, Evaluations, Result, smoothed, spaced, thinned


@dataclass(frozen=True)
class PlottedRun:
    curves: Curves
    name: str
    colour: str


@dataclass(frozen=True)
class View:
    by_tokens: bool = False
    # Iterations in a training curve's running mean.
    smooth: int = 1
    first: float = -np.inf
    last: float = np.inf

    def places(self, run: PlottedRun, iterations: Any) -> np.ndarray:
        if not self.by_tokens:
            return np.asarray(iterations)
        return np.interp(iterations, *run.curves.curve("consumed_tokens"))

    def shown(self, run: PlottedRun, iterations: Any, *values: np.ndarray) -> list[np.ndarray]:
        """Points outside the range are left out, so that the vertical axis fits the rest."""
        places = self.places(run, iterations)
        return [column[(self.first <= places) & (places <= self.last)] for column in (places, *values)]


def draw_training(axes: Any, field: str, runs: list[PlottedRun], view: View) -> None:
    for run in runs:
        iterations, values = run.curves.curve(field)
        if view.smooth > 1 and field != "lr":
            axes.plot(*thinned(*view.shown(run, iterations, values)), color=run.colour, linewidth=0.5, alpha=0.2)
            values = smoothed(values, view.smooth)
        points = thinned(*view.shown(run, iterations, values))
        axes.plot(*points, color=run.colour, linewidth=1, marker="." if len(points[0]) == 1 else "", label=run.name)
        _mark_events(axes, run, view)
    if field == "loss":
        if len(runs) == 1 and (validation := runs[0].curves.evaluations.get(("valid_loss", ""))):
            for _, iterations, values in validation.stretches():
                points = thinned(*view.shown(runs[0], iterations, values))
                axes.plot(*points, "o", color=runs[0].colour, markerfacecolor="white", label="validation")
        handles, labels = axes.get_legend_handles_labels()
        once = dict(zip(labels, handles, strict=True))
        axes.legend(once.values(), once, fontsize="small")


def _mark_events(axes: Any, run: PlottedRun, view: View) -> None:
    across = {"transform": axes.get_xaxis_transform(), "color": run.colour}
    for after, style, label in ((run.curves.starts[1:], ":", "restart"), (run.curves.rollbacks, "--", "rollback")):
        if len(places := view.shown(run, spaced(after) + 0.5)[0]):
            axes.vlines(places, 0, 1, linestyle=style, linewidth=1, label=label, **across)
    iterations, skipped = run.curves.curve("skipped")
    if len(places := view.shown(run, spaced(iterations[skipped > 0]))[0]):
        axes.plot(places, [0.97] * len(places), "x", label="skipped", **across)


def draw_evaluations(axes: Any, result: Result, runs: list[PlottedRun], view: View) -> bool:
    """The legend has each run's last value. Returns whether those were all measured on the same data."""
    ends: list[tuple[float, str, str, Any]] = []
    for run in runs:
        own, afterwards = run.curves.evaluations.get(result), run.curves.afterwards.get(result)
        if own:
            ends += _draw_stretches(axes, own, run, view, marker="o", markersize=3, linewidth=1.2)
        if afterwards:
            later = PlottedRun(run.curves, f"{run.name} (--eval-only)", run.colour)
            ends += _draw_stretches(axes, afterwards, later, view, marker="D", markerfacecolor="white", linewidth=0)
    is_fair = len({digest for _, digest, _, _ in ends} - {""}) <= 1
    # Of a task's metric we do not know which way is better.
    is_ranked = is_fair and result[0] != "task_scores" and len(ends) > 1
    if is_ranked:
        ends.sort(key=lambda end: (np.isnan(end[0]), end[0]))
    if ends:
        labels = [f"{value:#.4g} {name}" for value, _, name, _ in ends]
        legend = axes.legend([line for *_, line in ends], labels, fontsize="small")
        legend.get_texts()[0].set_fontweight("bold" if is_ranked else "normal")
    return is_fair


def _draw_stretches(axes: Any, series: Evaluations, run: PlottedRun, view: View, **style: Any) -> list[Any]:
    """The line breaks where the data changes. Returns the last point's value, digest, name and line, if it shows."""
    end = []
    for digest, iterations, values in series.stretches():
        places, values = view.shown(run, iterations, values)
        if len(places):
            (line,) = axes.plot(*thinned(places, values), color=run.colour, **style)
            end = [(values[-1], digest, run.name, line)]
    return end
