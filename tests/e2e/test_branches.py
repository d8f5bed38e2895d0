"""Branches, milestones, averages and a vocabulary that grows."""

import re
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_ext.job import prepare
from tests.harness import (
    DROPOUT,
    EXPERTS,
    GPT,
    LLAMA,
    UNTIED,
    Recorded,
    Training,
    argv_of,
    command,
    data_command,
    layout,
    refusal,
    train,
)
from tests.processes import Process

MAIN = GPT | DROPOUT | {"lr_decay_style": "constant", "save_interval": 2}
COOLDOWN = MAIN | {"lr_decay_style": "WSD", "lr_wsd_decay_iters": 12, "train_iters": 16, "save_interval": 4}


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def main(tmp_path_factory):
    folder = tmp_path_factory.mktemp("main")
    train(MAIN | {"save": folder, "metrics_file": folder / "m.jsonl"})
    return folder


@pytest.mark.slow
def test_a_branch_that_is_killed_and_resubmitted_ends_as_an_unbroken_one(main, tmp_path):
    before, flags = contents(main), COOLDOWN | {"branch_from": main, "ckpt_step": 4}
    unbroken = train(flags | {"save": tmp_path / "unbroken"})
    flags |= {"save": tmp_path / "broken", "metrics_file": tmp_path / "m.jsonl"}
    for iteration in (5, 10):
        Training(flags).reach(iteration).kill()
    run = train(flags)

    for field in ("loss", "grad_norm", "lr", "valid_loss"):
        assert run.values(field) == unbroken.values(field)
    assert unbroken.values("loss")[0] == Recorded(main / "m.jsonl").values("loss")[4]
    assert contents(main) == before
    parent = (main / "run_id.txt").read_text().strip()
    ((own, named),) = {(start["run_id"], start["parent"]["run_id"]) for start in run.events("start")}
    assert named == parent and own not in (parent, unbroken.events("start")[0]["run_id"])
    assert f"branch of  {main}/iter_0000004" in command("inspect", tmp_path / "broken")
    assert "jumps" not in unbroken.output
    assert "holds a branch of" in refusal(flags | {"ckpt_step": 6})


def test_a_branch_from_the_latest_stays_where_it_began_when_its_parent_goes_on(main, tmp_path):
    parent = shutil.copytree(main, tmp_path / "parent")
    flags = MAIN | {"branch_from": parent, "save": tmp_path / "b", "train_iters": 10**6, "save_interval": None}
    Training(flags).reach(11).kill()
    train(MAIN | {"load": parent, "save": parent, "train_iters": 12})
    assert prepare(argv_of(flags)).start.path == parent / "iter_0000010"


def test_a_jump_of_the_learning_rate_is_told_with_both_rates(main, tmp_path):
    flags = MAIN | {"branch_from": main, "save": tmp_path, "train_iters": 11, "lr": 5e-4}
    note = "the learning rate jumps from 0.002 to 0.0005, after iteration 10"
    assert note in command("check", *argv_of(flags))
    assert note in train(flags).output


def test_what_a_branch_must_not_do(main, tmp_path):
    flags = COOLDOWN | {"branch_from": main, "save": tmp_path / "b"}
    train(MAIN | {"save": tmp_path / "other", "train_iters": 1})
    wrong = {
        "needs a --save folder of the branch's own": {"save": main, "branch_from": main / "iter_0000004"},
        "is the parent's; give the branch its own": {"metrics_file": main / "m.jsonl"},
        "count from its parent's start": {"train_iters": 10},
        "--finetune each say where to start": {"finetune": True},
        "holds a run that is no branch": {"save": tmp_path / "other"},
        "has no such checkpoint": {"ckpt_step": 3},
    }
    for words, change in wrong.items():
        assert words in refusal(flags | change)


def exported(checkpoint, folder):
    command("export-hf", checkpoint, "--output", folder)
    return load_file(folder / "model.safetensors")


def test_an_average_equals_the_mean_of_the_exports(main, tmp_path):
    flags = LLAMA | {key: EXPERTS[key] for key in ("num_experts", "moe_ffn_hidden_size", "moe_layer_freq")}
    flags |= {"qk_layernorm": True, "save": tmp_path / "c", "load": tmp_path / "c", "save_interval": 4}
    train(flags | layout(tp=2, sp=True, dp=2, ep=2, zero=3, exit_interval=4))
    last = train(flags | layout(pp=2))
    paths = sorted((tmp_path / "c").glob("iter_*"))
    command("average", *paths, "--save", tmp_path / "mean")

    exports = [exported(path, tmp_path / path.name) for path in paths]
    for name, tensor in exported(tmp_path / "mean", tmp_path / "hf").items():
        assert torch.equal(tensor, torch.stack([one[name] for one in exports]).double().mean(0).float()), name
    assert len(exports) == 3 and "average of" in command("inspect", tmp_path / "mean")
    mean = train(flags | {"load": tmp_path / "mean", "eval_only": True})
    assert mean.values("valid_data") == last.values("valid_data")
    assert mean.values("valid_loss") == pytest.approx(last.values("valid_loss"), rel=0.02)
    assert "differ in --" in command("average", paths[0], main, "--save", tmp_path / "x", status=2)
    assert "each once" in command("average", tmp_path / "c", paths[-1], "--save", tmp_path / "x", status=2)
    assert "already holds" in command("average", *paths, "--save", main, status=2)


@pytest.mark.slow
def test_averaging_holds_a_few_boxes_whatever_the_size_of_a_tensor(tmp_path):
    size = {"vocab_size": 1_500_000, "seq_length": 2, "micro_batch_size": 1, "global_batch_size": 1, "eval_iters": 0}
    train(GPT | size | {"save": tmp_path / "c", "save_interval": 1, "train_iters": 2, "no_save_optim": True})

    def measure():
        Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().memory_info().rss
        from megatron_ext.commands.average import main

        main([*map(str, (tmp_path / "c").glob("iter_*")), "--save", str(tmp_path / "mean")])
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        print("rise", peak - before)

    # The embedding alone has 288 MB.
    assert int(Process(measure).wait().output.split("rise")[1]) < 220e6


@pytest.mark.mostly_slow
@pytest.mark.parametrize("tying", [{}, UNTIED], ids=["tied", "untied"])
def test_a_finetune_grows_the_vocabulary_alike_on_any_layout(corpus, tying, tmp_path):
    train(LLAMA | tying | corpus.flags | {"save": tmp_path / "old"})
    old = exported(tmp_path / "old", tmp_path / "hf")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    tokenizer.add_tokens([f"<new{number}>" for number in range(70)])
    tokenizer.save_pretrained(tmp_path / "larger")
    flags = {key: LLAMA[key] for key in ("mock_data", "micro_batch_size", "global_batch_size", "eval_iters")}
    flags |= {"load": tmp_path / "old", "tokenizer_model": tmp_path / "larger", "train_iters": 3, "lr": 0}
    assert "give --finetune to grow" in refusal(flags)

    for name, parallel in {"one": {}, "many": layout(tp=2, pp=2)}.items():
        assert "grows from 600 to 670" in train(flags | parallel | {"finetune": True, "save": tmp_path / name}).output
        for key, tensor in exported(tmp_path / name, tmp_path / f"hf-{name}").items():
            assert torch.equal(tensor[: len(old[key])], old[key])
            if "embed" in key or "lm_head" in key:
                torch.testing.assert_close(tensor[600:], old[key].mean(0).expand(70, -1))
    assert AutoTokenizer.from_pretrained(tmp_path / "hf-many").encode("<new69>")[-1] == 669
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "hf-many").config.vocab_size == 670
    other = tmp_path / "other.model"
    (tmp_path / "t.txt").write_text(corpus.text.read_text().upper())
    data_command("train-tokenizer", "--input", tmp_path / "t.txt", "--vocab-size", 700, "--output", other)
    assert re.search(r"id \d+ was", refusal(flags | {"finetune": True, "tokenizer_model": other}))
