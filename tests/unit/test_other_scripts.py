"""Flags as they stand in scripts and config files that were written for Megatron-LM and its forks."""

import os
import subprocess
import sys

import pytest

from megatron_ext.config import megatron_flags
from megatron_ext.config.parse import parse
from megatron_ext.job import prepare
from tests.harness import GPT, ROOT, argv_of, refusal


@pytest.fixture
def from_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, *argv):
        (tmp_path / "c.yaml").write_text(content)
        return parse(["--config", "c.yaml", *argv])

    return read


def test_every_flag_of_megatron_lm_is_known():
    names = (ROOT / "tests/fixtures/megatron_flags.txt").read_text().split("\n", 1)[1].split()
    assert len(names) > 1000
    assert [name for name in names if any("unknown flag" in problem for problem in parse([f"--{name}"]).problems)] == []


def test_no_wildcard_ignores_a_flag():
    assert not any(sign in names for names in megatron_flags.IGNORED.values() for sign in "*?[")
    assert "unknown flag" in parse(["--dataloader-shuffle-documents"]).problems[0]


@pytest.mark.parametrize("alias", megatron_flags.SWITCH_ALIASES)
def test_an_alias_takes_the_values_of_any_switch(alias, from_yaml):
    on = parse([f"--{alias}"]).values
    assert on
    for word in ("1", "true", "Yes", "ON"):
        assert from_yaml(f"{alias}: {word}").values == on
    for word in ("0", "False", "no", "off"):
        assert from_yaml(f"{alias}: {word}").values == from_yaml(f"{alias}: 1", f"--{alias}={word}").values == {}
    negation = f"no_{alias}".replace("-", "_")  # some are flags of ours
    assert from_yaml(f"{alias}: 1", f"--no-{alias}").values == ({negation: True} if negation in on else {})
    assert "is a switch" in from_yaml(f"{alias}: maybe").problems[0]


def test_a_negated_switch_takes_them_too(from_yaml):
    assert from_yaml("no-swiglu: 1\nno-bf16: false").values == {"swiglu": False, "bf16": True}
    assert from_yaml("no-position-embedding: 1").values == {"position_embedding_type": "none"}


def test_flags_of_forks_and_later_releases():
    words = "--eval-iters -1 --ckpt-format torch --wandb-project p --wandb-name run --use-mpi"
    job = prepare([*argv_of(GPT), *words.split(), "--dataloader-inter-document-masking"])
    assert (job.config.evaluation.eval_iters, job.config.logging.wandb_exp_name) == (0, "run")
    assert job.config.data.reset_attention_mask
    assert job.config.data.reset_position_ids
    assert any(note.text.startswith("--ckpt-format torch: checkpoints here are torch_dist") for note in job.notes)


def test_new_names_and_choices_of_our_flags():
    parsed = parse(["--original-max-position-embeddings", "8192", "--muon-tp-mode", "layer_sharded"])
    assert parsed.values == {"yarn_original_max_position_embeddings": 8192, "muon_tp_mode": "layer_sharded"}


@pytest.mark.parametrize(
    ("harmless", "refused"),
    [
        ("--muon-use-syrk --moe-router-skip-muon", "--muon-split-qkv-per-head"),
        ("--no-moe-grouped-gemm --moe-num-hash-layers 0", "--moe-shortcut-connection"),
        ("--attention-cp-layout zigzag", "--attn-logit-softcapping 30"),
        ("--rmsnorm-impl liger --rmsnorm-weight-decay-mult 0", "--rmsnorm-weight-decay-mult 0.5"),
        ("--cuda-graph-pair-hybrid-layers", "--cuda-graph-thd-max-packed-sequences 8"),
    ],
)
def test_of_flags_with_like_names_only_those_that_change_the_run_are_refused(harmless, refused):
    parsed = parse(harmless.split())
    assert (parsed.values, parsed.problems, len(parsed.notes)) == ({}, [], 1)
    assert f"{refused.split()[0]}: " in refusal(GPT, *refused.split())


def test_a_flag_that_changes_the_model_only_there_names_ours():
    gelu, vocabulary = parse(["--no-bias-gelu-fusion", "--pad-vocab-size-to", "50304"]).notes
    assert "--gelu-form exact" in gelu.text
    assert "give --vocab-size" in vocabulary.text


def test_a_feature_that_is_turned_off_is_not_refused(from_yaml):
    assert from_yaml("use_megatron_fsdp: False\nretro-project-dir: None").problems == []
    assert "other optimizers" in from_yaml("start-weight-decay: 0").problems[0]


def test_only_near_spellings_are_suggested():
    assert "unknown flag --use-q-loss; --help lists" in refusal(GPT, "--use-q-loss")
    assert "did you mean --eod-mask-loss?" in refusal(GPT, "--eod-mask-los")


@pytest.mark.parametrize("word", ["None", "null", "~", "false", "False"])
def test_ways_to_say_not_given(from_yaml, word):
    parsed = from_yaml(f"save: somewhere\nsave: {word}\nlr-decay-iters: {word}\nwandb-project: {word}")
    assert (parsed.values, parsed.problems) == ({}, [])
    assert from_yaml(f"save: '{word}'").values["save"].endswith(word.strip("~"))


def test_none_is_a_choice_where_there_is_one_and_true_is_no_path(from_yaml):
    assert from_yaml("position-embedding-type: None").values == {"position_embedding_type": "none"}
    assert "c.yaml:1: save needs a path, not true" in from_yaml("save: true").problems[0]


def test_variables_expand(from_yaml, monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", "/fast $disk")
    monkeypatch.setenv("DEPTH", "3")
    monkeypatch.delenv("NOPE", raising=False)
    parsed = from_yaml("save: $SCRATCH/ck\nnum-layers: ${DEPTH}\ndata-path: [1, $SCRATCH/a]\nwandb-name: $DEPTH $NOPE")
    expected = {"save": "/fast $disk/ck", "num_layers": 3, "data_path": ("1", "/fast $disk/a")}
    assert parsed.values == expected | {"wandb_exp_name": "3 $NOPE"}
    (problem,) = from_yaml("lr: 1\nsave: $NOPE/ck").problems
    assert problem.startswith("c.yaml:2: the variable NOPE is not set")
    (tmp_path / "$SCRATCH").mkdir()
    parsed = from_yaml("save: $SCRATCH/ck")
    assert parsed.values == {"save": "$SCRATCH/ck"}
    assert "exists under that very name" in parsed.notes[0].text
    assert parse(["--save", "$DEPTH"]).values == {"save": "$DEPTH"}


def test_a_terminal_without_unicode_gets_escapes():
    argv = [sys.executable, "-m", "megatron_ext", "check", "--config", ROOT / "examples/tiny.yaml"]
    done = subprocess.run(argv, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "")
    assert r"TP 1 \xd7 PP 1" in done.stdout
