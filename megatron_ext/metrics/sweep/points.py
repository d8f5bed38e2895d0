"""Groups the runs of a sweep into points and lines, so that only what can be compared is compared."""

import difflib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note, warning
from megatron_ext.config.flag import shown, spell
from megatron_ext.metrics.curves import Curves
from megatron_ext.metrics.sweep import outcome, settings
from megatron_ext.metrics.sweep.outcome import Ending, Outcome
from megatron_ext.metrics.sweep.settings import Key, Settings

_MOST_NAMED = 8


@dataclass(frozen=True)
class Run:
    name: str
    curves: Curves
    settings: Settings
    outcome: Outcome


@dataclass(eq=False)
class Point:
    """The runs that differ only in their seeds, or in nothing that matters."""

    value: Hashable
    # The values of the flags that give its line.
    line: tuple[Hashable, ...]
    # Points with one number here were measured on the same data.
    data: int
    finished: list[Run] = field(default_factory=list)
    others: list[Run] = field(default_factory=list)

    @property
    def losses(self) -> np.ndarray:
        return np.array([run.outcome.loss for run in self.finished])

    @property
    def has_diverged(self) -> bool:
        return any(run.outcome.ending is Ending.DIVERGED for run in self.others)

    @property
    def can_win(self) -> bool:
        """The mean of the seeds that survived would flatter a value at which others diverged."""
        return bool(self.finished) and not self.has_diverged


@dataclass(frozen=True)
class Sweep:
    swept: Key
    by_validation: bool
    line_flags: list[Key]
    # In the order of their lines, and then of their values.
    points: list[Point]
    notes: list[Note]

    @property
    def measure(self) -> str:
        return f"final {'validation' if self.by_validation else 'training'} loss"

    @property
    def has_one_data_set(self) -> bool:
        return all(point.data == 1 for point in self.points)

    def lines(self) -> list[list[Point]]:
        lines = defaultdict(list)
        for point in self.points:
            lines[point.line, point.data].append(point)
        return list(lines.values())

    def winners(self) -> list[Point]:
        """The best point on each set of data."""
        groups = ([point for point in self.points if point.data == data] for data in {p.data for p in self.points})
        return [point for group in groups if (point := best_of(group))]


def best_of(points: list[Point]) -> Point | None:
    """None where there is nothing to choose between."""
    rivals = [point for point in points if point.can_win]
    return min(rivals, key=lambda point: point.losses.mean()) if rivals and len(points) > 1 else None


def words_for(value: Hashable) -> str:
    return f"{value:.10g}" if isinstance(value, float) else shown(None if value == () else value)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def in_order(value: Hashable) -> tuple[bool, object]:
    return (False, value) if is_number(value) else (True, words_for(value))


def _listed(keys: list[Key]) -> str:
    return ", ".join(map(str, keys[:_MOST_NAMED])) + f" and {len(keys) - _MOST_NAMED} more" * (len(keys) > _MOST_NAMED)


def _swept(against: str, runs: list[Settings]) -> Key:
    """Under a recipe, the flag in the first phase where the runs differ in it."""
    phase, _, flag = against.rpartition(":")
    flag = flag.lstrip("-").replace("-", "_")
    known = dict.fromkeys(key for run in runs for key in run)
    if not (keys := [key for key in known if key.flag == flag]):
        close = difflib.get_close_matches(flag, {key.flag for key in known}, 1)
        remedy = f"did you mean {spell(close[0])[2:]}?" if close else "give one of `megatron-ext train --help`"
        raise InputError(f"--against {against}: the runs have no such flag; {remedy}")
    if not (keys := [key for key in keys if not phase or key.phase in ("", phase)]):
        phases = ", ".join(dict.fromkeys(key.phase for key in known if key.phase))
        raise InputError(f"--against {against}: the runs have no such phase; choose from {phases}")
    for key in keys:
        if len({run[key] for run in runs if key in run}) > 1:
            return key
    if len(keys) == 1 and any(keys[0] not in run for run in runs):  # a flag of a plugin that only some runs have
        return keys[0]
    others = _listed([key for key in settings.differing(runs) if settings.matters(key.flag)])
    remedy = f"they differ in {others}" if others else "give the files of runs that differ in it"
    raise InputError(f"--against {against}: all the runs have the same value; {remedy}")


def _data_sets(runs: list[Run], by_validation: bool) -> dict[str, Hashable]:
    """For each finished run, something that is equal where the losses were measured on the same data.

    The seed draws the validation samples, so two seeds of one point have different digests. Those count as one set.
    """
    if not by_validation:
        return {r.name: frozenset(i for i in r.settings.items() if i[0].flag in settings.TRAINING_DATA) for r in runs}
    sets = {run.outcome.data: run.outcome.data for run in runs}
    for one, other in combinations(runs, 2):
        differences = {key.flag for key, _ in one.settings.items() ^ other.settings.items()}
        if {flag for flag in differences if settings.matters(flag) or flag in settings.HELD_OUT} == {"seed"}:
            old, new = sets[other.outcome.data], sets[one.outcome.data]
            sets = {digest: new if own == old else own for digest, own in sets.items()}
    return {run.name: sets[run.outcome.data] for run in runs}


def _points(runs: list[Run], swept: Key, line_flags: list[Key], by_validation: bool) -> list[Point]:
    finished = [run for run in runs if run.outcome.ending is Ending.FINISHED]
    sets = _data_sets(finished, by_validation)
    numbers = {data: number for number, data in enumerate(dict.fromkeys(sets.values()), 1)}
    points: dict[Hashable, Point] = {}
    for run in sorted(runs, key=lambda run: run.name not in sets):
        value = run.settings.get(swept)
        line = tuple(run.settings.get(key, "not reached" if key.phase else None) for key in line_flags)
        if run.name in sets:
            data = numbers[sets[run.name]]
        else:  # it has no loss to compare, and joins the nearest that has
            near = max(points.values(), key=lambda point: (point.line == line, point.value == value), default=None)
            data = near.data if near else 1
        point = points.setdefault((value, line, data), Point(value, line, data))
        (point.finished if run.name in sets else point.others).append(run)
    return sorted(points.values(), key=lambda point: ([*map(in_order, point.line)], point.data, in_order(point.value)))


def _remarks(runs: list[Run], followers: Mapping[Key, list[Key]]) -> Iterator[Note]:
    for leader, keys in followers.items():
        yield Note(f"along with {leader}, the runs also differ in {_listed(keys)}")
    for run in runs:
        if changed := settings.changed_on_the_way(run.curves):
            yield warning(f"{run.name} changed {', '.join(map(spell, changed))} at a restart; its last values count")


def read_sweep(curves: Mapping[str, Curves], against: str, loss: str | None, smooth: int | None) -> Sweep:
    """`loss` is "validation" or "training". Left out, it is the first if any run ends with one."""
    recorded = settings.with_phases_merged(
        {name: own for name in curves if (own := settings.settings_of(curves[name]))}
    )
    if not recorded:
        raise InputError(
            "--against needs the runs' flags, and none of these files records them, as earlier releases did not; "
            "plot their curves without --against"
        )
    swept = _swept(against, list(recorded.values()))
    notes = [warning(f"{name} does not record its flags, and is left out") for name in curves if name not in recorded]
    if unreached := [name for name, own in recorded.items() if swept.phase and swept not in own]:
        notes += [warning(f"{name} has not reached the phase {swept.phase}, and is left out") for name in unreached]
    curves = {name: curves[name] for name in recorded if name not in unreached}
    has_validation = any(map(outcome.final_validations, curves.values()))
    if loss == "validation" and not has_validation:
        raise InputError("--loss validation: no run has a validation loss at its end; use --loss training")
    by_validation = has_validation and loss != "training"
    outcomes = outcome.outcomes(curves, by_validation, smooth)
    runs = [Run(name, curves[name], recorded[name], outcomes[name]) for name in curves]
    cut_short = [name for name in curves if outcome.lacks_phases(curves[name], curves.values())]
    whole = [recorded[name] for name in curves if name not in cut_short]
    line_flags, followers = settings.lines_and_followers(whole, [recorded[name] for name in cut_short], swept)
    points = _points(runs, swept, line_flags, by_validation)
    return Sweep(swept, by_validation, line_flags, points, [*notes, *_remarks(runs, followers)])
