"""Draws a sweep: the final loss against the swept flag, with a line for each setting of the other flags."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from megatron_ext.metrics import legends
from megatron_ext.metrics.sweep.outcome import Ending
from megatron_ext.metrics.sweep.points import Point, Sweep, best_of, in_order, is_number, words_for

_MARKERS = {Ending.DIVERGED: "x", Ending.UNFINISHED: ">", Ending.NOT_EVALUATED: "s"}
_DASHES = ("-", "--", ":", "-.")
# As shares of the panel: the least room for a tick's label, and the height of a row of runs without a loss.
_TICK_ROOM, _ROW = 0.085, 0.04


def _suits_a_log_axis(values: np.ndarray) -> bool:
    """Rising values, above 0. They span a decade, or their ratios are more even than their differences."""
    if len(values) < 3:
        return False
    ratios, differences = np.diff(np.log(values)), np.diff(values)
    return bool(values[-1] >= 10 * values[0] or ratios.max() / ratios.min() < differences.max() / differences.min())


def _set_axis(axes: Any, values: list[Any]) -> dict[Hashable, float]:
    """Returns each value's place. There is a tick at each value that has room for one."""
    if not all(map(is_number, values)):
        labels = [legends.literal(legends.shortened(words_for(value), 30)) for value in values]
        tilt = {"rotation": 25, "ha": "right"} if len(labels) * max(map(len, labels)) > 60 else {}
        axes.set_xticks(range(len(values)), labels, **tilt)
        axes.set_xlim(-0.5, len(values) - 0.5)
        return {value: place for place, value in enumerate(values)}
    positive = np.array([value for value in values if value > 0], float)
    if values[0] >= 0 and _suits_a_log_axis(positive):
        if values[0]:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.4)
        axes.minorticks_off()
    scale = axes.xaxis.get_transform()
    places = scale.transform(np.array(values, float))
    span, ticks = np.ptp(places) or abs(places[0]) or 1, [0]
    for index, place in enumerate(places):
        ticks += [index] * bool(place - places[ticks[-1]] >= _TICK_ROOM * span)
    axes.set_xticks([values[index] for index in ticks], [f"{values[index]:.6g}" for index in ticks])
    axes.set_xlim(scale.inverted().transform(np.array([places[0] - 0.06 * span, places[-1] + 0.06 * span])))
    return {value: value for value in values}


def _name(sweep: Sweep, point: Point) -> str:
    flags = [
        f"{key} {legends.shortened(words_for(v), 40)}" for key, v in zip(sweep.line_flags, point.line, strict=True)
    ]
    return ", ".join(flags + [f"data {point.data}"] * (not sweep.has_one_data_set))


def _draw_line(axes: Any, line: list[Point], places: dict[Hashable, float], colour: Any, joined: bool) -> Any:
    """It breaks where all the seeds diverged. Each seed is a dot beside the mean."""
    dashes = _DASHES[(line[0].data - 1) % len(_DASHES)] if joined else ""
    line = [point for point in line if point.finished or point.has_diverged]
    means = [point.losses.mean() if point.finished else np.nan for point in line]
    (drawn,) = axes.plot([places[point.value] for point in line], means, f"o{dashes}", color=colour, markersize=5)
    for point in line:
        if len(point.finished) > 1:
            axes.plot([places[point.value]] * len(point.finished), point.losses, ".:", color=colour, alpha=0.5)
    return drawn


def _draw_band(axes: Any, styles: dict[float, list[dict[str, Any]]]) -> None:
    """The runs that have no loss to compare, stacked at their places in a band above all the losses."""
    rows, (bottom, top) = max(map(len, styles.values())), axes.get_ylim()
    band = min(0.4, _ROW * (rows + 1))
    axes.set_yticks([tick for tick in axes.get_yticks() if bottom <= tick <= top])
    axes.set_ylim(bottom, bottom + (top - bottom) / (1 - band))
    axes.axhspan(top, axes.get_ylim()[1], color="0.93", zorder=0)
    for place, own in styles.items():
        for row, style in enumerate(own, 1):
            axes.plot(place, 1 - band * row / (rows + 1), transform=axes.get_xaxis_transform(), **style)


def draw_sweep(sweep: Sweep) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(7.2, 4.4), layout="constrained")
    axes, lines = figure.add_subplot(), sweep.lines()
    values = sorted({point.value for point in sweep.points}, key=in_order)
    places, entries = _set_axis(axes, values), []
    without_loss: dict[float, list[dict[str, Any]]] = defaultdict(list)
    # The marks that were drawn, each with its style.
    marks: dict[str, dict[str, Any]] = {}
    for line, colour in zip(lines, legends.colours(len(lines)), strict=True):
        drawn = _draw_line(axes, line, places, colour, joined=all(map(is_number, values)))
        entries += [(drawn, name)] if (name := _name(sweep, line[0])) else []
        if any(len(point.finished) > 1 for point in line):
            marks["one seed"] = {"marker": ".", "alpha": 0.5}
        if best := best_of(line) or next((point for point in sweep.winners() if point in line), None):
            wins = best in sweep.winners()
            label = ("best" if sweep.has_one_data_set else "best on its data") if wins else "best of its line"
            marks[label] = {"marker": "*" if wins else "o", "markersize": 19 if wins else 11, "fillstyle": "none"}
            axes.plot(places[best.value], best.losses.mean(), color="black", **marks[label])
        for point in line:
            for ending in dict.fromkeys(run.outcome.ending for run in point.others):
                marks[ending.value] = {"marker": _MARKERS[ending], "fillstyle": "none"}
                without_loss[places[point.value]].append(marks[ending.value] | {"color": colour})
    axes.margins(y=0.08)
    if without_loss:
        _draw_band(axes, without_loss)
    axes.set(xlabel=legends.literal(str(sweep.swept)), ylabel=sweep.measure)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(alpha=0.25)
    entries += [(Line2D([], [], color="black", linestyle="", **style), label) for label, style in marks.items()]
    legends.above(figure, entries)
    legends.make_room(figure)
    return figure
