"""Marks a recipe's phases on a panel: a line between each two, and their names above the panel."""

import math
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.metrics.legends import literal, shortened
from megatron_ext.metrics.view import PlottedRun, View

# In points: the names' size, the height of a row of them, and the least width of a panel.
_SIZE, _ROW, _PANEL = 7.5, 10, 260
_GREY = "0.3"


class _Span(NamedTuple):
    name: str
    first: float
    last: float


def _spans(run: PlottedRun) -> list[_Span]:
    """A phase ends between its last iteration and the next."""
    edges = run.places([*(after + 0.5 for after in run.curves.phases), run.curves.reached + 0.5]).tolist()
    return [_Span(name, *edges[number : number + 2]) for number, name in enumerate(run.curves.phases.values())]


def _apart(centres: list[float], widths: list[float]) -> list[float]:
    """Rising places from 0 to 1, moved until no two of these widths overlap."""
    places, edge = list(centres), 0.0
    for index, width in enumerate(widths):
        places[index] = max(places[index], edge + width / 2)
        edge = places[index] + width / 2
    edge = 1.0
    for index, width in reversed(list(enumerate(widths))):
        places[index] = min(places[index], edge - width / 2)
        edge = places[index] - width / 2
    return places


def _write_names(axes: Any, centres: dict[str, float], colours: dict[str, Any]) -> float:
    """Each has a stroke down to the middle of its phase. Returns the points that they take."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    names, font = sorted(centres, key=centres.__getitem__), FontProperties(size=_SIZE)
    words = [shortened(name, 24) for name in names]
    widths = [(text_to_path.get_text_width_height_descent(literal(w), font, False)[0] + 7) / _PANEL for w in words]
    rows = math.ceil(sum(widths))
    while any(sum(widths[row::rows]) > 1 for row in range(rows)):
        rows += 1
    stroke = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0, "relpos": (0.5, 0)}
    for row in range(rows):
        places = _apart([centres[name] for name in names[row::rows]], widths[row::rows])
        for name, word, place in zip(names[row::rows], words[row::rows], places, strict=True):
            where = {"xytext": (place, 7 + _ROW * row), "textcoords": ("axes fraction", "offset points")}
            style = {"ha": "center", "va": "bottom", "size": _SIZE, "color": colours.get(name, _GREY)}
            # The strokes of the upper rows pass behind the lower names.
            layers = {"arrowprops": stroke, "bbox": {"color": "white", "pad": 0.5}, "zorder": 3 + rows - row}
            axes.annotate(literal(word), (centres[name], 1), xycoords="axes fraction", **where, **style, **layers)
    return 7 + _ROW * rows


def mark_phases(axes: Any, runs: list[PlottedRun], view: View) -> float:
    """Call it once the horizontal limits are final. Returns the points that the names take above the panel.

    Where the runs change phases at different places, each run's lines have its colour, and a name has the place
    and the colour of the first run that shows that phase.
    """
    left, right = axes.get_xlim()
    low, high = max(left, view.first), min(right, view.last)
    spans = [_spans(run) for run in runs]
    edges: dict[str, list[float]] = {}
    centres: dict[str, float] = {}
    colours: dict[str, Any] = {}
    for run, own in zip(runs, spans, strict=True):
        for span in own[1:]:
            edges.setdefault(span.name, []).append(span.first)
        for span in own:
            if (first := max(low, span.first)) < (last := min(high, span.last)):
                centres.setdefault(span.name, ((first + last) / 2 - left) / (right - left))
                colours.setdefault(span.name, run.colour)
    agree = all(np.ptp(places) <= (right - left) / 500 for places in edges.values())
    for run, own in zip(runs, spans, strict=True):
        if places := [span.first for span in own[1:] if low < span.first < high]:
            style = {"color": _GREY if agree else run.colour, "linewidth": 0.7, "linestyle": "-.", "zorder": 1}
            axes.vlines(places, 0, 1, transform=axes.get_xaxis_transform(), label="next phase", **style)
    return _write_names(axes, centres, {} if agree else colours) if centres else 0
