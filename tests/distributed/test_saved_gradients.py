"""--save-wgrads-interval, and the comparison of what it saves."""

import json
import math
import shutil

import pytest
import torch

from megatron_ext.architecture import architecture_of
from megatron_ext.checkpoint import gradients
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.common.errors import InputError
from megatron_ext.job import prepare
from tests.harness import GPT, ROOT, argv_of, command, layout, refusal, train

FIXTURE = ROOT / "tests/fixtures/gradients-v1"


def read(save, flags, iteration=1):
    return gradients.read(gradients.folder_of(save, iteration), architecture_of(prepare(argv_of(flags)).config))


def saved(flags, folder):
    train(flags | {"save": folder, "save_wgrads_interval": 1})
    return read(folder, flags)


def test_they_are_the_mean_losss_gradients_before_clipping_and_without_the_loss_scale(tmp_path):
    flags = GPT | {"train_iters": 5, "fp16": True, "loss_scale": 512}
    run = train(flags | {"save": tmp_path, "save_wgrads_interval": 2})
    assert sorted(path.name for path in (tmp_path / "wgrads").iterdir()) == ["iter_0000002", "iter_0000004"]
    norm = torch.cat([one.flatten() for one in read(tmp_path, flags, 4).values()]).double().norm()
    assert flags["clip_grad"] < norm == pytest.approx(run.values("grad_norm")[3], rel=1e-5)
    stored = Reader(gradients.folder_of(tmp_path, 4)).weight_shapes()
    assert stored == Reader(tmp_path / "iter_0000005").weight_shapes()


def test_an_iteration_that_runs_again_replaces_its_gradients(tmp_path):
    flags = GPT | {"train_iters": 2, "save": tmp_path, "load": tmp_path, "save_interval": 1, "save_wgrads_interval": 2}
    train(flags | layout(dp=2))
    first = read(tmp_path, GPT, 2)
    train(flags | {"ckpt_step": 1})
    assert [path.name for path in gradients.folder_of(tmp_path, 2).glob("*.distcp")] == ["__0_0.distcp"]
    assert gradients.worst_error(read(tmp_path, GPT, 2), first)[1] < 1e-5


def test_a_run_outlives_gradients_that_cannot_be_saved(tmp_path):
    (tmp_path / "wgrads").touch()
    run = train(GPT | layout(dp=2, train_iters=2, save=tmp_path, save_wgrads_interval=2))
    assert "warning: the gradients of iteration 2 could not be saved" in run.output
    assert (tmp_path / "iter_0000002").is_dir()


@pytest.mark.parametrize("folder", [FIXTURE / "wgrads", gradients.folder_of(FIXTURE, 1)], ids=["all", "one"])
def test_they_are_never_taken_for_weights(folder, tmp_path):
    flags = json.loads((FIXTURE / "flags.json").read_text())
    assert "holds gradients, not weights" in refusal(flags | {"load": folder, "finetune": True})
    for words in (["inspect"], ["export-hf", "--output", tmp_path / "model"]):
        assert "holds gradients, not weights" in command(*words, folder, status=2)


def test_check_counts_the_room_that_they_take(tmp_path):
    flags = GPT | {"train_iters": 10**12, "save": tmp_path, "save_wgrads_interval": 1}
    assert "--save-wgrads-interval 1 keeps 1,000,000,000,000 ×" in command("check", *argv_of(flags), status=2)


def test_an_error_is_relative_to_its_own_tensor_unless_that_is_next_to_nothing():
    reference = {"large": torch.tensor([30.0, 40.0]), "small": torch.tensor([0.3, 0.4]), "zero": torch.zeros(2)}
    off = {name: one + torch.tensor([0.0, 0.005]) for name, one in reference.items()}
    assert gradients.errors(off, reference) == pytest.approx({"large": 1e-4, "small": 1e-2, "zero": 0.1}, rel=1e-3)
    assert gradients.worst_error(off | {"small": torch.full((2,), torch.nan)}, reference) == ("small", math.inf)


def test_each_version_opens_whole_and_a_later_one_is_refused(tmp_path):
    flags = json.loads((FIXTURE / "flags.json").read_text())
    now, second = saved(flags, tmp_path / "now"), FIXTURE.with_name("gradients-v2")
    for fixture in (FIXTURE, second):
        assert gradients.worst_error(read(fixture, flags), now)[1] < 1e-5
        assert gradients.read_drift(gradients.folder_of(fixture, 1)) == {}
    later = shutil.copytree(FIXTURE, tmp_path / "later")
    (gradients.folder_of(later, 1) / "gradients.json").write_text('{"version": 3}')
    with pytest.raises(InputError, match="of a later release"):
        read(later, flags)
