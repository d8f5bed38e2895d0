"""`verify` on plugins that are wrong, and on their right forms."""

import os

import pytest
import torch.distributed as dist

from megatron_ext.architecture import architecture_of
from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.optim.update import Update
from tests.harness import GPT, ROOT, argv_of, command, layout, train

FLAGS = GPT | {"plugin": ROOT / "tests/plugins/wrong.py", "hidden_size": 96}
TP, SP, CP = layout(tp=2), layout(tp=2, sp=True), layout(cp=2)
GAIN = "self_attention.gain of layer"
DRIFT = f"copies of {GAIN}"

WRONG = {
    "gain": ({"variant": "UndeclaredGain"} | TP, f"the gradient of {GAIN} 1", DRIFT, "meets_split_values=True"),
    "samples": ({"variant": "ShiftsAcrossSamples"}, "mismatch in", "see the tokens of another sample;"),
    "ahead": ({"variant": "LooksAhead"}, "error: a plugin's part LooksAhead lets a token see later tokens;"),
    "late-layer": ({"variant": "UndeclaredGain", "first_layer": 3} | TP, f"the gradient of {GAIN} 1"),
    "zero": ({"variant": "UndeclaredGainBehindZero"} | TP, "in iteration 1, none", f"the gradient of {GAIN} 1", DRIFT),
    "positions": ({"variant": "CountsPositionsThroughSamples"}, "mismatch in"),
    "activation": ({"activation": "centered"}, "mismatch in"),
    "documents": ({"variant": "ShiftsWide", "reset_attention_mask": True}, "see earlier documents"),
    "sp": ({"variant": "ShiftsNarrow"} | SP, "mismatch in"),
    "ranks": ({"variant": "NeedsGroup"}, "NeedsGroup cannot be run alone"),
    "cp": ({"variant": "ShiftsWide"} | CP, "mismatch in"),
}


def verify(flags, *more, **options):
    return command("verify", *argv_of(FLAGS | flags), *more, **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (number > 3)) for number, name in enumerate(WRONG)]
)
def test_a_wrong_plugin_fails_and_its_fault_is_named(name):
    flags, *messages = WRONG[name]
    output = verify(flags, status=1)
    assert [message for message in messages if message not in output] == [], output
    assert "Traceback" not in output and "ok:" not in output


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "flags",
    [
        TP | {"reset_attention_mask": True},
        SP | {"variant": "ShiftsWide"},
        SP | {"variant": "UndeclaredGainBehindZero"},
        layout(cp=2, pp=2) | {"first_layer": 3},
    ],
    ids=["tp", "shift", "sp", "cp-pp"],
)
def test_a_plugin_that_is_right_on_its_layout_passes(flags):
    assert "ok: this layout equals one process" in verify(flags)


def test_a_part_that_shrinking_would_leave_untested_is_refused():
    assert "no block like layer 0, of Right and MLP" in verify({"least_width": 96}, status=2)
    assert "no room for this job's TP" in verify(layout(tp=2, cp=2, nproc=2), status=2)


def test_a_few_layers_stand_for_each_form_of_a_deep_models(tmp_path):
    flags = {"variant": "Numbered", "num_layers": 40, "first_layer": 20, "plugin": os.path.relpath(FLAGS["plugin"])}
    verify(flags, "--write", tmp_path)
    small = architecture_of(resolve(parse(["--config", str(tmp_path / "reference.yaml")]).values))
    assert [getattr(block.attention, "depth", None) for block in small.blocks] == [None, 20 / 40, 39 / 40]


def one_rank_moves_a_weight_that_changes_no_loss():
    step = Update.step

    def slipping(update, *arguments):
        step(update, *arguments)
        for shard in update._shards if dist.get_rank() == 1 else ():
            if shard.placement.stored.weight.key == "self_attention.linear_qkv.bias":
                shard.master.view(-1, 3, 16)[:, 1] += 1e-3

    Update.step = slipping


def test_copies_that_part_are_found_where_losses_and_gradients_agree():
    """Softmax cancels the keys' bias."""
    output = command(
        "verify", *argv_of(GPT | layout(dp=2)), status=1, before=one_rank_moves_a_weight_that_changes_no_loss
    )
    assert "error: the ranks' copies of self_attention.linear_qkv.bias of layer" in output
    assert "at iteration 2" in output


@pytest.mark.slow
def test_the_selftest_finds_the_same(tmp_path):
    verify({"variant": "LooksAhead", "tensor_model_parallel_size": 2}, "--world-size", 2, "--write", tmp_path)
    for name, ranks in (("reference", None), ("layout", 2)):
        train({"config": tmp_path / f"{name}.yaml", "metrics_file": tmp_path / f"{name}.jsonl", "nproc": ranks})
    assert "LooksAhead lets a token see later tokens" in command("verify", "--compare", tmp_path, status=1)
