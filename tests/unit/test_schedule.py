import math

import pytest

from megatron_ext.config.layout_flags import Precision
from megatron_ext.config.run_flags import Schedule
from megatron_ext.config.schema import Batch
from megatron_ext.optim.loss_scale import next_scale, starting_scale
from megatron_ext.optim.schedule import LearningRate

WSD = {"lr_decay_style": "WSD", "lr_wsd_decay_iters": 20}


@pytest.mark.parametrize(
    ("flags", "done", "expected"),
    [
        ({}, 0, 0),
        ({}, 10, 0.5),
        ({"lr_warmup_init": 0.5}, 10, 0.75),
        ({"lr_warmup_iters": 0, "lr_warmup_fraction": 0.5}, 25, 0.5),
        ({}, 60, 0.6),
        ({"lr_decay_iters": 40}, 60, 0.2),
        ({"lr_decay_style": "constant"}, 99, 1),
        ({"lr_decay_style": "cosine"}, 40, 0.2 + 0.4 * (1 + math.cos(math.pi / 4))),
        ({"lr_decay_style": "inverse-square-root"}, 80, 0.5),
        (WSD, 80, 1),
        (WSD, 90, 0.2 + 0.8 * (math.sqrt(2) - 1)),
        (WSD | {"lr_wsd_decay_style": "linear"}, 85, 0.8),
        (WSD | {"lr_wsd_decay_style": "cosine"}, 90, 0.6),
        (WSD | {"lr_wsd_decay_style": "minus_sqrt"}, 85, 0.6),
        ({"lr_warmup_iters": 1000}, 50, 0.05),
    ],
)
def test_learning_rate(flags, done, expected):
    schedule = Schedule(**{"lr": 1.0, "min_lr": 0.2, "lr_warmup_iters": 20} | flags)
    assert LearningRate(schedule, Batch(train_iters=100)).after(done, 12345) == pytest.approx((expected, expected))


def test_schedule_in_samples_with_a_rate_for_the_vocabulary():
    schedule = Schedule(lr=1.0, decoupled_lr=3.0, decoupled_min_lr=1.0, lr_warmup_samples=200)
    assert LearningRate(schedule, Batch(train_samples=1000)).after(7, 600) == pytest.approx((0.5, 2.0))


def test_loss_scale_falls_after_hysteresis_and_grows_after_a_window():
    precision = Precision(fp16=True, initial_loss_scale=8, min_loss_scale=2, loss_scale_window=2)
    scale, seen = starting_scale(precision, None), []
    for overflowed in (True, True, True, True, False, False, True):
        scale = next_scale(scale, precision, overflowed)
        seen.append(scale.value)
    assert seen == [8, 4, 2, 2, 2, 4, 4]
    fixed = Precision(fp16=True, loss_scale=64)
    assert next_scale(starting_scale(fixed, scale), fixed, True).value == 64
