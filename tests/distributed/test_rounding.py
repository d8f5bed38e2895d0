"""The limit of the promise, as the manual states it: rounding stays small at a usual rate, and grows at a high one."""

import pytest

from tests.harness import LLAMA, layout, train


@pytest.mark.slow
def test_a_high_learning_rate_amplifies_the_rounding_that_differs_between_layouts():
    def gaps(lr):
        flags = LLAMA | {"train_iters": 100, "micro_batch_size": 12, "eval_iters": 0, "lr": lr}
        one, split = (train(flags | parallel).values("loss") for parallel in ({}, layout(tp=2)))
        return [abs(ours / theirs - 1) for ours, theirs in zip(split, one, strict=True)]

    usual, high = gaps(2e-3), gaps(1e-1)
    assert max(*usual, high[0]) < 1e-5 and max(high) > 1e-4
