"""Sections of unequal widths, more than two axes, a distribution of a weight's own, and a factor on its rate."""

from itertools import chain

import numpy as np
import pytest
import torch

from megatron_ext import linear
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.schema import Optimizer
from megatron_ext.optim.newton_schulz import orthogonalize
from tests.distributed.comparison import assert_equals_one_process
from tests.harness import (
    LLAMA,
    MUON,
    ROOT,
    argv_of,
    assemble,
    assert_same_run,
    batches,
    command,
    layout,
    on_ranks,
    one_process,
    pieces_of,
    refusal,
    step,
    train,
)
from tests.plugins.weights import log_uniform, uniform

FLAGS = LLAMA | {"plugin": ROOT / "tests/plugins/weights.py", "num_layers": 2, "micro_batch_size": 6, "eval_iters": 0}
FLAGS |= {"num_query_groups": 6}
BIASED_EXPERTS = {"num_experts": 4, "moe_ffn_hidden_size": 20, "moe_layer_freq": "[0,1]", "disable_bias_linear": None}
MLP = "decoder.layers.mlp."


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "flags",
    [
        MUON | layout(tp=2, dp=2, zero=3),
        MUON | layout(tp=3, sp=True, zero=1),
        layout(tp=2, dp=2, zero=1),
        BIASED_EXPERTS | MUON | layout(dp=2, ep=2, zero=2),
    ],
    ids=["muon-zero-3", "muon-tp-3", "adamw-zero-1", "experts"],
)
def test_they_train_as_in_one_process(flags):
    assert_equals_one_process(FLAGS | flags)


@pytest.mark.slow
def test_they_resume_on_other_layouts_and_pass_verify(tmp_path):
    flags = FLAGS | MUON | {"train_iters": 6}
    kept = {"save": tmp_path, "load": tmp_path, "metrics_file": tmp_path / "m.jsonl", "exit_interval": 2}
    for parallel in (layout(tp=3), layout(dp=2, zero=2), layout(tp=2, pp=2)):
        run = train(flags | kept | parallel)
    assert_same_run(run, one_process(flags))
    assert "ok: this layout equals one process" in command("verify", *argv_of(flags | layout(tp=2)))


def test_a_distribution_draws_whole_tiles_on_any_layout():
    def tile(name, distribution, row, shape):
        seed = derive_seed(7, MLP + name, 1, row, 0)
        return distribution(np.random.RandomState(np.random.PCG64(seed)), shape)

    ranks = on_ranks(FLAGS | layout(tp=2, dp=2, zero=1, seed=7), lambda job, trainer: pieces_of(trainer))
    found = assemble(chain(*ranks))
    expected = {
        "log_decay": [tile("log_decay", log_uniform, 0, (128,)), tile("log_decay", log_uniform, 128, (40,))],
        "conv.weight": [tile("conv.weight", uniform, 0, (128, 3)), tile("conv.weight", uniform, 128, (40, 3))],
        "shared": [tile("shared", log_uniform, 0, (2, 6))],
    }
    for name, tiles in expected.items():
        assert torch.equal(found[MLP + name][1], torch.from_numpy(np.concatenate(tiles)).float()), name


@pytest.mark.parametrize("optimizer", [{}, MUON], ids=["adamw", "muon"])
def test_a_factor_scales_its_weights_update_and_no_other(optimizer):
    """With three shards, one of Muon's transfers holds matrices with different factors."""

    def changes(job, trainer):
        before = [shard.master.clone() for shard in trainer.weights.shards]
        step(trainer, batches(job, trainer, 1)[0])
        return pieces_of(trainer, [s.master - old for s, old in zip(trainer.weights.shards, before, strict=True)])

    flags = FLAGS | optimizer | layout(dp=3, zero=3, micro_batch_size=4, lr=0.1)
    scaled, plain = (assemble(chain(*on_ranks(flags | {"factors": n}, changes))) for n in (1, 0))
    factors = {MLP + "up.weight": 0.25, MLP + "up.bias": 0.25, MLP + "conv.weight": 2, MLP + "conv.bias": 0}
    for key, change in plain.items():
        assert change.abs().max() > 1e-3
        torch.testing.assert_close(scaled[key], change * factors.get(key, 1), rtol=0, atol=1e-6, msg=key)


def test_muon_orthogonalizes_each_section_apart():
    matrix = torch.randn(14, 40, generator=torch.Generator().manual_seed(0))
    expected = torch.cat(
        [left @ right for left, _, right in (torch.linalg.svd(x, False) for x in matrix.split([9, 5]))]
    )
    flags = Optimizer(muon_coefficient_type="polar_express", muon_num_ns_steps=11, muon_scale_mode="shape_scaling")
    orthogonalize(matrix[None], linear("w", 40, 14, sections=(9, 5))[0], flags)
    torch.testing.assert_close(matrix, expected, rtol=0, atol=1e-4)


def test_tp_must_divide_each_section():
    """It divides their sum."""
    assert "up.bias is split along 21, not divisible by" in refusal(FLAGS | layout(tp=2, gates=21))


PLUGIN = """
import dataclasses
import numpy as np
from megatron_ext import Part, Plugin, Role, Split, Weight
plugin = Plugin("p")
class Own(Part):
    def weights(self):
        return [Weight("w", role=Role.MATRIX, {})]
plugin.block(lambda block, layer, flags: dataclasses.replace(block, feed_forward=Own()))
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("shape=()", "(1,) for a single number"),
        ("shape=(4, 0, 2)", "has the shape (4, 0, 2); give"),
        ("shape=(4, 2, 2), split=Split.INPUTS", "Split.INPUTS needs two axes"),
        ("shape=(4, 2), sections=3", "a count that divides its 4 outputs"),
        ("shape=(4, 2), sections=(1, 2)", "has the sections (1, 2)"),
        ("shape=(4, 2), sections=(4, 0)", "has the sections (4, 0)"),
        ("shape=(4, 2), lr_factor=-1", "has the lr_factor -1"),
        ("shape=(4, 2), init=0.5", "give an Init, or a function"),
        ("shape=(4,), init=lambda random, shape: np.arange(4)", "returns the shape (4,) when asked for (3,)"),
        ("shape=(4,), init=lambda random, shape: np.full(shape, np.inf)", "not finite"),
        ("shape=(4,), init=lambda random, shape: np.random.rand(*shape)", "draw only from the generator"),
    ],
)
def test_a_weight_that_cannot_work_is_refused(tmp_path, arguments, expected):
    (tmp_path / "p.py").write_text(PLUGIN.format(arguments))
    message = refusal(LLAMA | {"plugin": tmp_path / "p.py"})
    assert "mlp.w has" in message
    assert expected in message
