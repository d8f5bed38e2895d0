"""The learning rate: megatron-core's formulas, as a pure function of the run's progress."""

import math
from collections.abc import Iterator
from types import SimpleNamespace

from megatron_ext.checkpoint.start import Start
from megatron_ext.common.notes import Note
from megatron_ext.config.batch_flags import Point
from megatron_ext.config.run_flags import Schedule
from megatron_ext.config.schema import Batch, Config
from megatron_ext.mcore.public import OptimizerParamScheduler

# A smaller change than this is no jump.
_JUMP = 0.01


class LearningRate:
    def __init__(self, schedule: Schedule, batch: Batch, began: Point = Point()) -> None:  # noqa: B008
        self._began = began
        # Counting iterations, not their samples, keeps the curve when a resumed run changes its batch size.
        self._by_iteration = bool(batch.train_iters)
        decay, warmup = schedule.decay_end(batch), schedule.warmup(batch)
        self._formulas = OptimizerParamScheduler(
            SimpleNamespace(param_groups=[]),
            init_lr=schedule.lr_warmup_init,
            max_lr=schedule.lr,
            min_lr=schedule.min_lr,
            lr_warmup_steps=warmup,
            # A short rehearsal of a long run may end inside the warm-up.
            lr_decay_steps=max(decay, warmup + 1),
            lr_decay_style=schedule.lr_decay_style,
            start_wd=0.0,
            end_wd=0.0,
            wd_incr_steps=1,
            wd_incr_style="constant",
            wsd_decay_steps=schedule.lr_wsd_decay_iters or schedule.lr_wsd_decay_samples,
            lr_wsd_decay_style=schedule.lr_wsd_decay_style,
        )
        self._vocabulary = {}
        if schedule.decoupled_lr is not None:
            floor = schedule.min_lr if schedule.decoupled_min_lr is None else schedule.decoupled_min_lr
            self._vocabulary = {"max_lr": schedule.decoupled_lr, "min_lr": floor}

    def after(self, iterations: int, consumed_samples: int) -> tuple[float, float]:
        """The next update's rate, and that of the word embedding and the output layer."""
        done = Point(iterations, consumed_samples).since(self._began)
        self._formulas.num_steps = done.iteration if self._by_iteration else done.samples
        return self._formulas.get_lr({}), self._formulas.get_lr(self._vocabulary)


def rate_jump(start: Start, config: Config) -> Iterator[Note]:
    """A note, if the next update's rate is not what the checkpoint's own schedule would give."""
    if not (start.trains_on and start.manifest and start.progress):
        return
    point, manifest = start.point[:2], start.manifest
    before = LearningRate(manifest.section(Schedule), manifest.section(Batch), manifest.began).after(*point)
    now = LearningRate(config.schedule, config.batch, config.began).after(*point)
    for name, old, new in zip(("the learning rate", "the embedding's learning rate"), before, now, strict=True):
        if not math.isclose(old, new, rel_tol=_JUMP):
            yield Note(f"{name} jumps from {old:.3g} to {new:.3g}, after iteration {point[0]:,}")
            return
