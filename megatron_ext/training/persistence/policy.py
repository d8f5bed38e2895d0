"""A run's dealings with its checkpoint folder: claiming it, starting from it, and when to save."""

import uuid
from dataclasses import replace
from pathlib import Path

from megatron_ext.checkpoint.folder import RUN_ID_FILE, Folder, iteration_of
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.start import open_start, same_folder
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import write_atomically
from megatron_ext.faults import requeue
from megatron_ext.hf.carried import without_vocabulary
from megatron_ext.job import Job
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.training.persistence.restore import Restored, restore
from megatron_ext.training.persistence.saver import Saver
from megatron_ext.training.trainer import Trainer


class Checkpoints:
    def __init__(self, job: Job, trainer: Trainer, reporter: Reporter) -> None:
        self._job, self._trainer, self._reporter, self._world = job, trainer, reporter, trainer.world
        self._flags = job.config.checkpoint
        self._folder = Folder(self._flags.save) if self._flags.save and not self._flags.eval_only else None
        self._saver: Saver | None = None
        self.origin: Path | None = None
        self.run_id = ""
        # The iteration of the newest checkpoint that this run could go on from.
        self.saved_iteration = 0

    def begin(self) -> Progress:
        start, folder = self._job.start, self._folder
        in_place = bool(folder and start.path and same_folder(start.path.parent, folder.path))
        self.run_id = self._world.broadcast(self._claim(in_place) if self._world.leads else None)
        restored = restore(self._trainer, start, self._reporter.say)
        self.origin, self.saved_iteration = restored.path, restored.progress.iteration
        if folder:
            carried: dict[str, bytes] = {}
            if self._world.leads and restored.manifest and restored.path:
                carried = restored.manifest.carried_files(restored.path)
                if restored.manifest.tokenizer["size"] != self._job.tokenizer.size:
                    carried = without_vocabulary(carried)
            self._saver = Saver(self._job, self._trainer, self._reporter, folder, self.run_id, carried)
            if in_place:
                self._rewind(folder, restored)
        if self._world.leads:
            requeue.report("running", self.saved_iteration)
        return restored.progress

    def _claim(self, in_place: bool) -> str:
        """Lock the folder. Returns the run's id, which is kept there from the start, before any checkpoint."""
        start, folder = self._job.start, self._folder
        is_same_run = in_place or not (start.chosen or start.branches)
        continues = start.manifest and not start.weights_only and is_same_run
        run_id = (continues and start.manifest and start.manifest.run_id) or uuid.uuid4().hex[:12]
        if not folder:
            return run_id
        if not folder.lock():
            self._reporter.say(f"warning: {folder.path} is on a file system without locks; run only one job in it")
        # The flags were checked before the lock was held, and another job may have saved since.
        moved_on = folder.candidates() != start.candidates and not start.chosen
        if (in_place and moved_on) or (not in_place and folder.is_used()):
            raise InputError(f"another job has just saved in --save {folder.path}; start again, or give another folder")
        if start.branches and start.parent:
            folder.set_parent(start.parent)
        if (kept := folder.path / RUN_ID_FILE).exists() and not continues:
            return kept.read_text().strip() or run_id
        write_atomically(kept, f"{run_id}\n".encode())
        return run_id

    def _rewind(self, folder: Folder, restored: Restored) -> None:
        """Make the checkpoint that was loaded the latest."""
        self._world.gather(None)
        for moved in folder.rewind(restored.progress.iteration, restored.damaged) if self._world.leads else ():
            self._reporter.say(f"set aside as {moved}")
        if self._saver:
            self._saver.iteration = restored.progress.iteration

    def save_if_due(self, progress: Progress) -> float:
        """Returns all the time that saves have cost. A save waits out a run of skips: it is what a rollback needs."""
        interval, saver = self._flags.save_interval, self._saver
        if saver and interval and progress.iteration % interval == 0:
            progress.save_due = True
        if saver and progress.save_due and not progress.skipped_in_a_row:
            progress.scheduled_save, progress.save_due = progress.iteration, False
            saver.save(progress)
            self.saved_iteration = progress.iteration
        return saver.stalled_seconds if saver else 0.0

    def finish(self, progress: Progress) -> None:
        if self._saver:
            if self._saver.iteration != progress.iteration:
                self._saver.save(progress)
            self._saver.wait(required=True)
            self.saved_iteration = progress.iteration

    def can_roll_back(self) -> bool:
        if self._saver:
            self._saver.wait()
        return self._world.broadcast(bool(self._folder and self._folder.iterations()))

    def roll_back(self, troubled: Progress) -> Progress:
        """Back to the last scheduled save's weights, but on from the position in the data that `troubled` has.

        That position goes into the checkpoint at once. Else the next start would meet the same batches again.
        """
        assert self._folder and self._saver
        start = self._world.broadcast(open_start("--save", str(self._folder.path)) if self._world.leads else None)
        earlier = [path for path in start.candidates if (iteration_of(path) or 0) <= troubled.scheduled_save]
        start = replace(start, candidates=earlier or start.candidates)
        restored = restore(self._trainer, start, self._reporter.say)
        self._rewind(self._folder, restored)
        progress, self.saved_iteration = restored.progress, restored.progress.iteration
        if restored.path and restored.manifest:
            progress.position, progress.wall_seconds = troubled.position, troubled.wall_seconds
            progress.skipped, progress.skipped_in_a_row = troubled.skipped, 0
            progress.rollbacks = troubled.rollbacks + 1
            progress.scheduled_save, progress.save_due = progress.iteration, False
            self._saver.amend(restored.path, restored.manifest, progress)
        return progress
