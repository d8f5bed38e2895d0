"""Plot runs: their losses, task scores, gradient norm, learning rate and throughput, or a sweep's final losses."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from megatron_ext.common.arguments import Parser, local_path, positive
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note, warning
from megatron_ext.common.text import printable
from megatron_ext.config.flag import spell
from megatron_ext.metrics import legends
from megatron_ext.metrics.curves import Curves, Result
from megatron_ext.metrics.panels import draw_page
from megatron_ext.metrics.sweep.figure import draw_sweep
from megatron_ext.metrics.sweep.points import read_sweep
from megatron_ext.metrics.sweep.table import describe_sweep
from megatron_ext.metrics.view import AXES, PlottedRun, View, estimates, scales

_TRAINING = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate", "tokens_per_s": "tokens/s"}
_RESULTS = {"valid_loss": "validation loss", "valid_loss_by_source": "validation: ", "task_scores": "task: "}
_MOST_OF_A_KIND = 12


def _title(result: Result) -> str:
    return _RESULTS[result[0]] + result[1]


def _names(paths: list[Path]) -> list[str]:
    """The part of each path that tells it from the others."""
    whole = [path.absolute().with_suffix("") for path in paths]
    if len(set(whole)) < len(whole):
        whole = [path.absolute() for path in paths]
    if len({path.name for path in whole}) == 1 < len({path.parent for path in whole}):
        whole = [path.parent for path in whole]
    root = os.path.commonpath([path.parent for path in whole])
    return [str(path.relative_to(root)) for path in whole]


class _Choice:
    """The panels that --panels asks for, up to a number that a page can hold."""

    def __init__(self, patterns: list[str]) -> None:
        self.patterns, self._taken = patterns, Counter[str]()
        self.results: dict[Result, bool] = {}
        self.left_out = 0

    def matches(self, title: str) -> bool:
        return any(fnmatchcase(title, f"*{pattern}*") for pattern in self.patterns)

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
    parser.add_argument("--output", type=local_path, metavar="FILE.png", help="required, except with --against")
    parser.add_argument("--x-axis", choices=tuple(AXES), help="[iteration]")
    parser.add_argument("--smooth", type=positive, metavar="N", help="a running mean over N iterations")
    parser.add_argument(
        "--range",
        type=float,
        nargs=2,
        metavar=("FROM", "TO"),
        help="in the units of the x axis, such as 1e9 inf; for time, in seconds",
    )
    parser.add_argument("--panels", nargs="+", metavar="WORD", help="only panels with these in the title")
    parser.add_argument(
        "--against", metavar="FLAG", help="read a sweep: each run's final loss against a flag, such as lr or PHASE:lr"
    )
    parser.add_argument(
        "--loss", choices=("validation", "training"), help="for --against [validation, if any run ends with one]"
    )
    options = parser.parse_args(argv)
    if options.against is not None:
        if given := [spell(name) for name in ("x_axis", "range", "panels") if getattr(options, name)]:
            raise InputError(f"--against draws one point for each run, and has no use for {given[0]}; remove one")
    elif options.loss:
        raise InputError("--loss chooses the final loss of a sweep; add --against FLAG, or use --panels")
    elif not options.output:
        parser.error("the following arguments are required: --output")
    if options.output and options.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--output {options.output} must end in .png, .svg or .pdf")
    if options.range and not options.range[0] < options.range[1]:
        raise InputError("--range needs a FROM that is below its TO")
    return options


def _runs_in(path: Path, name: str, fields: list[str], wanted: Callable[[Result], bool]) -> dict[str, Curves]:
    """By name. A file may hold several, such as two branches of one run."""
    first = Curves(path, fields, wanted)
    if len(first.runs) <= 1:
        return {name: first}
    named = {}
    for number, (run, branched) in enumerate(first.runs.items(), 1):
        label = f"{name}, run {number}" + ("" if branched is None else f" (a branch from iteration {branched:,})")
        named[label] = first if number == 1 else Curves(path, fields, wanted, run)
    return named


def _read(paths: list[Path], fields: list[str], wanted: Callable[[Result], bool]) -> dict[str, Curves]:
    runs: dict[str, Curves] = {}
    paths, shown = [*{path.absolute(): path for path in paths}.values()], ("loss", "valid_loss", "task_scores")
    for path, name in zip(paths, _names(paths), strict=True):
        found = _runs_in(path, name, [*shown, *fields], wanted)
        if not (found := {label: one for label, one in found.items() if any(map(one.has, shown))}):
            raise InputError(f"{path} has no training records; give a file that a run's --metrics-file wrote")
        runs |= found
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


def _curves(options: Namespace) -> Any:
    """The figure of the runs' curves."""
    view = View(options.x_axis or "iteration", options.smooth or 1, *options.range or ())
    choice = _Choice(options.panels or ["*"])
    curves = _read(options.metrics, [*_TRAINING, *AXES[view.axis]], choice)
    places, colours = scales(curves, view.axis), legends.colours(len(curves))
    runs = [PlottedRun(curves[name], name, colour, places[name]) for name, colour in zip(curves, colours, strict=True)]
    fields = (*_TRAINING, "valid_loss", "task_scores")
    if not any(len(view.shown(run, run.curves.iterations(field))[0]) for run in runs for field in fields):
        raise InputError(f"--range {view.first:g} {view.last:g} holds no record; it counts in the units of --x-axis")
    if not (panels := _panels(runs, choice)):
        raise InputError(f"--panels {' '.join(choice.patterns)}: no title has that; try loss, validation or task")
    figure, unfair = draw_page(panels, runs, view)
    notes = [warning(f"{title} was not measured on the same data in all runs") for title in unfair]
    notes += map(Note, estimates(runs, view.axis))
    if choice.left_out:
        notes.append(Note(f"{choice.left_out:,} more sources or scores are left out; choose them with --panels"))
    for note in notes:
        print(printable(str(note)))
    return figure


def _sweep(options: Namespace) -> Any:
    """Prints the sweep's table. Returns its figure, if one is wanted."""
    runs = _read(options.metrics, [], lambda result: result[0] == "valid_loss")
    sweep = read_sweep(runs, options.against, options.loss, options.smooth)
    print(printable(describe_sweep(sweep)))
    return options.output and draw_sweep(sweep)


def main(argv: Sequence[str]) -> None:
    options = _options(argv)
    if figure := _curves(options) if options.against is None else _sweep(options):
        options.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(options.output, dpi=100)
        print(printable(f"wrote {options.output}"))
