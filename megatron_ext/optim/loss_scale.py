"""fp16's loss scale. It lives on the host, since the step's one synchronisation already tells of an overflow."""

from dataclasses import replace

from megatron_ext.checkpoint.progress import LossScale
from megatron_ext.config.layout_flags import Precision


def starting_scale(precision: Precision, stored: LossScale | None) -> LossScale | None:
    if not precision.fp16:
        return None
    if precision.loss_scale:
        return LossScale(precision.loss_scale)
    return stored or LossScale(precision.initial_loss_scale)


def can_fall(scale: LossScale | None, precision: Precision) -> bool:
    """Whether an overflow is still the scale's ordinary search for its level."""
    return scale is not None and not precision.loss_scale and scale.value > precision.min_loss_scale


def next_scale(scale: LossScale | None, precision: Precision, overflowed: bool) -> LossScale | None:
    if scale is None or precision.loss_scale:
        return scale
    if overflowed:
        halve = scale.overflows + 1 >= precision.hysteresis
        value = max(scale.value / 2, precision.min_loss_scale) if halve else scale.value
        return LossScale(value, overflows=scale.overflows + 1)
    if scale.good_steps + 1 >= precision.loss_scale_window:
        return LossScale(scale.value * 2)
    return replace(scale, good_steps=scale.good_steps + 1)
