"""Evaluations of the live model: on the held-out data, and on benchmark tasks."""

from collections.abc import Callable
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from megatron_ext.common.errors import RunError, complain
from megatron_ext.common.text import printable
from megatron_ext.data.held_out import Selection
from megatron_ext.job import Job
from megatron_ext.metrics.records import Record
from megatron_ext.runtime import device as devices
from megatron_ext.tasks.requests import Packing
from megatron_ext.training.feed import Feed
from megatron_ext.training.trainer import Trainer
from megatron_ext.validation.kernels import can_mask_documents

if TYPE_CHECKING:
    from megatron_ext.tasks.suite import Suite

# A collective, called before each batch with the feed that this rank could not read, if there is one.
GoesOn = Callable[[Feed | None], bool]


def losses(job: Job, trainer: Trainer, selection: Selection, goes_on: GoesOn) -> Record | None:
    """None if it was cut short."""
    size, world = job.config.batch.global_batch_size, trainer.world
    count, share = -(-selection.size // size), size // job.config.dp
    feed = Feed(job, trainer, selection.sampler(), repeat(size, count))
    sums = np.zeros((2, len(selection.own), 2))
    try:
        for _ in range(count):
            draw, rows = feed.next(size)
            if not goes_on(None if draw else feed) or draw is None:
                return None
            of_rows = np.zeros((size, 2))
            of_rows[world.place.dp * share :][:share] = trainer.score(rows)[:2].sum(2).T
            sums += selection.sums(draw, of_rows)
    finally:
        feed.close()
    return selection.record(world.sum_numbers(sums))


class Tasks:
    """Rank zero alone has the harness and its data. The other ranks get the requests' tokens."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        config, world = job.config, trainer.world
        self._trainer, self.suite = trainer, _load_suite(job, trainer) if world.is_rank_zero else None
        requests = world.broadcast(self.suite and self.suite.requests)
        shares_rows = can_mask_documents(config, devices.is_gpu(world.device))
        self._packing = Packing(requests, config.model.seq_length, config.vocab, shares_rows)
        self._rows = self._packing.rows()

    def answers(self, goes_on: GoesOn) -> list[tuple[float, bool]] | None:
        """Each request's log-likelihood, and whether it is the greedy one. None if it was cut short."""
        config, world = self._trainer.config, self._trainer.world
        size, count = config.batch.global_batch_size, len(self._packing.requests)
        sums = np.zeros((2, count))
        for first in range(0, len(self._rows), size):
            if not goes_on(None):
                return None
            own = self._rows[first : first + size][world.place.dp :: config.dp]
            rows, owners = self._packing.batch(own, size // config.dp)
            loss, _, missed = self._trainer.score(rows)
            sums += [np.bincount(owners.ravel(), values.ravel(), count) for values in (loss, missed)]
        return [(-loss, not missed) for loss, missed in world.sum_numbers(sums).T.tolist()]

    def record(self, goes_on: GoesOn) -> Record | None:
        """Empty on all ranks but rank zero. None if it was cut short."""
        if (answers := self.answers(goes_on)) is None:
            return None
        if not self.suite:
            return {}
        try:
            scores, errors = self.suite.scores(answers)
        except Exception as error:  # a task's metric may overflow, or refuse a value that is not finite
            if self._trainer.config.checkpoint.eval_only:
                raise RunError(f"--eval-tasks could not be scored: {error!r}") from None
            complain(printable(f"warning: the tasks could not be scored, and training goes on: {error!r}"))
            return {}
        return {"task_scores": scores, "task_stderr": errors, "task_data": self.suite.digests}


def _load_suite(job: Job, trainer: Trainer) -> "Suite":
    from megatron_ext.tasks.suite import Suite

    return Suite(job.config, job.tokenizer, trainer.heartbeat)
