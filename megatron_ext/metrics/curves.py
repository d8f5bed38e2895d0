"""A metrics file as arrays, which take a fiftieth of the memory of its records."""

import math
import re
import sys
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.config.data_flags import TokenizerFlags
from megatron_ext.config.schema import names_in
from megatron_ext.metrics import records

# More columns than a plot has pixels.
_COLUMNS = 2000
# The field of an evaluation's record, and the source or the score within it.
Result = tuple[str, str]


def _columns() -> tuple[array, array]:
    """For iterations, and for values."""
    return array("d"), array("d")


@dataclass(frozen=True)
class Start:
    """A `start` event. Earlier releases recorded no flags."""

    # The iteration after which it took the run up, and the one at which it meant to end.
    after: int
    last: float
    phase: str
    flags: dict[str, Any] | None
    ranks: int | None

    @staticmethod
    def of(record: records.Record) -> "Start":
        last, flags, ranks = (record.get(field) for field in ("last_iteration", "flags", "world_size"))
        if not isinstance(ranks, int):
            sizes = re.findall(r"\b[TCPD]P (\d{1,9})\b", str(record.get("layout")))
            ranks = math.prod(map(int, sizes)) if sizes else None
        if isinstance(flags, dict) and "tokenizer" in record:  # a resume names it by its copy in the checkpoint
            flags = {name: value for name, value in flags.items() if name not in names_in(TokenizerFlags)}
            flags |= {"tokenizer_model": record["tokenizer"], "vocab_size": record.get("vocab")}
        return Start(
            after=record["iteration"] - 1,
            last=last if isinstance(last, int) else math.inf,
            phase=str(record.get("phase", "")),
            flags=flags if isinstance(flags, dict) else None,
            ranks=ranks,
        )


class Evaluations:
    """One result over a run's evaluations, with the data that each measured."""

    def __init__(self) -> None:
        self._iterations, self._values = _columns()
        self._digests: list[str] = []

    def add(self, iteration: int, value: object, digest: object) -> None:
        self._iterations.append(iteration)
        self._values.append(value if isinstance(value, (int, float)) else np.nan)
        self._digests.append(sys.intern(digest) if isinstance(digest, str) else "")

    def cut(self, last: float) -> bool:
        """Drop what lies beyond an iteration. Returns whether anything is left."""
        kept = [index for index, iteration in enumerate(self._iterations) if iteration <= last]
        self._iterations, self._values = (array("d", (c[i] for i in kept)) for c in (self._iterations, self._values))
        self._digests = [self._digests[index] for index in kept]
        return bool(kept)

    def stretches(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """The digest, iterations and values of each stretch on the same data. Old records have no digest."""
        iterations, last = np.unique(np.asarray(self._iterations)[::-1], return_index=True)
        values, digests = np.asarray(self._values)[::-1][last], np.array(self._digests)[::-1][last]
        cuts = np.flatnonzero((digests[1:] != digests[:-1]) & (digests[:-1] != "")) + 1
        parts = zip(*(np.split(column, cuts) for column in (digests, iterations, values)), strict=True)
        return [(str(names[-1]), places, numbers) for names, places, numbers in parts]


class Curves:
    """Of one run in a file: that of this id, or else the first. What the run has abandoned is left out."""

    def __init__(
        self, path: Path, fields: Sequence[str], wanted: Callable[[Result], bool] = bool, run: str | None = None
    ) -> None:
        self._series = defaultdict(_columns, {field: _columns() for field in (*fields, "skipped")})
        self.starts: list[Start] = []
        # The iterations after which a rollback took the run up, and those that have a `skip` event.
        self.rollbacks: list[int] = []
        self.skips: list[int] = []
        # The name of each phase of a recipe, by the iteration after which it begins.
        self.phases: dict[int, str] = {}
        # The run's id, and its parent's if it is a branch.
        self.id = self.parent = ""
        # The loss terms and metrics that its starts name, in order.
        self.terms: dict[str, None] = {}
        # The run's own evaluations, and those of --eval-only.
        self.evaluations: dict[Result, Evaluations] = defaultdict(Evaluations)
        self.afterwards: dict[Result, Evaluations] = defaultdict(Evaluations)
        # The id of each run in the file, and the iteration at which it branched if it is a branch.
        self.runs: dict[str, int | None] = {}
        # The last iteration that the run has not abandoned.
        self.reached = 0.0
        for owner, record in records.with_runs(records.read(path)):
            if owner not in self.runs:
                self.runs[owner] = record["iteration"] - 1 if record.get("parent") else None
                run = owner if run is None else run
            if owner == run:
                self.id = owner
                self._add(record, wanted)

    def _add(self, record: records.Record, wanted: Callable[[Result], bool]) -> None:
        if (last := records.goes_on_from(record)) < self.reached:
            self._cut(last)
        self.reached = max(self.reached, record["iteration"])
        if (event := record.get("event")) == "start":
            self.starts.append(Start.of(record))
            if isinstance(parent := record.get("parent"), dict):
                self.parent = str(parent.get("run_id"))
            for term in record.get("terms", ()):
                self.terms[term] = None
                self._series.setdefault(term, _columns())
        elif event == "rollback":
            self.rollbacks.append(record["to_iteration"])
        elif event == "skip":
            self.skips.append(record["iteration"])
        elif "loss" in record:
            record.setdefault("skipped", False)
            if "flops" in self._series and "flops" not in record:
                record["flops"] = self._flops_of(record)
        if "phase" in record and (event == "skip" or "loss" in record):
            self._enter(str(record["phase"]), record["iteration"])
        if "valid_loss" in record or "task_scores" in record:
            self._add_evaluation(record, wanted)
        for field, (iterations, values) in self._series.items():
            if field in record:
                place = bisect_right(iterations, record["iteration"])
                iterations.insert(place, record["iteration"])
                values.insert(place, value if isinstance(value := record[field], (int, float)) else np.nan)

    def _flops_of(self, record: records.Record) -> float | None:
        """Earlier releases recorded only each rank's speed."""
        speed, seconds = record.get("tflops_per_rank"), record.get("step_time_s")
        ranks = self.starts[-1].ranks if self.starts else None
        if ranks and isinstance(speed, int | float) and isinstance(seconds, int | float):
            return 1e12 * speed * seconds * ranks
        return None

    def _enter(self, phase: str, iteration: int) -> None:
        if phase != next(reversed(self.phases.values()), None):
            self.phases[iteration - 1] = phase

    def _cut(self, last: float) -> None:
        self.reached = last
        for iterations, values in self._series.values():
            kept = bisect_right(iterations, last)
            del iterations[kept:], values[kept:]
        for results in (self.evaluations, self.afterwards):
            for result in [result for result, series in results.items() if not series.cut(last)]:
                del results[result]
        self.starts = [start for start in self.starts if start.after <= last]
        self.rollbacks, self.skips = ([n for n in marks if n <= last] for marks in (self.rollbacks, self.skips))
        self.phases = {after: name for after, name in self.phases.items() if after < last}

    def _add_evaluation(self, record: records.Record, wanted: Callable[[Result], bool]) -> None:
        found = [("valid_loss", "", record["valid_loss"], record.get("valid_data"))] if "valid_loss" in record else []
        for field in ("valid_loss_by_source", "task_scores"):
            values, digests = record.get(field), record.get(records.DIGESTS[field])
            if isinstance(values, dict) and isinstance(digests, dict):
                # A score is named task/metric, and its digest is the task's.
                found += [(field, k, v, digests.get(k) or digests.get(k.rpartition("/")[0])) for k, v in values.items()]
        series = self.afterwards if record.get("eval_only") else self.evaluations
        for field, name, value, digest in found:
            if wanted((field, name)):
                series[field, name].add(record["iteration"], value, digest)

    @property
    def restarts(self) -> list[int]:
        """The iterations after which the run was taken up again. A phase's own start is no restart."""
        return [start.after for start in self.starts[1:] if start.after not in self.phases]

    def has(self, field: str) -> bool:
        return bool(self._series[field][0])

    def iterations(self, field: str) -> np.ndarray:
        return np.asarray(self._series[field][0])

    def curve(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        """Each iteration's last value, where that is a number."""
        iterations, values = (np.asarray(column)[::-1] for column in self._series[field])
        iterations, last = np.unique(iterations, return_index=True)
        known = ~np.isnan(values[last])
        return iterations[known], values[last][known]


def thinned(iterations: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest point of each column of a plot, so that no spike is lost."""
    if len(values) <= 2 * _COLUMNS:
        return iterations, values
    columns = np.array_split(np.arange(len(values)), _COLUMNS)
    kept = np.unique([column[pick(values[column])] for column in columns for pick in (np.argmin, np.argmax)])
    return iterations[kept], values[kept]


def smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and those before it."""
    sums, counts = np.concatenate([[0], values.cumsum()]), np.arange(1, len(values) + 1)
    taken = counts.clip(max=min(window, len(values)))
    return (sums[counts] - sums[counts - taken]) / taken


def spaced(places: Sequence[int] | np.ndarray) -> np.ndarray:
    """One mark for each column of a plot that has any."""
    marks = np.unique(places)
    width = max(1, np.ptp(marks) / _COLUMNS) if len(marks) else 1
    return marks[np.unique(marks // width, return_index=True)[1]]
