"""A sweep for the terminal: a row for each point, and what to know before trusting the best one."""

import math
from collections.abc import Iterator

from megatron_ext.common import text
from megatron_ext.common.notes import Note, warning
from megatron_ext.metrics.legends import shortened
from megatron_ext.metrics.sweep.outcome import Ending, trained_until
from megatron_ext.metrics.sweep.points import Point, Run, Sweep, best_of, is_number, words_for


def _why_not(run: Run) -> str:
    ending, at, start = run.outcome.ending, trained_until(run.curves), run.curves.starts[-1]
    if ending is Ending.UNFINISHED:
        return f"unfinished, at iteration {at:,}" + f" of {start.last:,}" * (at < start.last < math.inf)
    return ending.value


def _rows(sweep: Sweep, point: Point, standing: str) -> Iterator[list[str]]:
    place = [shortened(words_for(value), 60) for value in (*point.line, point.value)]
    place += [] if sweep.has_one_data_set else [str(point.data) if point.finished else ""]
    if point.finished:
        deviation = f" ± {point.losses.std(ddof=1):.4f}" if len(point.finished) > 1 else ""
        yield [*place, f"{point.losses.mean():.4f}{deviation}", ", ".join(run.name for run in point.finished), standing]
    yield from ([*place, "", run.name, _why_not(run)] for run in point.others)


def _standing(sweep: Sweep, point: Point, line: list[Point]) -> str:
    if point in sweep.winners():
        return "best" if sweep.has_one_data_set else "best on its data"
    return "best of its line" if point is best_of(line) else ""


def _doubts(sweep: Sweep, best: Point) -> Iterator[Note]:
    """About the best point."""
    values = [point.value for line in sweep.lines() if best in line for point in line]
    if len(values) > 2 and all(map(is_number, values)) and best.value in (values[0], values[-1]):
        edge = "smallest" if best.value == values[0] else "largest"
        yield Note(f"the best {sweep.swept}, {words_for(best.value)}, is the {edge} of its line; try going further")
    rivals = [point for point in sweep.points if point.can_win and point.data == best.data and point is not best]
    second = min(rivals, key=lambda point: point.losses.mean(), default=None)
    if second and (repeated := [p.losses.std(ddof=1) for p in (best, second) if len(p.finished) > 1]):
        lead = second.losses.mean() - best.losses.mean()
        if lead < max(repeated):
            yield Note(f"the best point leads by {lead:.4f}, which is less than the standard deviation over seeds")


def _notes(sweep: Sweep) -> Iterator[Note]:
    yield from sweep.notes
    if not sweep.has_one_data_set and sweep.by_validation:
        yield warning(
            "the runs were not all measured on the same validation data, so only rows with one number under `data` "
            "can be compared; evaluate them again with --eval-only, the same data and --full-validation"
        )
    elif not sweep.has_one_data_set:
        yield warning(
            "the runs trained on different data, so only rows with one number under `data` can be compared; "
            "give them the same --valid-data-path"
        )
    elif len({frozenset(run.outcome.data for run in p.finished) for p in sweep.points if p.finished}) > 1:
        yield warning(
            "the points do not all have the same seeds, and the seed draws the validation samples; "
            "run each point with the same seeds, or use --full-validation"
        )
    if any(run.outcome.ending is Ending.NOT_EVALUATED for point in sweep.points for run in point.others):
        yield Note("--loss training also compares the runs that have no validation at their end")
    for best in sweep.winners():
        yield from _doubts(sweep, best)


def describe_sweep(sweep: Sweep) -> str:
    header = [*map(str, [*sweep.line_flags, sweep.swept]), *([] if sweep.has_one_data_set else ["data"])]
    rows = [[*header, sweep.measure, "runs", ""]]
    for line in sweep.lines():
        rows += [row for point in line for row in _rows(sweep, point, _standing(sweep, point, line))]
    cells = [[text.printable(cell).replace("\n", " ") for cell in row] for row in rows]
    return "\n".join([text.table(cells, ""), *map(str, _notes(sweep))])
