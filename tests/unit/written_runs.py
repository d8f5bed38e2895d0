"""Metrics files as the trainer writes them, with losses that a test chooses, and `plot` in this process."""

import json

from matplotlib.figure import Figure
from matplotlib.text import Text

from megatron_ext.commands import plot


def start(iteration, last, flags=None, **more):
    event = {"iteration": iteration, "event": "start", "last_iteration": last, "run_id": "a", "world_size": 1}
    return event | ({} if flags is None else {"flags": {"lr": 1e-3} | flags}) | more


def steps(first, last, loss=lambda iteration: 3 + 3 / iteration, **more):
    fields = {"step_time_s": 2, "flops": 1e15, "grad_norm": 1, "lr": 1} | more
    return [{"iteration": i, "consumed_tokens": 100 * i, "loss": loss(i)} | fields for i in range(first, last + 1)]


def validation(iteration, loss, data="d", **more):
    return {"iteration": iteration, "valid_loss": loss, "valid_data": data} | more


def write(path, *parts):
    """Each part is a record or a list of them."""
    records = [record for part in parts for record in (part if isinstance(part, list) else [part])]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def drawn(monkeypatch, *argv):
    """The figure that `plot` would save, laid out."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    plot.main([*map(str, argv), "--output", "unwritten.png"])
    figures[0].draw_without_rendering()
    return figures[0]


def assert_nothing_covers_a_curve(figure):
    """Each legend and each phase's name lies on the page, clear of all the panels and of all other words."""
    legends = [legend for legend in (*figure.legends, *(axes.get_legend() for axes in figure.axes)) if legend]
    words = [text for axes in figure.axes for text in (*axes.texts, axes._left_title) if text.get_text()]
    # An annotation's own box includes its stroke.
    boxes = [legend.get_window_extent() for legend in legends] + [Text.get_window_extent(text) for text in words]
    assert legends
    for number, box in enumerate(boxes):
        assert figure.bbox.padded(1).contains(*box.p0)
        assert figure.bbox.padded(1).contains(*box.p1)
        assert not box.count_overlaps(boxes[:number])
        assert not box.count_overlaps([axes.bbox for axes in figure.axes])
    assert min(axes.bbox.height for axes in figure.axes) > 2 * figure.dpi
    assert min(axes.bbox.width for axes in figure.axes) > 3.3 * figure.dpi
