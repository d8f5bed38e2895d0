"""A run's dealings with its checkpoint folder: claiming it, starting from it, and when to save."""

import math
import time
import uuid
from dataclasses import replace

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint import retention
from megatron_ext.checkpoint.folder import Folder, iteration_of
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.retention import Kept
from megatron_ext.checkpoint.start import Start, Way, open_start
from megatron_ext.common.errors import InputError, RunError
from megatron_ext.common.places import Place, place
from megatron_ext.data.sampler import Position
from megatron_ext.faults import requeue
from megatron_ext.hf.assets import without_vocabulary
from megatron_ext.job import Job
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.training.persistence.restore import OfAnEarlierPhase, Restored, restore
from megatron_ext.training.persistence.saver import Saver
from megatron_ext.training.trainer import Trainer


class Checkpoints:
    def __init__(self, job: Job, trainer: Trainer, reporter: Reporter) -> None:
        self._job, self._trainer, self._reporter, self._world = job, trainer, reporter, trainer.world
        self._flags = job.config.checkpoint
        self._folder = Folder(self._flags.save) if self._flags.save and not self._flags.eval_only else None
        self._saver: Saver | None = None
        self.origin: Place | None = None
        self.run_id = ""
        # The iteration of the newest checkpoint that this run could go on from.
        self.saved_iteration = 0
        self._saved_at = time.monotonic()

    def begin(self) -> Progress:
        start, folder = self._job.start, self._folder
        self.run_id = self._world.broadcast(self._claim() if self._world.is_rank_zero else None)
        is_unmarked = self._world.broadcast(self._world.is_rank_zero and not self._keep_branch_point())
        restored = self._restore(start)
        self.origin, self.saved_iteration = restored.path, restored.progress.iteration
        if folder:
            # Only now, since a branch stays with its first checkpoint, which might have proved damaged.
            if start.way is Way.BRANCH and start.parent and self._world.is_rank_zero:
                folder.set_parent(start.parent)
            hf_assets: dict[str, bytes] = {}
            if self._world.is_rank_zero and restored.manifest and restored.path:
                hf_assets = restored.manifest.hf_assets(restored.path)
                if restored.manifest.tokenizer["size"] != self._job.tokenizer.size:
                    hf_assets = without_vocabulary(hf_assets)
            self._saver = Saver(self._job, self._trainer, self._reporter, folder, self.run_id, hf_assets)
            if start.in_place:
                self._rewind(folder, restored.progress.iteration, restored.damaged)
            elif start.trains_on:
                restored.progress.scheduled_save = restored.progress.iteration
            if is_unmarked:
                self._save(restored.progress, retention.reason_for(self._flags, is_milestone=False))
        self._saved_at = time.monotonic()
        if self._world.is_rank_zero:
            requeue.report("running", self.saved_iteration)
        return restored.progress

    def _restore(self, start: Start) -> Restored:
        """If this phase has no whole checkpoint, the folder goes back to the phase before, for another job to load."""
        try:
            return restore(self._trainer, start, self._reporter.say)
        except OfAnEarlierPhase as earlier:
            assert self._folder
            for path, cause in earlier.faults.items():
                self._reporter.say(f"warning: {path} is damaged ({cause}), so the run goes back to an earlier phase")
            self._rewind(self._folder, earlier.iteration, set(earlier.faults))
            self._folder.unlock()
            raise

    def _claim(self) -> str:
        """Lock the folder. Returns the run's id, which is kept there from the start, before any checkpoint."""
        start, folder = self._job.start, self._folder
        continues = start.progress and (start.in_place or not (start.chosen or start.way is Way.BRANCH))
        run_id = start.manifest.run_id if continues and start.manifest else ""
        if not folder:
            return run_id or _new_run_id()
        folder.lock(self._trainer.heartbeat)
        # The flags were checked before the lock was held, and another job may have saved since.
        moved_on = start.way is Way.RESUME and folder.candidates() != start.candidates
        if moved_on or (not start.in_place and folder.is_used()):
            raise InputError(f"another job has just saved in --save {folder.path}; start again, or give another folder")
        run_id = run_id or folder.run_id() or _new_run_id()
        folder.set_run_id(run_id)
        return run_id

    def _keep_branch_point(self) -> bool:
        """False if the parent's checkpoint cannot be marked. The branch then saves one of its own at once."""
        start = self._job.start
        try:
            if start.way is Way.BRANCH and start.path and self._folder:
                if retention.needed_by(self.run_id, start.path.parent) != start.path:
                    retention.unmark(self.run_id, start.path.parent)
                retention.mark(start.path, self.run_id, self._folder.path)
        except OSError:
            return False
        return True

    def _rewind(self, folder: Folder, iteration: int, damaged: set[Place]) -> None:
        """Make that iteration's checkpoint the latest."""
        world = self._world
        world.gather(None)
        moves = folder.rewind(iteration, damaged) if world.is_rank_zero else None
        for later, aside in world.broadcast(moves).items():
            folder.copy_share(later, aside, world.rank, world.size, self._trainer.heartbeat)
            world.gather(None)
            if world.is_rank_zero:
                folder.set_aside(later, aside)
                self._reporter.say(f"set aside as {aside}")
        if self._saver:
            self._saver.iteration = iteration

    def is_overdue(self) -> bool:
        """By this rank's clock. The ranks save when any of them says so."""
        minutes = self._flags.clock_minutes
        return bool(self._saver and minutes and time.monotonic() - self._saved_at > 60 * minutes)

    def save_if_due(self, progress: Progress, is_overdue: bool) -> float:
        """Returns all the time that saves have cost. A save waits out a run of skips: it is what a rollback needs."""
        interval, milestones = self._flags.save_interval, self._flags.save_retain_interval
        if not self._saver:
            return 0.0
        if interval and progress.iteration % interval == 0:
            progress.save_due = True
        is_wanted = (progress.save_due or is_overdue) and not progress.skipped_in_a_row and self._are_weights_finite()
        if is_wanted and progress.save_due:
            is_milestone = bool(milestones) and progress.iteration // milestones > progress.scheduled_save // milestones
            progress.scheduled_save, progress.save_due = progress.iteration, False
            self._save(progress, retention.reason_for(self._flags, is_milestone))
        elif is_wanted:
            self._save(progress, Kept.CLOCK)
        return self._saver.stalled_seconds

    def _are_weights_finite(self) -> bool:
        """A collective. An update can break them from a finite gradient, and a save would prune the good ones."""
        return math.isfinite(self._trainer.weight_norm())

    def _save(self, progress: Progress, kept: Kept) -> None:
        assert self._saver
        ends_phase = (recipe := self._job.start.recipe) and progress.iteration == recipe.last
        self._saver.save(progress, Kept.PHASE if ends_phase else kept)
        self.saved_iteration, self._saved_at = progress.iteration, time.monotonic()

    def finish(self, progress: Progress) -> None:
        if self._saver and self._folder:
            if self._saver.iteration != progress.iteration:
                if not self._are_weights_finite():
                    self._saver.wait()
                    raise RunError(
                        f"an update of --optimizer {self._job.config.optimizer.optimizer} has made the weights "
                        "non-finite, so they are not saved; the earlier checkpoints are as they were"
                    )
                self._save(progress, retention.reason_for(self._flags, is_milestone=False))
            self._saver.wait(required=True)
            self.saved_iteration = progress.iteration
            if not self._job.start.recipe:  # `end_phase` has still to write
                self._folder.unlock()

    def end_phase(self, is_finished: bool) -> None:
        """Note in its last checkpoint that the evaluations are done too. Until then, a restart makes up for them."""
        if not (self._folder and self._job.start.recipe):
            return
        if is_finished and self._world.is_rank_zero:
            manifest = manifests.read(path := self._folder.checkpoint(self.saved_iteration))
            if manifest.recipe and not manifest.recipe["ended"]:
                self._folder.amend(path, replace(manifest, recipe=manifest.recipe | {"ended": True}).dumps())
        self._folder.unlock()

    def rollback_start(self, troubled: Progress) -> Start | None:
        """The last scheduled save, which may be where the run began, in another's folder. Else the latest."""
        if not (self._saver and self._folder):
            return None
        self._saver.wait()
        return self._world.broadcast(self._find_rollback(self._folder, troubled) if self._world.is_rank_zero else None)

    def _find_rollback(self, folder: Folder, troubled: Progress) -> Start | None:
        own = replace(open_start("--save", str(folder.path)), way=Way.RESUME) if folder.iterations() else Start()
        if earlier := [path for path in own.candidates if (iteration_of(path) or 0) <= troubled.scheduled_save]:
            return replace(own, candidates=earlier if self._flags.save_interval else own.candidates)
        start = self._job.start
        origin = start.path if start.way is Way.CONTINUE else None
        if start.parent:
            origin = retention.needed_by(self.run_id, place(start.parent["path"]).parent) or origin
        if origin and origin.exists() and (self._flags.save_interval or not own.path):
            return open_start("", str(origin))
        return own if own.path else None

    def roll_back(self, start: Start, troubled: Progress) -> tuple[Progress, Position]:
        """Back to the weights of `start`, but on from the position in the data that `troubled` has.

        That position goes into a checkpoint at once. Else the next start would meet the same batches again.
        Also returns the position that it replaces.
        """
        assert self._folder and self._saver
        restored = self._restore(replace(start, recipe=self._job.start.recipe))
        progress, self.saved_iteration = restored.progress, restored.progress.iteration
        replaced = progress.position
        progress.position, progress.wall_seconds = troubled.position, troubled.wall_seconds
        progress.skipped, progress.skipped_in_a_row = troubled.skipped, 0
        progress.rollbacks = troubled.rollbacks + 1
        progress.scheduled_save, progress.save_due = progress.iteration, False
        if not start.in_place:
            self._save(progress, retention.reason_for(self._flags, is_milestone=False))
            self._saver.wait(required=True)
        self._rewind(self._folder, progress.iteration, restored.damaged)
        if start.in_place and restored.path and restored.manifest:
            self._saver.amend(restored.path, restored.manifest, progress)
        return progress, replaced


def _new_run_id() -> str:
    return uuid.uuid4().hex[:12]
