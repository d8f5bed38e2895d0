"""Plot runs: their loss, validation, task scores, gradient norm, learning rate and throughput."""

import math
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from megatron_ext.common.arguments import Parser, local_path, positive
from megatron_ext.common.errors import InputError
from megatron_ext.common.text import count, printable
from megatron_ext.metrics.curves import Curves, Result
from megatron_ext.metrics.panels import PlottedRun, View, draw_evaluations, draw_training

_TRAINING = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate", "tokens_per_s": "tokens/s"}
_RESULTS = {"valid_loss": "validation loss", "valid_loss_by_source": "validation: ", "task_scores": "task: "}
_MOST_OF_A_KIND = 12


def _title(result: Result) -> str:
    return _RESULTS[result[0]] + result[1]


def _label(words: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return printable(words).replace("$", r"\$")


def _names(paths: list[Path]) -> list[str]:
    """The part of each path that tells it from the others."""
    whole = [path.absolute().with_suffix("") for path in paths]
    if len({path.name for path in whole}) == 1 < len({path.parent for path in whole}):
        whole = [path.parent for path in whole]
    root = os.path.commonpath([path.parent for path in whole])
    # Matplotlib hides a label that starts with an underscore.
    return [" " + _label(str(path.relative_to(root))) for path in whole]


class _Choice:
    """The panels that --panels asks for, up to a number that a page can hold."""

    def __init__(self, patterns: list[str]) -> None:
        self._patterns, self._taken = patterns, Counter[str]()
        self.results: dict[Result, bool] = {}
        self.left_out = 0

    def matches(self, title: str) -> bool:
        return any(fnmatchcase(title, f"*{pattern}*") for pattern in self._patterns)

    def __call__(self, result: Result) -> bool:
        if result not in self.results:
            is_wanted = self.matches(_title(result))
            self._taken[result[0]] += is_wanted
            self.results[result] = is_wanted and self._taken[result[0]] <= _MOST_OF_A_KIND
            self.left_out += is_wanted and not self.results[result]
        return self.results[result]


def _options(argv: Sequence[str]) -> Namespace:
    parser = Parser("megatron-ext plot", __doc__)
    parser.add_argument(
        "metrics", nargs="+", type=local_path, metavar="METRICS.jsonl", help="each run's --metrics-file"
    )
    parser.add_argument("--output", type=local_path, required=True, metavar="FILE.png")
    parser.add_argument("--x-axis", choices=("iteration", "tokens"), default="iteration", help="[iteration]")
    parser.add_argument("--smooth", type=positive, default=1, metavar="N", help="a running mean over N iterations")
    parser.add_argument(
        "--range",
        type=float,
        nargs=2,
        default=(-math.inf, math.inf),
        metavar=("FROM", "TO"),
        help="in the units of the x axis, such as 1e9 inf",
    )
    parser.add_argument(
        "--panels", nargs="+", default=["*"], metavar="WORD", help="only panels with these in the title"
    )
    options = parser.parse_args(argv)
    if options.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--output {options.output} must end in .png, .svg or .pdf")
    if not options.range[0] < options.range[1]:
        raise InputError("--range needs a FROM that is below its TO")
    return options


def _runs_in(path: Path, name: str, fields: list[str], choice: _Choice) -> dict[str, Curves]:
    """By name. A file may hold several, such as two branches of one run."""
    first = Curves(path, fields, choice)
    if len(first.runs) <= 1:
        return {name: first}
    named = {}
    for number, (run, branched) in enumerate(first.runs.items(), 1):
        label = f"{name}, run {number}" + ("" if branched is None else f" (a branch from iteration {branched:,})")
        named[label] = first if number == 1 else Curves(path, fields, choice, run)
    return named


def _read(options: Namespace, view: View, choice: _Choice) -> list[PlottedRun]:
    runs: list[PlottedRun] = []
    fields = [*_TRAINING, "valid_loss", "task_scores", *(["consumed_tokens"] if view.by_tokens else [])]
    for path, name in zip(options.metrics, _names(options.metrics), strict=True):
        found = _runs_in(path, name, fields, choice)
        found = {label: one for label, one in found.items() if any(map(one.has, ("loss", "valid_loss", "task_scores")))}
        if not found:
            raise InputError(f"{path} has no training records; give a file that a run's --metrics-file wrote")
        for label, curves in found.items():
            if view.by_tokens and not len(curves.curve("consumed_tokens")[0]):
                raise InputError(f"{path} does not count its tokens; use --x-axis iteration")
            runs.append(PlottedRun(curves, label, f"C{len(runs)}"))
    if not any(len(view.shown(run, run.curves.iterations(field))[0]) for run in runs for field in fields):
        raise InputError("--range {:g} {:g} holds no record; it counts in the units of --x-axis".format(*options.range))
    return runs


def _panels(runs: list[PlottedRun], choice: _Choice) -> dict[Any, str]:
    """Each one's title, in the order of the page."""
    drawn = {result for run in runs for result in (*run.curves.evaluations, *run.curves.afterwards)}
    results = sorted((r for r in choice.results if r in drawn), key=lambda r: [*_RESULTS].index(r[0]))
    if sum(field == "valid_loss_by_source" for field, _ in choice.results) == 1 and choice.matches("validation loss"):
        results = [result for result in results if result[0] != "valid_loss_by_source"]
    training = _TRAINING | {term: term.replace("_", " ") for run in runs for term in run.curves.terms}
    training = {f: title for f, title in training.items() if any(run.curves.has(f) for run in runs)}
    training = {field: title for field, title in training.items() if choice.matches(title)}
    panels: dict[Any, str] = {"loss": training["loss"]} if "loss" in training else {}
    return panels | {result: _title(result) for result in results} | training


def main(argv: Sequence[str]) -> None:
    options = _options(argv)
    view, choice = View(options.x_axis == "tokens", options.smooth, *options.range), _Choice(options.panels)
    runs = _read(options, view, choice)
    if not (panels := _panels(runs, choice)):
        raise InputError(f"--panels {' '.join(options.panels)}: no title has that; try loss, validation or task")
    from matplotlib.figure import Figure

    columns = min(len(panels), 2 if len(panels) <= 4 else 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.6 * columns, 3.2 * rows), layout="constrained")
    axes: Any = None
    for number, (panel, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, sharex=axes)
        if isinstance(panel, str):
            draw_training(axes, panel, runs, view)
        elif not draw_evaluations(axes, panel, runs, view):
            axes.text(0.02, 0.03, "not measured on the same data", color="red", transform=axes.transAxes)
            print(printable(f"warning: {title} was not measured on the same data in all runs"))
        axes.set_title(_label(title if len(title) <= 48 else f"{title[:12]}…{title[-35:]}"), loc="left", fontsize=11)
        axes.grid(alpha=0.25)
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
        if view.by_tokens:
            axes.xaxis.set_major_formatter(lambda tokens, _: count(tokens).replace(".0", ""))
        if panel in _TRAINING and panel != "loss":
            axes.set_ylim(bottom=0)
    figure.supxlabel(options.x_axis, fontsize="medium")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output, dpi=100)
    if choice.left_out:
        print(f"note: {choice.left_out:,} more sources or scores are left out; choose them with --panels")
    print(printable(f"wrote {options.output}"))
