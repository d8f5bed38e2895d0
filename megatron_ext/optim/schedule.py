"""The learning rate: megatron-core's formulas, as a pure function of the run's progress."""

from types import SimpleNamespace

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_ext.config.schema import Batch, Schedule


class LearningRate:
    def __init__(self, schedule: Schedule, batch: Batch) -> None:
        # Counting iterations, not their samples, keeps the curve when a resumed run changes its batch size.
        self._by_iteration = bool(batch.train_iters)
        decay = schedule.lr_decay_iters or schedule.lr_decay_samples or batch.train_iters or batch.train_samples
        warmup = schedule.lr_warmup_iters or schedule.lr_warmup_samples or (schedule.lr_warmup_fraction or 0) * decay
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
        self._formulas.num_steps = iterations if self._by_iteration else consumed_samples
        return self._formulas.get_lr({}), self._formulas.get_lr(self._vocabulary)
