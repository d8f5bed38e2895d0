"""What another length of the run would do to a decay of the learning rate that has begun. No torch import."""

import math
from collections.abc import Collection, Iterator

from megatron_ext.checkpoint.start import Start
from megatron_ext.config.batch_flags import Point
from megatron_ext.config.flag import spell
from megatron_ext.config.run_flags import Schedule
from megatron_ext.config.schema import Batch, Config


def _place(schedule: Schedule, batch: Batch, done: Point) -> float:
    """How far a run is in its schedule: from -1 to 0 in the warm-up, and from 0 to 1 in the decay."""
    step = done.iteration if batch.train_iters else done.samples
    end, warmup = schedule.decay_end(batch), schedule.warmup(batch)
    if step < warmup:
        return step / warmup - 1
    if schedule.lr_decay_style in ("constant", "inverse-square-root") or schedule.min_lr == schedule.lr:
        return 0
    first = (
        end - (schedule.lr_wsd_decay_iters or schedule.lr_wsd_decay_samples)
        if schedule.lr_decay_style == "WSD"
        else warmup
    )
    return min(1, max(0, (step - first) / max(1, end - first)))


def problems(start: Start, config: Config, inherited: Collection[str]) -> Iterator[str]:
    if not (start.trains_on and start.manifest) or start.begins_phase:
        return
    before, schedule, batch = start.manifest.section(Schedule), config.schedule, config.batch
    length = start.manifest.section(Batch)
    if (length.train_iters, length.train_samples) == (batch.train_iters, batch.train_samples):
        return
    if batch.global_batch_size and config.end(start.point).iteration <= start.point.iteration:
        return
    done = start.point.since(config.began)
    unit, place = "iters" if batch.train_iters else "samples", _place(schedule, batch, done)
    end = batch.train_iters or batch.train_samples
    flag = f"{spell(batch.length_flag)} {batch.train_tokens or end}"
    shape = ("lr_decay_style", "lr_wsd_decay_iters", "lr_wsd_decay_samples")
    is_new_decay = any(getattr(schedule, name) != getattr(before, name) for name in shape)
    gives_a_schedule = (
        schedule.lr_decay_iters
        or schedule.lr_decay_samples
        or is_new_decay
        or schedule.override_opt_param_scheduler
        or schedule.use_checkpoint_opt_param_scheduler
    )
    if place == 1 and not schedule.min_lr:
        yield (
            f"{flag} would train at a learning rate of 0, since the decay has ended; give a later --lr-decay-{unit}"
            + ", without --use-checkpoint-opt_param-scheduler" * schedule.use_checkpoint_opt_param_scheduler
        )
    elif is_new_decay and f"lr_decay_{unit}" in inherited and schedule.decay_end(batch) > end:
        yield (
            f"{flag} ends the run before its new decay ends, at --lr-decay-{unit} {schedule.decay_end(batch)}; give "
            "that flag with the end that you mean"
        )
    elif not gives_a_schedule and not math.isclose(place, old := _place(before, length, done), abs_tol=1e-9):
        # A schedule that has ended at 0 is of no use to keep.
        keep = "--use-checkpoint-opt_param-scheduler to keep that schedule, or " * bool(old < 1 or before.min_lr)
        yield (
            f"{flag} moves the end of the schedule of {start.path}, so the learning rate would jump. Give "
            f"{keep}--override-opt_param-scheduler to follow the new one"
        )
