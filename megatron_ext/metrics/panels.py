"""Draws runs side by side: a panel for each training curve, and one for each result of their evaluations."""

from dataclasses import replace
from typing import Any

import numpy as np

from megatron_ext.metrics import legends
from megatron_ext.metrics.curves import Evaluations, Result, smoothed, spaced, thinned
from megatron_ext.metrics.phase_marks import mark_phases
from megatron_ext.metrics.view import PlottedRun, View

_FROM_ZERO = ("grad_norm", "lr", "tokens_per_s")


def draw_page(panels: dict[Any, str], runs: list[PlottedRun], view: View) -> tuple[Any, list[str]]:
    """`panels` has the title of each field or result. Returns the figure, and the titles of unfair comparisons."""
    from matplotlib.figure import Figure

    columns = min(len(panels), 2 if len(panels) <= 4 else 3)
    rows = -(-len(panels) // columns)
    figure, unfair = Figure(figsize=(4.6 * columns, 3.2 * rows), layout="constrained"), []
    axes: Any = None
    for number, (panel, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, sharex=axes)
        if isinstance(panel, str):
            _draw_training(axes, panel, runs, view)
        elif not _draw_evaluations(axes, panel, runs, view):
            unfair.append(title)
        axes.grid(alpha=0.25)
        if panel in _FROM_ZERO:
            axes.set_ylim(bottom=0)
    axes.set_xlim(axes.get_xlim())  # so that no mark moves the limits
    figure.supxlabel(view.set_ticks(axes), fontsize="medium")
    entries: dict[str, Any] = {}
    for axes, title in zip(figure.axes, panels.values(), strict=True):
        above = mark_phases(axes, runs, view)
        axes.set_title(legends.literal(legends.shortened(title, 48)), loc="left", y=1, pad=6 + above, fontsize=11)
        entries |= {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    runs_first = sorted(entries, key=lambda label: not label.startswith(" "))
    legends.above(figure, [(entries[label], label) for label in runs_first])
    legends.make_room(figure, more_points=rows * above)
    return figure, unfair


def _draw_training(axes: Any, field: str, runs: list[PlottedRun], view: View) -> None:
    for run in runs:
        iterations, values = run.curves.curve(field)
        if view.smooth > 1 and field != "lr":
            axes.plot(*thinned(*view.shown(run, iterations, values)), color=run.colour, linewidth=0.5, alpha=0.2)
            values = smoothed(values, view.smooth)
        points = thinned(*view.shown(run, iterations, values))
        # The space tells a run from a mark, and shows a name that starts with an underscore.
        style = {"color": run.colour, "linewidth": 1, "label": f" {run.name}"}
        axes.plot(*points, marker="." if len(points[0]) == 1 else "", **style)
        _mark_events(axes, run, view)
    if field == "loss" and len(runs) == 1 and (validation := runs[0].curves.evaluations.get(("valid_loss", ""))):
        for _, iterations, values in validation.stretches():
            points = thinned(*view.shown(runs[0], iterations, values))
            axes.plot(*points, "o", color=runs[0].colour, markerfacecolor="white", label="validation")


def _mark_events(axes: Any, run: PlottedRun, view: View) -> None:
    across = {"transform": axes.get_xaxis_transform(), "color": run.colour}
    for after, style, label in ((run.curves.restarts, ":", "restart"), (run.curves.rollbacks, "--", "rollback")):
        if len(places := view.shown(run, spaced(after) + 0.5)[0]):
            axes.vlines(places, 0, 1, linestyle=style, linewidth=1, label=label, **across)
    iterations, skipped = run.curves.curve("skipped")
    if len(places := view.shown(run, spaced(iterations[skipped > 0]))[0]):
        axes.plot(places, [0.97] * len(places), "x", label="skipped", **across)


def _draw_evaluations(axes: Any, result: Result, runs: list[PlottedRun], view: View) -> bool:
    """The legend has each run's last value. Returns whether those were all measured on the same data."""
    ends: list[tuple[float, str, str, Any]] = []
    for run in runs:
        own, afterwards = run.curves.evaluations.get(result), run.curves.afterwards.get(result)
        if own:
            ends += _draw_stretches(axes, own, run, view, marker="o", markersize=3, linewidth=1.2)
        if afterwards:
            later = replace(run, name=f"{run.name} (--eval-only)")
            ends += _draw_stretches(axes, afterwards, later, view, marker="D", markerfacecolor="white", linewidth=0)
    is_fair = len({digest for _, digest, _, _ in ends} - {""}) <= 1
    # Of a task's metric we do not know which way is better.
    is_ranked = is_fair and result[0] != "task_scores" and len(ends) > 1
    if is_ranked:
        ends.sort(key=lambda end: (np.isnan(end[0]), end[0]))
    if ends:
        entries = [(line, f"{value:#.4g}  {name}") for value, _, name, line in ends]
        legend = legends.below(axes, entries, warning="" if is_fair else "not measured on the same data")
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
