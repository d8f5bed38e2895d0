"""Saves a run: each rank writes what it alone holds, then rank zero makes the checkpoint whole."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint import retention
from megatron_ext.checkpoint.folder import Folder, name_of
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.start import Way, takes_optimizer
from megatron_ext.checkpoint.tensors import write_pieces
from megatron_ext.checkpoint.writing import commit
from megatron_ext.common import text
from megatron_ext.common.errors import RunError, describe_os_error, failure_of
from megatron_ext.common.places import Place, place
from megatron_ext.faults import requeue
from megatron_ext.job import Job
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.meeting import group_timeout
from megatron_ext.training.trainer import Trainer

# One failed save is survived, since a disk may be full only for a while. Training on with none would risk all.
_FAILURES_SURVIVED = 1


class Saver:
    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        reporter: Reporter,
        folder: Folder,
        run_id: str,
        hf_assets: dict[str, bytes],
    ) -> None:
        config, world = job.config, trainer.world
        self._job, self._world, self._reporter, self._folder = job, world, reporter, folder
        self._flags, self._heartbeat = config.checkpoint, trainer.heartbeat
        self._hf_assets = hf_assets
        self._manifest = replace(job.manifest(), run_id=run_id, slurm_job=requeue.job_id())
        state = trainer.state(with_optimizer=self._manifest.has_optimizer)
        self._state = [(prefix, shard, tensor) for prefix, shard, tensor in state if shard in trainer.ownership.owned]
        # Allocated and touched now, so that a save costs only the copy, and a lack of memory shows at the start.
        self._snapshot = devices.host_buffers([tensor for _, _, tensor in self._state if self._flags.async_save])
        # A thread, which no signal can kill, with a process group of its own, which training never uses.
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._group = dist.new_group(backend="gloo", timeout=group_timeout(config)) if world.size > 1 else None
        self._pending: Future[str | None] | None = None
        self._failures = 0
        # The iteration of the last save begun, and the time for which saves have held training up.
        self.iteration = -1
        self.stalled_seconds = 0.0

    def save(self, progress: Progress, kept: retention.Kept) -> None:
        started = time.perf_counter()
        self.wait()
        self.iteration, tensors = progress.iteration, [tensor for _, _, tensor in self._state]
        manifest = replace(self._manifest, progress=asdict(progress), kept=kept.value)
        if self._flags.async_save:
            if tensors:
                torch._foreach_copy_(self._snapshot, tensors, non_blocking=True)
            devices.synchronize(self._world.device)
            self._pending = self._thread.submit(self._write, self._snapshot, manifest, progress.iteration, lambda: None)
        else:
            self._note(self._write(tensors, manifest, progress.iteration, self._heartbeat))
        self.stalled_seconds += time.perf_counter() - started

    def amend(self, path: Place, manifest: Manifest, progress: Progress) -> None:
        """Give a checkpoint that has just been loaded another progress. Its tensors stay as they are.

        It also gets this start's flags, for the next to inherit, unless it has the optimizer state that they replace,
        or ends the phase before.
        """
        reason = retention.reason_of(manifest)
        start = replace(self._job.start, way=Way.RESUME)
        if reason is not retention.Kept.PHASE and takes_optimizer(manifest, self._job.config, start):
            manifest = replace(self._manifest, files=manifest.files, has_optimizer=True, tokenizer=manifest.tokenizer)
        else:  # these go with the state that it holds
            stored = Progress.from_json(manifest.progress or {})
            progress = replace(
                progress, updates=stored.updates, loss_scale=stored.loss_scale, recent_norms=stored.recent_norms
            )
        manifest = replace(manifest, progress=asdict(progress), kept=reason.value)
        error = failure_of(lambda: self._folder.amend(path, manifest.dumps())) if self._world.is_rank_zero else None
        if error:
            self._reporter.say(f"warning: the rollback could not be saved: {error}")
        self._note(self._world.broadcast(error))

    def wait(self, required: bool = False) -> None:
        """Until the last save is on disk. If it is `required` and has failed, end the run."""
        if self._pending:
            pending, self._pending = self._pending, None
            self._note(pending.result())
        if required and self._failures:
            raise RunError(f"the run stops without its last checkpoint; those already in {self._folder.path} are whole")

    def _note(self, error: str | None) -> None:
        self._failures = self._failures + 1 if error else 0
        if self._failures > _FAILURES_SURVIVED:
            raise RunError(f"{self._failures} saves in a row failed ({error}); those already in --save are whole")

    def _rollback_target(self, manifest: Manifest) -> int | None:
        """The checkpoint that a later rollback would need, however few are kept."""
        config, progress = self._job.config, Progress.from_json(manifest.progress or {})
        goes_on = progress.iteration < config.end(progress.point).iteration
        rolls_back = config.faults.spike_factor and self._flags.save_interval
        return progress.scheduled_save if rolls_back and goes_on else None

    def _pieces(self, tensors: list[Tensor]) -> Iterator[Piece]:
        for (prefix, shard, _), tensor in zip(self._state, tensors, strict=True):
            yield from (replace(piece, key=prefix + piece.key) for piece in shard.pieces(tensor))

    def _write(
        self, tensors: list[Tensor], manifest: Manifest, iteration: int, heartbeat: Callable[[], None]
    ) -> str | None:
        """Returns, on every rank, why the save failed."""
        partial, started = self._folder.partial(iteration), time.perf_counter()
        name, is_first = self._folder.tensor_file(self._world.rank), self._world.is_rank_zero
        result: Any = self._from_rank_zero(failure_of(lambda: self._folder.begin(iteration)) if is_first else None)
        try:
            if not result:
                partial.mkdir(exist_ok=True)
                result = (name, *write_pieces(partial / name, self._pieces(tensors), heartbeat))
        except OSError as error:
            result = describe_os_error(error)
        results = [result] * self._world.size
        if self._group:
            dist.gather_object(result, results if is_first else None, dst=0, group=self._group)
        return self._from_rank_zero(self._commit(results, manifest, iteration, started) if is_first else None)

    def _from_rank_zero(self, error: str | None) -> str | None:
        errors = [error]
        if self._group:
            dist.broadcast_object_list(errors, src=0, group=self._group)
        return errors[0]

    def _commit(self, results: list[Any], manifest: Manifest, iteration: int, started: float) -> str | None:
        error = next((result for result in results if isinstance(result, str)), None)
        try:
            if not error:
                files = {name: checksum for name, _, checksum in results}
                stored = [box for _, boxes, _ in results for box in boxes]
                manifest = replace(manifest, files=files)
                commit(self._folder, iteration, stored, manifest, self._job.tokenizer, self._hf_assets)
        except OSError as failure:
            error = describe_os_error(failure)
        if error:
            self._folder.discard(iteration)
            self._reporter.say(f"warning: iteration {iteration} could not be saved in {self._folder.path}: {error}")
            return error
        requeue.report("running", iteration)
        size, seconds = text.size(sum(size for size, _ in files.values())), time.perf_counter() - started
        self._reporter.say(f"saved {self._folder.path / name_of(iteration)} ({size}, {seconds:.1f} s)")
        target, parent = self._rollback_target(manifest), manifest.parent
        try:
            if parent and (target != parent["iteration"] or self._folder.checkpoint(parent["iteration"]).exists()):
                retention.unmark(manifest.run_id, place(parent["path"]).parent)
            if self._flags.keep_checkpoints or self._flags.clock_minutes:
                retention.prune(self._folder, self._flags.keep_checkpoints, target)
        except OSError as failure:
            self._reporter.say(f"warning: an old checkpoint could not be removed: {describe_os_error(failure)}")
        return None
