"""The training loop."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace

from megatron_ext.data.loader import Rows, load
from megatron_ext.data.sampler import Draw, Position, Sampler
from megatron_ext.errors import RunError
from megatron_ext.faults import guard, requeue
from megatron_ext.faults.stopping import Stopping
from megatron_ext.job import Job
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.optim import loss_scale
from megatron_ext.optim.schedule import LearningRate
from megatron_ext.runtime.world import World
from megatron_ext.training.checkpoints import Checkpoints
from megatron_ext.training.profiling import Profiler
from megatron_ext.training.recorder import Recorder
from megatron_ext.training.summary import summary
from megatron_ext.training.trainer import Trainer

Batches = Generator[tuple[Draw, Rows | None], None, None]


class Run:
    def __init__(
        self,
        job: Job,
        world: World,
        reporter: Reporter,
        stopping: Stopping | None = None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self.job, self.config, self.world, self.reporter = job, job.config, world, reporter
        self.stopping = stopping or Stopping()
        self.trainer = Trainer(job.config, world, heartbeat)
        self.checkpoints = Checkpoints(job, self.trainer, reporter)
        self.recorder = Recorder(self.trainer, reporter, self.stopping.started)
        self.profiler = Profiler(job.config.logging, world, reporter)
        self.stop_reason: str | None = None

    def run(self) -> int:
        """Returns the exit status."""
        self.start()
        while self.progress.iteration < self.last and not self.stop_reason:
            with self.profiler.around(self.progress.iteration + 1):
                self.iterate()
            if guard.exhausted(self.progress, self.config.faults):
                self._roll_back()
            elif self.progress.iteration < self.last and not self.stop_reason:
                self._save_and_evaluate_when_due()
        return self._finish()

    def start(self) -> None:
        self.progress = self.checkpoints.begin()
        self.reporter.say(summary(self.job, self.trainer, self.progress, self.checkpoints.origin))
        self.last = self.progress.iteration
        if not self.config.checkpoint.eval_only:
            self.last, _ = self.config.batch.end(self.progress.iteration, self.progress.consumed_samples)
            self.rates = LearningRate(self.config.schedule, self.config.batch)
            self.batches = self._batches("train", self.progress.position, self._sizes())
        self.recorder.start(self.progress, self.last, self.checkpoints.run_id)

    def iterate(self) -> None:
        config, progress, started = self.config, self.progress, time.perf_counter()
        draw, rows = next(self.batches)
        waited = time.perf_counter() - started
        rates = self.rates.after(progress.iteration, progress.consumed_samples)
        scale = progress.loss_scale.value if progress.loss_scale else 1.0
        votes = self.stopping.ballot(config.faults, self.recorder.step_seconds)
        measures = self.trainer.compute_gradients(rows, len(draw.samples), progress.iteration + 1, scale, votes)

        searching = loss_scale.can_fall(progress.loss_scale, config.precision)
        skip = guard.judge(progress, config.faults, measures.loss, measures.grad_norm, searching)
        if not skip:
            progress.updates += 1
            self.trainer.update(measures, progress.updates, *rates)
        progress.loss_scale = loss_scale.next_scale(progress.loss_scale, config.precision, not measures.finite)
        progress.advance(draw)
        self.stop_reason = self.stopping.decide(measures.flags, progress.iteration, config.faults)

        if skip:
            self.recorder.skip(progress, skip, list(Sampler(self.job.datasets["train"], draw.after).describe(draw)))
        self.recorder.step(progress, measures, rates[0], len(draw.samples), bool(skip), started, waited)

    def _save_and_evaluate_when_due(self) -> None:
        self.recorder.saved(self.checkpoints.save_if_due(self.progress))
        if self.progress.iteration % self.config.logging.eval_interval == 0:
            self._evaluate("valid")

    def _finish(self) -> int:
        """The save comes first: what follows it may be cut short."""
        progress, finished = self.progress, self.progress.iteration >= self.last
        self.checkpoints.finish(progress)
        self.profiler.finish()
        if finished:
            self._evaluate("valid")
            self._evaluate("test")
        else:
            if self.stop_reason in Stopping.UNHURRIED and progress.iteration % self.config.logging.eval_interval == 0:
                self._evaluate("valid")
            unsaved = "" if self.config.checkpoint.save else "; nothing was saved, as --save is not given"
            self.reporter.say(f"stopped after iteration {progress.iteration}, {self.stop_reason}{unsaved}")
        if self.world.leads:
            requeue.report("finished" if finished else "stopped", self.checkpoints.saved_iteration)
        return int(not finished and not self.config.checkpoint.save and self.stop_reason == Stopping.SIGNAL)

    def _roll_back(self) -> None:
        """Back to the last checkpoint's weights, but on from the data's present position."""
        troubled = self.progress
        if obstacle := guard.why_no_rollback(troubled, self.config.faults, self.checkpoints.can_roll_back()):
            raise RunError(obstacle)
        earlier = self.checkpoints.roll_back()
        kept = {"position": troubled.position, "skipped": troubled.skipped, "wall_seconds": troubled.wall_seconds}
        self.progress = replace(earlier, **kept, rollbacks=troubled.rollbacks + 1, skipped_in_a_row=0)  # type: ignore[arg-type]
        self.recorder.rollback(troubled.iteration, self.progress)
        self.batches.close()
        self.batches = self._batches("train", self.progress.position, self._sizes())

    def _sizes(self) -> Iterator[int]:
        consumed = self.progress.consumed_samples
        for _ in range(self.progress.iteration, self.last):
            yield (size := self.config.batch.size_at(consumed))
            consumed += size

    def _batches(self, split: str, position: Position, sizes: Iterable[int]) -> Batches:
        sampler = Sampler(self.job.datasets[split], position)
        return load(sampler, sizes, self.config.data, self.world.dp.rank(), self.config.dp, self.trainer.reads_data)

    def _evaluate(self, split: str) -> None:
        """Always on the split's first samples, so that the points of a curve can be compared."""
        config = self.config
        if self.job.datasets.get(split):
            first = Position(self.progress.position.seed, config.model.seq_length)
            batches = self._batches(split, first, [config.batch.global_batch_size] * config.logging.eval_iters)
            loss = self.trainer.evaluate(rows for _, rows in batches)
            self.reporter.write({"iteration": self.progress.iteration, f"{split}_loss": loss})
