"""The metrics file: one JSON object a line."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.common.versions import is_readable

VERSION = 1
_LONGEST_LINE = 2**25
Record = dict[str, Any]
# Of our own records. Each loss term and each plugin's metric adds one more.
FIELDS = """
    iteration version event consumed_samples consumed_tokens loss grad_norm lr batch_size step_time_s tokens_per_s
    tflops_per_rank mfu state_bytes memory_bytes data_wait_s save_wait_s goodput skipped_total skipped loss_scale
    params_norm valid_loss test_loss near_ties eval_only valid_loss_by_source test_loss_by_source task_scores
    valid_data test_data valid_data_by_source test_data_by_source task_data grad_norm_by_layer weight_norm_by_layer
    update_norm_by_layer task_stderr run_id chats_too_long flops phase
""".split()  # noqa: SIM905
# For each result of an evaluation, the field that tells which data it was measured on.
DIGESTS = {
    "valid_loss": "valid_data",
    "test_loss": "test_data",
    "valid_loss_by_source": "valid_data_by_source",
    "test_loss_by_source": "test_data_by_source",
    "task_scores": "task_data",
}


class MetricsFile:
    def __init__(self, path: str) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        # On each record, since two runs with one config may write to one file at the same time.
        self._run: Record = {}
        if size := os.path.getsize(path):
            with open(path, "rb") as file:
                # A process that was killed may have left half a line.
                if os.pread(file.fileno(), 1, size - 1) != b"\n":
                    self._file.write(b"\n")

    def write(self, record: Record) -> None:
        if "run_id" in record:
            self._run = {"run_id": record["run_id"]}
        self._file.write(json.dumps(finite(record) | self._run | {"version": VERSION}).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read(path: str | Path) -> Iterator[Record]:
    """Every record, in the order written. Half a line that a killed process left is passed over."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if not line.strip() or '{"iteration"'.startswith(line.strip()[:12]):
                    continue
                record = None
            if not isinstance(record, dict) or type(record.get("iteration")) is not int:
                raise InputError(f"{path}:{number}: not a metrics record; give a file that --metrics-file wrote")
            if (version := record.get("version", VERSION)) != VERSION and not is_readable(version, VERSION):
                raise InputError(f"{path}:{number}: written by a later release; upgrade megatron-ext")
            yield record


def with_runs(records: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    """Each record with its run's id. One that names none belongs to the run of the record before it."""
    run = ""
    for record in records:
        run = str(record.get("run_id") or run)
        yield run, record


def goes_on_from(record: Record) -> float:
    """The iteration that the run is at, by this record. What it wrote earlier about later ones is abandoned."""
    if record.get("eval_only"):
        return math.inf
    if record.get("event") == "rollback":
        return record["to_iteration"]
    return record["iteration"] - (record.get("event") == "start")


def abandoned(records: Sequence[Record]) -> list[bool]:
    """For each record, whether its run has since gone back to before it, in a restart, a rewind or a rollback."""
    limits: dict[str, float] = {}
    verdicts = []
    for run, record in reversed(list(with_runs(records))):
        limit = limits.get(run, math.inf)
        verdicts.append(record["iteration"] > limit)
        limits[run] = min(limit, goes_on_from(record))
    return verdicts[::-1]


def curve(records: list[Record], field: str = "loss") -> list[Record]:
    """The record of each iteration that has `field` and that counts: the last one, unless it was abandoned.

    Records of --eval-only count only where the run has none with that field.
    """
    found = [record for record, gone in zip(records, abandoned(records), strict=True) if field in record and not gone]
    last = {record["iteration"]: record for record in [r for r in found if not r.get("eval_only")] or found}
    return [last[iteration] for iteration in sorted(last)]
