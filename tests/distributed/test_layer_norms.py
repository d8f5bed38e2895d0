import math

import pytest
import torch

from megatron_ext.checkpoint.tensors import Reader
from tests.harness import GPT, one_process, train

FIELDS = ("grad_norm_by_layer", "weight_norm_by_layer", "update_norm_by_layer")
LOGGED = {"log_layer_norms": True, "log_interval": 2, "train_iters": 4}


def test_they_are_those_of_the_checkpoints_and_change_nothing(tmp_path):
    run = train(GPT | LOGGED | {"save": tmp_path, "save_interval": 1, "log_params_norm": True})
    assert run.values("loss") == one_process(GPT | {"train_iters": 4}).values("loss")
    assert [record["iteration"] for record in run.records if FIELDS[0] in record] == [2, 4]
    gradients, weights, updates = (run.values(field)[-1] for field in FIELDS)
    assert list(gradients) == ["embedding", "0", "1", "2", "3", "output"]
    assert math.hypot(*gradients.values()) == pytest.approx(run.values("grad_norm")[-1], rel=1e-6)
    assert math.hypot(*weights.values()) == pytest.approx(run.values("params_norm")[-1], rel=1e-6)

    def layer(iteration, number):
        reader = Reader(tmp_path / f"iter_000000{iteration}")
        keys = [key for key in reader.weight_shapes() if key.startswith("decoder.layers")]
        tensors = (torch.cat([slab.data.flatten() for slab in reader.slabs(key)]).view(4, -1) for key in keys)
        return torch.cat([tensor[number] for tensor in tensors])

    assert weights["2"] == pytest.approx(layer(4, 2).norm().item(), rel=1e-5)
    assert updates["2"] == pytest.approx((layer(4, 2) - layer(3, 2)).norm().item(), rel=1e-5)


def test_the_loss_scale_is_no_part_of_them():
    run = train(GPT | LOGGED | {"fp16": True, "initial_loss_scale": 1024, "train_iters": 2})
    (gradients,) = run.values("grad_norm_by_layer")
    assert math.hypot(*gradients.values()) == pytest.approx(run.values("grad_norm")[-1], rel=1e-6)
