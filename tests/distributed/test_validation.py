"""Validation losses that can be compared: by source, across blends, and across layouts."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from megatron_ext.job import prepare
from megatron_ext.metrics.curves import Curves
from tests.harness import LLAMA, argv_of, command, first_samples, layout, refusal, train, write_tokens


def blend(*weighted):
    return {"data_path": [str(word) for word in weighted]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on the sources a and b, which a model finds unequally hard. It has not met c."""
    folder, random = tmp_path_factory.mktemp("validation"), np.random.default_rng(0)
    a, b, c = (
        write_tokens(folder / name, [random.integers(0, ids, 50) for _ in range(documents)])
        for name, ids, documents in (("a", 5, 60), ("b", 200, 30), ("c", 40, 30))
    )
    flags = LLAMA | blend(3, a, 1, b) | {"mock_data": None, "split": "6,3,1", "eval_iters": 2, "eval_interval": 5}
    first = train(flags | {"save": folder / "ckpt", "metrics_file": folder / "m.jsonl"})
    (last,) = (record for record in first.records if "valid_loss" in record and record["iteration"] == 10)
    further = {"load": folder / "ckpt", "override_opt_param_scheduler": True}
    return SimpleNamespace(folder=folder, a=a, b=b, c=c, flags=flags | further, last=last)


def first_evaluation(training):
    return next(record for record in training.records if "valid_loss" in record)


def their_loss(model, source, samples):
    tokens = torch.from_numpy(first_samples(source, samples))
    with torch.no_grad():
        return F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten()).item()


def test_each_loss_is_that_of_transformers_on_the_stated_samples(run, tmp_path):
    command("export-hf", run.folder / "ckpt", "--output", tmp_path / "hf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    a, b = prepare(argv_of(run.flags)).datasets["valid"]
    whole = [their_loss(model, source, source.samples_per_epoch) for source in (a, b)]
    expected = [
        ({}, 24, None),
        ({"eval_samples_per_source": 7}, 7, None),
        ({"eval_samples_per_source": 7, "multiple_validation_sets": True}, 24, None),
        ({"full_validation": True} | layout(dp=2), None, whole),
    ]
    for change, samples, by_source in expected:
        record = first_evaluation(train(run.flags | change | {"eval_only": True, "validation_set_names": ["A", "B"]}))
        mixed = by_source or [their_loss(model, a, 18), their_loss(model, b, 6)]
        by_source = by_source or [their_loss(model, source, samples) for source in (a, b)]
        assert record["valid_loss"] == pytest.approx(0.75 * mixed[0] + 0.25 * mixed[1], rel=1e-5)
        assert record["valid_loss_by_source"] == pytest.approx(dict(zip("AB", by_source, strict=True)), rel=1e-5)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("weights", "change"),
    [
        ((1, 9, 0), {"micro_batch_size": 1}),
        ((0, 1, 1), layout(tp=2, sp=True, pp=2, vpp=2)),
        ((1, 1, 5), layout(cp=2, dp=2, zero=3, eval_only=True)),
    ],
    ids=["other-weights", "one-leaves-and-one-joins", "eval-only"],
)
def test_the_same_weights_give_the_same_figures_after_a_change_of_blend_and_layout(run, weights, change):
    changed = blend(*(word for pair in zip(weights, (run.a, run.b, run.c), strict=True) for word in pair))
    resumed = train(run.flags | changed | change | {"train_iters": 11})
    record = first_evaluation(resumed)
    assert "valid_loss stays on the mixture that the run began with" in resumed.output
    assert (record["iteration"], record["valid_data"]) == (10, run.last["valid_data"])
    assert record["valid_loss"] == pytest.approx(run.last["valid_loss"], rel=1e-5)
    for name, loss in run.last["valid_loss_by_source"].items():
        assert record["valid_loss_by_source"][name] == pytest.approx(loss, rel=1e-5)
        assert record["valid_data_by_source"][name] == run.last["valid_data_by_source"][name]
    assert (run.c in record["valid_loss_by_source"]) == bool(weights[2])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("change", [{"global_batch_size": 9}, {"eval_iters": 5}, {"global_batch_size": 48}], ids=str)
def test_the_samples_stay_through_any_change_of_the_batch(run, change):
    resumed = train(run.flags | change | {"train_iters": 11})
    record = first_evaluation(resumed)
    assert (record["valid_data"], record["valid_data_by_source"]) == (
        run.last["valid_data"],
        run.last["valid_data_by_source"],
    )
    assert record["valid_loss"] == pytest.approx(run.last["valid_loss"], rel=1e-5)
    assert "an evaluation keeps the run's 24 samples" in resumed.output


def test_validation_goes_on_when_only_the_training_data_is_given_anew(run):
    resumed = train(run.flags | {"data_path": None, "split": None, "train_data_path": run.c, "train_iters": 11})
    assert first_evaluation(resumed)["valid_loss_by_source"] == pytest.approx(
        run.last["valid_loss_by_source"], rel=1e-5
    )


def test_the_first_mixture_outlasts_a_start_that_does_not_evaluate(run, tmp_path):
    flags = run.flags | blend(run.c)
    train(flags | {"train_iters": 11, "eval_iters": 0, "save": tmp_path})
    assert (
        first_evaluation(train(flags | {"train_iters": 12, "load": tmp_path}))["valid_data"] == run.last["valid_data"]
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"eval_samples": 10}, "--eval-samples (from 24 to 10)"),
        ({"seq_length": 8}, "after the change of --seq-length"),
    ],
)
def test_where_it_cannot_be_kept_the_run_warns_and_the_plot_breaks_the_line(run, change, words, tmp_path):
    metrics = shutil.copy(run.folder / "m.jsonl", tmp_path)
    assert words in train(run.flags | change | {"train_iters": 15, "metrics_file": metrics}).output
    stretches = Curves(metrics, []).evaluations["valid_loss", ""].stretches()
    assert [iterations.tolist() for _, iterations, _ in stretches] == [[5], [10, 15]]
    said = command("plot", run.folder / "m.jsonl", metrics, "--output", tmp_path / "p.png")
    assert "validation loss was not measured on the same data" in said


def test_a_source_that_is_gone_or_rewritten_is_refused(run, tmp_path):
    gone = write_tokens(tmp_path / "gone", [np.arange(100)] * 9)
    train(run.flags | blend(1, run.a, 1, gone) | {"finetune": True, "train_iters": 1, "save": tmp_path / "c"})
    flags = run.flags | blend(run.a) | {"load": tmp_path / "c"}
    write_tokens(gone, [np.arange(99)] * 9)
    assert f"cannot be read ({gone} now holds other tokens); put it back" in refusal(flags)
    (tmp_path / "gone.bin").unlink()
    assert f"{gone}.bin: no such file" in refusal(flags)
    anew = prepare(argv_of(flags | {"reset_validation_mixture": True}))
    assert [entry["name"] for entry in anew.mixtures["valid"]] == [run.a]
    assert any(str(note).startswith("warning: valid_loss is now of other validation data") for note in anew.notes)


def test_eval_only_on_other_data_measures_that_and_shadows_nothing(run, tmp_path):
    metrics = shutil.copy(run.folder / "m.jsonl", tmp_path)
    later = train(run.flags | {"data_path": None, "valid_data_path": run.c, "eval_only": True, "metrics_file": metrics})
    record = later.records[-1]
    assert record["valid_loss_by_source"] == {run.c: pytest.approx(record["valid_loss"])}
    assert record["valid_data"] != run.last["valid_data"]
    assert later.values("valid_loss")[-1] == run.last["valid_loss"] != record["valid_loss"]
    ((_, _, values),) = Curves(metrics, []).evaluations["valid_loss", ""].stretches()
    assert values[-1] == run.last["valid_loss"]


def test_wrong_flags(run):
    assert "needs 2 different names" in refusal(run.flags | {"validation_set_names": ["one"]})
    assert "--mock-data has no end" in refusal(LLAMA | {"full_validation": True})
