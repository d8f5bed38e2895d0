"""Plot loss, gradient norm, learning rate and throughput, with restarts and skips marked."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_ext.arguments import Parser
from megatron_ext.errors import InputError
from megatron_ext.metrics import records
from megatron_ext.metrics.records import Record

_PANELS = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate", "tokens_per_s": "tokens/s"}


def _points(run: list[Record], field: str) -> tuple[list[int], list[float]]:
    kept = [record for record in records.curve(run, field) if isinstance(record[field], int | float)]
    return [record["iteration"] for record in kept], [record[field] for record in kept]


def _draw(panels: dict[str, Any], run: list[Record], name: str, colour: str) -> None:
    starts = [record["iteration"] - 0.5 for record in run if record.get("event") == "start"][1:]
    rollbacks = [record["to_iteration"] + 0.5 for record in run if record.get("event") == "rollback"]
    skips = [record["iteration"] for record in records.curve(run) if record.get("skipped")]
    for field, axes in panels.items():
        points = _points(run, field)
        axes.plot(*points, color=colour, linewidth=1, marker="." * (len(points[0]) == 1), label=name)
        across = {"transform": axes.get_xaxis_transform(), "color": colour}
        for places, style, label in ((starts, ":", "restart"), (rollbacks, "--", "rollback")):
            if places:
                axes.vlines(places, 0, 1, linestyle=style, linewidth=1, label=label, **across)
        if skips:
            axes.plot(skips, [0.97] * len(skips), "x", label="skipped", **across)
    if (validation := _points(run, "valid_loss"))[0]:
        panels["loss"].plot(*validation, "o", color=colour, markerfacecolor="white", label="validation")


def _names(paths: list[Path]) -> list[str]:
    """The part of each path that tells it from the others."""
    whole = [path.absolute().with_suffix("") for path in paths]
    root = os.path.commonpath([path.parent for path in whole])
    # Matplotlib reads text between dollar signs as a formula, and hides a label that starts with an underscore.
    return [" " + str(path.relative_to(root)).replace("$", r"\$") for path in whole]


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext plot", __doc__)
    parser.add_argument("metrics", nargs="+", type=Path, metavar="METRICS.jsonl")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.png")
    options = parser.parse_args(argv)
    if options.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--output {options.output} must end in .png, .svg or .pdf")
    runs = [list(records.read(path)) for path in options.metrics]
    if empty := [path for path, run in zip(options.metrics, runs, strict=True) if not records.curve(run)]:
        raise InputError(f"{empty[0]} has no training records; give a file that a run's --metrics-file wrote")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = dict(zip(_PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    for index, (run, name) in enumerate(zip(runs, _names(options.metrics), strict=True)):
        _draw(panels, run, name, f"C{index}")
    for field, axes in panels.items():
        axes.set_title(_PANELS[field], loc="left")
        axes.grid(alpha=0.25)
        axes.xaxis.get_major_locator().set_params(integer=True)
        if field != "loss":
            axes.set_ylim(bottom=0)
    figure.supxlabel("iteration", fontsize="medium")
    handles, labels = panels["loss"].get_legend_handles_labels()
    once = dict(zip(labels, handles, strict=True))
    panels["loss"].legend(once.values(), [label.strip() for label in once], fontsize="small")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output, dpi=100)
    print(f"wrote {options.output}")
