"""Trains from a checkpoint to one iteration again, and measures that one closely. It saves and logs nothing."""

import gc
from collections.abc import Callable

import numpy as np

from megatron_ext.config.schema import Config
from megatron_ext.data.loader import Rows
from megatron_ext.data.sampler import Draw
from megatron_ext.faults import guard
from megatron_ext.job import Job
from megatron_ext.job.history import Past
from megatron_ext.job.legs import Leg
from megatron_ext.optim import loss_scale
from megatron_ext.optim.schedule import LearningRate
from megatron_ext.parallel.world import World
from megatron_ext.runtime import device as devices
from megatron_ext.spikes.findings import RECENT, Findings, Scored, Step
from megatron_ext.training.feed import Feed, training_feed
from megatron_ext.training.layer_norms import LayerNorms
from megatron_ext.training.persistence.restore import restore
from megatron_ext.training.trainer import Measures, Trainer


class Replay:
    def __init__(self, past: Past, world: World, heartbeat: Callable[[], None], say: Callable[[str], None]) -> None:
        self._past, self._world, self._heartbeat, self._say = past, world, heartbeat, say
        self._steps: list[Step] = []
        self._earlier: list[Scored] = []
        self._earlier_layers: list[dict[str, float]] = []
        # The recent batches: the loss that each had, its rows and its size.
        self._learned: list[tuple[float, Rows | None, int]] = []

    def run(self, jobs: list[Job], legs: list[Leg], advanced: Callable[[], object]) -> Findings:
        """A collective. `advanced` is called after each iteration."""
        target = self._past.iteration
        self._trainer = Trainer(jobs[0].config, self._world, self._heartbeat)
        self._progress = restore(self._trainer, jobs[0].start, self._say).progress
        ends = [*(leg.first.iteration for leg in legs[1:]), target - 1]
        for job, leg, end in zip(jobs, legs, ends, strict=True):
            self._enter(job, leg, is_first=leg is legs[0])
            feed = training_feed(job, self._trainer, self._progress, target + 1)
            try:
                while self._progress.iteration < end:
                    self._step(job.config, feed)
                    advanced()
                if job is jobs[-1]:
                    findings = self._examine(job.config, feed)
            finally:
                feed.close()
        return findings

    def _enter(self, job: Job, leg: Leg, is_first: bool) -> None:
        """What the leg's start did, whose checkpoint may be gone."""
        config, progress = job.config, self._progress
        is_the_same = leg.keeps_optimizer and _for_the_trainer(config) == _for_the_trainer(self._trainer.config)
        if not (is_first or is_the_same):
            held = [tensor.to(devices.HOST, copy=True) for _, _, tensor in self._trainer.state(leg.keeps_optimizer)]
            del self._trainer
            gc.collect()  # it refers to itself, and a GPU has no room for two
            self._trainer, self._learned = Trainer(config, self._world, self._heartbeat), []
            self._trainer.clear()
            for (_, _, tensor), values in zip(self._trainer.state(leg.keeps_optimizer), held, strict=True):
                tensor.copy_(values)
            self._trainer.weights.sync_parameters()
        progress.position, progress.updates = leg.position, progress.updates * leg.keeps_optimizer
        progress.loss_scale = loss_scale.starting_scale(config.precision, progress.loss_scale)
        if leg.first == leg.began:
            progress.recent_norms, self._earlier, self._earlier_layers, self._learned = [], [], [], []
        self._rates = LearningRate(config.schedule, config.batch, config.began)

    def _next(self, feed: Feed, samples: int) -> tuple[Draw, Rows | None]:
        draw, rows = feed.next(samples)
        if draw is None:
            raise feed.fault or AssertionError
        return draw, rows

    def _gradients(self, rows: Rows | None, samples: int) -> Measures:
        scale = self._progress.loss_scale.value if self._progress.loss_scale else 1.0
        return self._trainer.compute_gradients(rows, samples, self._progress.iteration + 1, scale)

    def _layer_norms(self, measures: Measures) -> dict[str, float]:
        return LayerNorms(self._trainer, measures.unscale).record()["grad_norm_by_layer"]

    def _score(self, rows: Rows | None, samples: int) -> np.ndarray:
        """For each token of the global batch, its loss and a 1, or two zeros if it is no label."""
        own, share = self._trainer.score(rows, samples)[:2], samples // self._trainer.config.dp
        scores = np.zeros((2, samples, own.shape[2]))
        scores[:, self._world.place.dp * share :][:, :share] = own
        return self._world.sum_numbers(scores)

    def _step(self, config: Config, feed: Feed) -> None:
        progress, past = self._progress, self._past
        samples, number = config.size_at(progress.consumed_samples), progress.iteration + 1
        draw, rows = self._next(feed, samples)
        if number not in config.faults.iterations_to_skip:
            is_recent = number >= past.iteration - RECENT
            if is_recent and len(draw.after.weights) > 1:
                self._earlier.append(Scored(draw, *self._score(rows, samples).sum(2, keepdims=True)))
            measures = self._gradients(rows, samples)
            self._steps.append(Step(number, measures.loss, measures.grad_norm))
            if is_recent:
                self._earlier_layers.append(self._layer_norms(measures))
            searching = loss_scale.can_fall(progress.loss_scale, config.precision)
            skip = guard.judge(progress, config.faults, measures.loss, measures.grad_norm, searching)
            # Where the run's own choice is known it is followed, so that the two part only where their values do.
            if measures.finite and not (number in past.skipped if number in past.logged else skip):
                progress.updates += 1
                rates = self._rates.after(progress.iteration, progress.consumed_samples)
                self._trainer.update(measures, progress.updates, *rates)
                self._learned += [(measures.loss, rows, samples)] * is_recent
            progress.loss_scale = loss_scale.next_scale(progress.loss_scale, config.precision, not measures.finite)
        progress.advance(draw)

    def _examine(self, config: Config, feed: Feed) -> Findings:
        """The same weights also meet another batch: the easiest that they have lately learned, or else the next."""
        consumed = self._progress.consumed_samples
        draw, rows = self._next(feed, samples := config.size_at(consumed))
        scored, measures = Scored(draw, *self._score(rows, samples)), self._gradients(rows, samples)
        steps = [*self._steps, Step(self._past.iteration, measures.loss, measures.grad_norm)]
        layers = self._layer_norms(measures)
        size = config.size_at(consumed + samples)
        easiest = min(self._learned, key=lambda batch: batch[0], default=None)
        control = self._gradients(*easiest[1:] if easiest else (self._next(feed, size)[1], size))
        usual_layers = self._earlier_layers or [self._layer_norms(control)]
        return Findings(
            steps,
            scored,
            self._earlier,
            layers,
            usual_layers,
            control.loss,
            not easiest,
            devices.name(self._world.device),
        )


def _for_the_trainer(config: Config) -> tuple:
    """All that a `Trainer` is built from, but for the layout."""
    ways_of_reading = (config.data.reset_attention_mask, config.data.reset_position_ids, config.data.packs)
    sections = (config.model, config.loss, config.optimizer, config.precision, config.kernels, config.plugins)
    return *sections, ways_of_reading, config.batch.micro_batch_size
