"""Weights & Biases and TensorBoard, under Megatron-LM's metric names where it has one."""

import glob
import os
import shlex
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ext.common.objects import is_object_url
from megatron_ext.config.schema import Config
from megatron_ext.metrics.records import DIGESTS, Record

NAMES = {
    "loss": "lm loss",
    "valid_loss": "lm loss validation",
    "test_loss": "lm loss test",
    "grad_norm": "grad-norm",
    "lr": "learning-rate",
    "batch_size": "batch-size",
    "loss_scale": "loss-scale",
    "params_norm": "params-norm",
    "step_time_s": "iteration-time",
    "tflops_per_rank": "throughput",
    "consumed_samples": "samples vs steps",
    "consumed_tokens": "tokens",
    "tokens_per_s": "tokens-per-second",
    "mfu": "mfu",
    "memory_bytes": "mem-max-allocated-bytes",
    "state_bytes": "state-bytes",
    "data_wait_s": "data-wait-time",
    "save_wait_s": "save-wait-time",
    "goodput": "goodput",
    "skipped_total": "skipped-iterations",
}
STEP = "iteration"
_NOT_CHARTED = (STEP, "skipped", "eval_only", "run_id", "phase", "flops", *DIGESTS.values())
_NETWORK_SECONDS, _INIT_SECONDS, _FINISH_SECONDS = 3, 15, 60
_HEADER_BYTES = 7


def _named(record: Record) -> dict[str, float]:
    """A field that Megatron-LM has no name for keeps its own. What --eval-only finds stays off the run's curves."""
    if "event" in record:
        return {}
    values: dict[str, float] = {}
    for field, value in record.items():
        if field not in _NOT_CHARTED:
            parts = {f"{field}/{key}": part for key, part in value.items()} if isinstance(value, dict) else None
            values |= {NAMES.get(field, field): value} if parts is None else parts
    return {f"eval-only/{name}": value for name, value in values.items()} if record.get("eval_only") else values


def _within(seconds: float, action: Callable[[], Any]) -> bool:
    """Whether `action` ended in time and without an error. Neither a name lookup nor W&B's exit has a timeout."""
    done = threading.Event()

    def run() -> None:
        with suppress(Exception):
            action()
            done.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return done.is_set()


def _why_offline(wandb: Any) -> str | None:
    """W&B never goes offline by itself: with no key it raises, and with no network it raises after 90 s."""
    if not wandb.login(prompt=False, verify=False):
        return "there is no key (`wandb login` stores one)"
    base_url = wandb.setup().settings.base_url

    def knock() -> None:
        with suppress(urllib.error.HTTPError):
            urllib.request.urlopen(base_url, timeout=_NETWORK_SECONDS).close()

    return None if _within(_NETWORK_SECONDS, knock) else "its server cannot be reached"


def _set_empty_starts_aside(folder: Path, run_id: str) -> None:
    """A start that is killed before W&B has written its first block leaves a file that `wandb sync` fails on."""
    for file in folder.glob(f"wandb/offline-run-*-{glob.escape(run_id)}*/*.wandb"):
        with suppress(OSError):
            if file.stat().st_size <= _HEADER_BYTES:
                file.parent.rename(file.parent.with_name(file.parent.name.replace("offline-run", "empty", 1)))


class Wandb:
    def __init__(self, config: Config, run_id: str, say: Callable[[str], None], parent: Record | None) -> None:
        os.environ.setdefault("WANDB_SILENT", "true")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = config.logging
        save = config.checkpoint.save
        folder = Path(settings.wandb_save_dir or ("" if is_object_url(save) else save))
        folder.mkdir(parents=True, exist_ok=True)

        def start(mode: Any) -> Any:
            return wandb.init(
                project=settings.wandb_project,
                entity=settings.wandb_entity or None,
                name=settings.wandb_exp_name or None,
                id=run_id,
                # Offline too, where it has the upload go on from the last start's step.
                resume="allow",
                mode=mode,
                dir=folder,
                config=config.flags()
                | dict(config.plugins.values)
                | {"world_size": config.world_size, "data_parallel_size": config.dp}
                | ({"parent": parent} if parent else {}),
                # The console stays ours: W&B would wrap it, and record each redraw of the progress bar.
                settings=wandb.Settings(init_timeout=_INIT_SECONDS, console="off"),
            )

        mode = os.environ.get("WANDB_MODE", "online")
        try:
            reason = _why_offline(wandb) if mode == "online" else f"WANDB_MODE is {mode}"
            if not reason:
                self._run = start("online")
                say(f"W&B: {self._run.url}")
        except wandb.Error as error:  # by its type only: its text could quote the key
            reason = f"it refused the run ({type(error).__name__})"
            wandb.teardown()
        if mode == "disabled":
            self._run = start(mode)
            say(f"W&B is offline, as {reason}")
        elif reason:
            _set_empty_starts_aside(folder, run_id)
            self._run = start("offline")
            # One at a time: given together, one file that a kill has left empty would stop them all.
            # A start in the same second as the last has a number after the id.
            starts = f"{shlex.quote(str(folder))}/wandb/offline-run-*-{run_id}*"
            say(f'W&B is offline, as {reason}; upload it later with `for s in {starts}; do wandb sync "$s"; done`')
        # W&B's own step cannot go back, as iterations do after a restart or a rollback.
        self._run.define_metric("*", step_metric=STEP)

    def write(self, record: Record) -> None:
        if values := _named(record):
            self._run.log({STEP: record["iteration"]} | values)

    def close(self) -> None:
        _within(_FINISH_SECONDS, self._run.finish)

    def abort(self) -> None:
        self._run.finish(exit_code=1)


class TensorBoard:
    def __init__(self, folder: str, first_iteration: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what an earlier start logged beyond its last checkpoint.
        self._writer: Any = SummaryWriter(folder, purge_step=first_iteration, max_queue=1000, flush_secs=10)

    def write(self, record: Record) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary

        if record.get("event") == "rollback":  # what `purge_step` writes
            purge = Event(session_log=SessionLog(status=SessionLog.START))
            self._writer.file_writer.add_event(purge, record["to_iteration"] + 1)
        # One event for the record. `add_scalar` would queue, checksum and write one for each value.
        if values := [Summary.Value(tag=name, simple_value=value) for name, value in _named(record).items()]:
            self._writer.file_writer.add_summary(Summary(value=values), record["iteration"])

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        self._writer.close()
