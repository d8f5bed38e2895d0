"""Legends and users' words in a plot. No legend lies inside a panel, so none can cover a curve."""

import textwrap
from collections.abc import Sequence
from typing import Any

from megatron_ext.common.text import printable

# A line that was drawn, and its name.
Entry = tuple[Any, str]
# The characters that fit beside a line's sample, within a panel's width.
_WIDTH = 48
# The inches that the ticks' labels take under a panel.
_TICKS = 0.26


def literal(words: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return printable(words).replace("\n", " ").replace("$", r"\$")


def shortened(words: str, most: int) -> str:
    return words if len(words) <= most else f"{words[: most // 4]}…{words[most // 4 + 1 - most :]}"


def colours(count: int) -> list[Any]:
    """No two are alike."""
    from matplotlib import colormaps

    if count <= 10:
        return [f"C{number}" for number in range(count)]
    return [colormaps["turbo"]((number + 0.5) / count) for number in range(count)]


def _labels(entries: Sequence[Entry]) -> list[str]:
    """Matplotlib hides a label that starts with an underscore."""
    lines = (textwrap.wrap(shortened(printable(name).strip(), 4 * _WIDTH), _WIDTH) for _, name in entries)
    labels = ("\n".join(map(literal, own)) for own in lines)
    return [f" {label}" if label.startswith("_") else label for label in labels]


def below(axes: Any, entries: Sequence[Entry], warning: str = "") -> Any:
    """A panel's own legend."""
    from matplotlib.transforms import ScaledTranslation

    under_ticks = axes.transAxes + ScaledTranslation(0, -_TICKS, axes.figure.dpi_scale_trans)
    labels = _labels(entries)
    legend = axes.legend(
        [line for line, _ in entries],
        labels,
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=under_ticks,
        ncols=2 if len(labels) > 4 and max(map(len, labels)) <= _WIDTH // 2 - 5 else 1,
        title=warning or None,
        title_fontsize="small",
        alignment="left",
        borderaxespad=0,
        fontsize="small",
        frameon=False,
    )
    legend.get_title().set_color("red")
    return legend


def above(figure: Any, entries: Sequence[Entry]) -> None:
    """One legend for the whole page, in as many columns as fit."""
    if labels := _labels(entries):
        widest = 0.7 + 0.075 * max(len(line) for label in labels for line in label.split("\n"))
        columns = max(1, min(len(labels), int(figure.get_figwidth() / widest)))
        lines = [line for line, _ in entries]
        figure.legend(lines, labels, loc="outside upper center", ncols=columns, fontsize="small", frameon=False)


def make_room(figure: Any, more_points: float = 0) -> None:
    """The page grows by the height of its legends, so that they do not squeeze the panels."""
    tallest: dict[int, float] = {}
    for axes in figure.axes:
        if legend := axes.get_legend():
            row = axes.get_subplotspec().rowspan.start
            tallest[row] = max(tallest.get(row, 0), legend.get_window_extent().height)
    pixels = sum(tallest.values()) + sum(legend.get_window_extent().height for legend in figure.legends)
    figure.set_figheight(figure.get_figheight() + pixels / figure.dpi + more_points / 72)
