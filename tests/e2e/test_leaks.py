"""No run trains on tokens that it measures itself on."""

import shutil

import numpy as np
import pytest

from megatron_ext.data import ranges
from megatron_ext.job import prepare
from tests.harness import GPT, argv_of, command, data_command, refusal, train, write_tokens

FLAGS = GPT | {"mock_data": None, "num_layers": 1, "train_iters": 2, "lr_decay_style": "constant"}
HELD_OUT, TRAINED = "that this run has held out of", "this run has trained on tokens that would now be held out"


def documents(seed, count=40):
    random = np.random.default_rng(seed)
    return [random.integers(0, 200, size) for size in random.integers(5, 40, count)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abv"):
        write_tokens(name, documents(seed))
    for ending in ("bin", "idx"):
        shutil.copy(f"v.{ending}", f"copy.{ending}")
    data_command("merge", "--input", "b", "v", "--output-prefix", "merged")


@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.parametrize("trained", ["v", "copy", "merged"])
def test_a_new_run_is_refused(split, trained):
    problem = refusal(FLAGS | {"train_data_path": ["a", trained], f"{split}_data_path": "v"})
    assert problem.startswith(f"{trained} would train on tokens that are held out of v;")


def test_the_search_finds_a_copy_at_any_place_and_nothing_in_documents_of_the_same_lengths(monkeypatch):
    monkeypatch.setattr(ranges, "_STRETCH", 7)
    held_out = documents(9, 4)
    flags = FLAGS | {"train_data_path": "t", "valid_data_path": write_tokens("short", held_out)}
    for place in range(16):
        write_tokens("t", documents(5, 15)[:place] + held_out + documents(5, 15)[place:])
        assert "t would train on tokens that are held out of short" in refusal(flags)
    write_tokens("t", [199 - document for document in held_out] * 3)
    assert prepare(argv_of(flags)).notes == []


def test_what_was_held_out_is_remembered_through_other_validation_data_a_pause_and_a_branch():
    train(FLAGS | {"train_data_path": "a", "valid_data_path": "v", "save": "c"})
    train({"load": "c", "save": "c", "train_iters": 3, "valid_data_path": write_tokens("w", documents(7))})
    train({"branch_from": "c", "save": "branch", "train_iters": 4, "eval_iters": 0})
    for ending in ("bin", "idx"):
        shutil.move(f"v.{ending}", f"renamed.{ending}")
    for joining, source in (("renamed", "v"), ("merged", "v"), ("w", "w")):
        problem = refusal({"load": "branch", "train_iters": 5, "train_data_path": ["a", joining]})
        assert problem.startswith(f"{joining} would now train on tokens {HELD_OUT} {source}.")
    assert prepare(argv_of(FLAGS | {"load": "branch", "finetune": True, "train_data_path": "renamed"}))


def test_another_split_or_a_corpus_that_has_grown_moves_no_document_across():
    train(FLAGS | {"data_path": "a", "split": "50,50,0", "save": "c"})
    further = {"load": "c", "train_iters": 3}
    assert HELD_OUT in refusal(further | {"split": "100,0,0"})
    assert HELD_OUT in refusal(further | {"split": "100,0,0", "eval_iters": 0})
    assert HELD_OUT in refusal(further | {"data_path": write_tokens("grown", documents(0) + documents(8))})
    assert TRAINED in refusal(further | {"split": "25,75,0"})
    assert TRAINED in refusal({"load": "c", "eval_only": True, "split": "25,75,0"})
    named = prepare(argv_of({"load": "c", "eval_only": True, "valid_data_path": "a"}))
    assert "warning: the model has trained on tokens of a, so its loss there is too low" in map(str, named.notes)
    assert prepare(argv_of(further | {"data_path": ["a", "b"]}))


def test_other_start_and_end_tokens_hide_no_held_out_text(corpus):
    options = ("preprocess", "--input", corpus.text, "--tokenizer-model", corpus.tokenizer, "--workers", 1)
    data_command(*options, "--output-prefix", "bare", "--no-append-eod")
    data_command(*options, "--output-prefix", "framed", "--prepend-bos")
    flags = FLAGS | {"vocab_size": None, "tokenizer_model": corpus.tokenizer}
    train(flags | {"data_path": "bare_text_document", "split": "8,2,0", "save": "c"})
    for prefix in ("framed_text_document", corpus.prefix):
        assert HELD_OUT in refusal({"load": "c", "train_iters": 3, "train_data_path": prefix})


def test_what_was_trained_on_is_remembered_after_it_has_left_the_blend_and_by_an_average():
    train(FLAGS | {"train_data_path": "a", "valid_data_path": "v", "save": "c"})
    train({"load": "c", "save": "c", "train_iters": 3, "train_data_path": "b"})
    command("average", "c/iter_0000002", "c", "--save", "mean")
    seen = {"valid_data_path": write_tokens("part", documents(0)[5:20])}
    assert TRAINED in refusal({"load": "c", "train_iters": 4} | seen)
    anew = FLAGS | {"load": "c", "finetune": True, "train_data_path": "b"}
    for flags in ({"load": "c", "eval_only": True}, {"load": "mean", "eval_only": True}, anew):
        assert "warning: the model has trained on tokens of part" in "".join(
            map(str, prepare(argv_of(flags | seen)).notes)
        )
    shutil.copy("b.bin", "v.bin"), shutil.copy("b.idx", "v.idx")
    assert "v is not what the run has measured itself on" in refusal({"load": "c", "eval_only": True})
