"""Token files: the same as megatron-core's, and checked before a run starts."""

import os
import re
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import Split

from data_tools import inspection
from data_tools.writer import TokenWriter
from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.data.origins import Origins
from megatron_ext.data.token_file import TokenFile
from megatron_ext.job import prepare
from megatron_ext.tokenizer import load_tokenizer
from tests import harness
from tests.harness import GPT, argv_of, data_command, first_samples, train, write_tokens

FLAGS = GPT | {"mock_data": None, "eval_iters": 0, "split": "1,0,0"}


def refusal(flags):
    return harness.refusal(FLAGS | flags)


def built_by_megatron(prefix, documents, dtype):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for sentences in documents:
        builder.add_document(torch.tensor([id for ids in sentences for id in ids]), [len(ids) for ids in sentences])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def test_our_files_are_megatron_cores_byte_for_byte_and_feed_its_dataset(corpus, tmp_path):
    tokenizer = load_tokenizer(schema.TokenizerFlags(tokenizer_model=str(corpus.tokenizer)))
    documents = [[*ids, tokenizer.eod] for ids in tokenizer.encode([text for text in corpus.documents if text])]
    order = Origins(TokenFile(corpus.prefix)).records(0, len(documents))["number"]
    documents = [documents[number] for number in order]
    theirs = built_by_megatron(tmp_path / "theirs", [[ids] for ids in documents], np.uint16)
    for ending in (".bin", ".idx"):
        assert Path(corpus.prefix + ending).read_bytes() == Path(theirs + ending).read_bytes()

    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=16,
        blend=([corpus.prefix], None),
        split="1,0,0",
        path_to_cache=str(tmp_path),
        tokenizer=SimpleNamespace(eod=tokenizer.eod, vocab_size=600, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    longest = np.array([np.argmax([len(ids) for ids in documents])], np.int32)
    dataset = GPTDataset(IndexedDataset(corpus.prefix), corpus.prefix, longest, None, Split.train, config)
    ours = write_tokens(tmp_path / "one", [documents[longest[0]]])
    (source,) = prepare(argv_of(FLAGS | {"data_path": ours, "vocab_size": 600, "seq_length": 16})).datasets["train"]
    samples = first_samples(source, source.samples_per_epoch)
    assert sorted(dataset[i]["tokens"].tolist() for i in range(len(dataset))) == sorted(samples[:, :-1].tolist())


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_megatron_cores_files_are_read_and_merged_with_their_documents(tmp_path, dtype):
    first = built_by_megatron(tmp_path / "a", [[[1, 2], [3]], [[4, 5, 6, 7]]], dtype)
    second = built_by_megatron(tmp_path / "b", [[[8], [9], [65_000]]], np.uint16)
    data_command("merge", "--input", first, second, "--output-prefix", tmp_path / "out/m")
    ours, theirs = TokenFile(str(tmp_path / "out/m")), IndexedDataset(str(tmp_path / "out/m"))
    assert [ours.document_offset(number) for number in range(4)] == [0, 3, 7, 10]
    assert [ids.tolist() for ids in theirs[:]] == [[1, 2], [3], [4, 5, 6, 7], [8], [9], [65_000]]
    assert theirs.document_indices.tolist() == [0, 2, 3, 6]
    assert "is one of the inputs" in data_command("merge", "--input", tmp_path, "--output-prefix", first, status=2)


def test_faults_are_caught_at_the_start(tmp_path, corpus):
    path = write_tokens(tmp_path / "p", [[5] * 30, [203] * 30])
    assert "holds token id 203, beyond the vocabulary of 203" in refusal({"data_path": path})
    wide = {"data_path": path, "vocab_size": 300}
    assert "leaves 0 tokens of" in refusal(wide | {"split": "99990,8,2", "eval_iters": 1})
    assert "nothing to train on" in refusal(wide | {"split": "0,1,0"})
    assert "up to three shares" in refusal(wide | {"split": "a,b"})
    assert "a weight before every path" in refusal(wide | {"data_path": ("0.5", path, path)})
    assert "did you mean" in refusal({"data_path": corpus.prefix.removesuffix("_text_document")})
    other = {"data_path": corpus.prefix, "vocab_size": None, "tokenizer_model": harness.OTHER_TOKENIZER}
    assert "was made by SentencePieceTokenizer with 600 tokens" in refusal(other)
    os.truncate(path + ".bin", 100)
    assert "p.bin is cut short" in refusal(wide)
    Path(path + ".idx").write_bytes(b"TNTIDX\0\0" * 9)
    assert "p.idx is not a Megatron token index" in refusal(wide)


def test_a_blend_from_a_file(tmp_path):
    a, b = (write_tokens(tmp_path / name, [[len(name)] * 50]) for name in ("a", "b c"))
    (tmp_path / "blend.txt").write_text(f"\ufeff# weights\r0.75 {a}\r\n\r\n.25 '{b}'")
    sources = prepare(argv_of(FLAGS | {"data_args_path": tmp_path / "blend.txt"})).datasets["train"]
    assert [(source.name, source.weight) for source in sources] == [(a, 3), (b, 1)]


def test_a_comment_starts_only_at_a_word_and_a_tilde_is_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = [write_tokens(tmp_path / name, [[ord(name[0])] * 50]) for name in ("c#", "java", "a #b")]
    (tmp_path / "blend.txt").write_text("0.5 ~/c# 0.5 ~/java # it's a comment\n1 '~/a #b' \\\n")
    sources = prepare(argv_of(FLAGS | {"data_args_path": tmp_path / "blend.txt"})).datasets["train"]
    assert [source.name for source in sources] == names


@pytest.mark.parametrize("kind", ["config", "data_args_path"])
def test_each_kind_of_file_expands_a_path_alike(tmp_path, monkeypatch, kind):
    def flags(word):
        Path("file").write_text(f"data-path: {word}" if kind == "config" else word)
        return FLAGS | {kind: "file"}

    monkeypatch.chdir(tmp_path)
    for name, value in {
        "HOME": str(tmp_path),
        "DATA": f"{tmp_path}/my data",
        "TILDE": "~/my data",
        "NAME": "p",
    }.items():
        monkeypatch.setenv(name, value)
    path = write_tokens(tmp_path / "my data/p", [[1] * 50])
    expected = dict.fromkeys(["$DATA/p", "${DATA}/$NAME", "'~/my data/p'", "$TILDE/p"], path)
    expected["$HOME$/p"] = write_tokens("$HOME$/p", [[2] * 50])
    for word, name in expected.items():
        assert prepare(argv_of(flags(word))).datasets["train"][0].name == name
    assert "the variable NO_SUCH is not set" in refusal(flags("$NO_SUCH/p"))
    assert "URL" in refusal(flags("ftp://lab/p"))


def test_merge_takes_no_tokens_twice(tmp_path):
    documents = np.random.default_rng(0).integers(0, 200, (100, 50))
    other = np.concatenate([documents[:-1], documents[:1]])
    a, b = write_tokens(tmp_path / "a", documents), write_tokens(tmp_path / "b", other)
    copy = built_by_megatron(tmp_path / "copy", [[ids] for ids in documents.tolist()], np.uint16)
    output = data_command("merge", "--input", a, b, copy, "--output-prefix", tmp_path / "all")
    assert f"left out, as a copy: {copy} (of {a})" in output
    assert TokenFile(str(tmp_path / "all")).read([(0, 10_000)]).tolist() == [*documents.flat, *other.flat]
    assert TokenFile(str(tmp_path / "all")).tokens == 10_000
    refused = data_command("merge", "--input", tmp_path, "--output-prefix", tmp_path / "out/again", status=2)
    assert f"{tmp_path}/all begins with all of {a}" in refused


def test_a_blend_has_no_file_twice_unless_its_run_already_had(tmp_path, monkeypatch):
    a, copy = (write_tokens(tmp_path / name, [range(50)] * 9) for name in ("a", "copy"))
    assert f"{a} is given twice" in refusal({"data_path": (a, a)})
    assert f"{copy} holds the same tokens as {a}" in refusal({"data_path": ("1", a, "2", copy)})
    flags = FLAGS | {"data_path": (a, copy), "save": tmp_path / "c", "load": tmp_path / "c", "train_iters": 1}
    train(flags, before=lambda: monkeypatch.setattr("megatron_ext.data.scrutiny.repeats", lambda *_: []))
    assert [source.name for source in prepare(argv_of(flags)).datasets["train"]] == [a, copy]


def test_the_advice_for_an_empty_or_a_small_shard_works(tmp_path):
    whole = write_tokens(tmp_path / "in/whole", [range(50)] * 200)
    few, tiny = write_tokens(tmp_path / "in/few", [[3] * 50] * 10), write_tokens(tmp_path / "in/tiny", [[4] * 5])
    TokenWriter(empty := str(tmp_path / "in/empty"), np.dtype("<i4")).finish(None, 0)
    flags = {"split": "969,30,1", "eval_iters": 1}
    for shard, fault in {empty: "is empty", tiny: "has 5 tokens, and a sample takes --seq-length + 1 = 13"}.items():
        refused = refusal(flags | {"data_path": (whole, shard), "split": "9,1,0"})
        assert refused.startswith(f"--data-path: {shard} {fault}; leave it out, or join") and "--split" not in refused

    splits = set(re.findall(r"--split ([\d,]+\d)", refusal(flags | {"data_path": (whole, few)}))) - {"969,30,1"}
    assert splits == {"8,1,1", "100,0,0"}
    for split in splits:
        prepare(argv_of(FLAGS | flags | {"data_path": (whole, few), "split": split}))
    data_command("merge", "--input", tmp_path / "in", "--output-prefix", tmp_path / "all")
    job = prepare(argv_of(FLAGS | flags | {"data_path": tmp_path / "all", "split": "9,1,0"}))
    assert job.datasets["train"][0].tokens + job.datasets["valid"][0].tokens == 210 * 50 + 5


@pytest.mark.parametrize("tokens", [[2] * 50, [2] * 500, [1] * 20], ids=["as long", "longer", "shorter"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_that_has_changed_is_not_read_and_one_that_was_touched_is(tmp_path, tokens, in_place):
    file = TokenFile(write_tokens(tmp_path / "p", [[1] * 50]))
    file.fingerprint()
    write_tokens(tmp_path / "p", [[1] * 50])
    os.utime(file.bin, (1, 1))
    assert file.read([(3, 2)]).tolist() == [1, 1]
    if in_place:
        Path(file.bin).write_bytes(np.array(tokens, "<i4").tobytes())
    else:
        write_tokens(tmp_path / "p", [tokens])
    with pytest.raises(InputError, match=r"p\.bin has changed while it was being read"):
        file.read([(3, 2)])


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 141), st.sampled_from([0, 1, 2, 8, 127, 128, 255])), max_size=4),
    st.integers(100, 400),
)
def test_a_fuzzed_index_gives_data_or_a_clear_error(tmp_path_factory, changes, length):
    path = write_tokens(tmp_path_factory.mktemp("fuzz") / "p", [[7] * 20] * 5)
    content = bytearray(Path(path + ".idx").read_bytes())
    for place, value in changes:
        content[place] = value
    Path(path + ".idx").write_bytes(content[:length])
    with suppress(InputError):
        inspection.show(path, schema.TokenizerFlags(), 3)
    try:
        job = prepare(argv_of(FLAGS | {"data_path": path, "split": "3,1,1", "eval_iters": 1}))
    except InputError as error:
        assert path in str(error)
    else:
        assert all((first_samples(source, 20) == 7).all() for (source,) in job.datasets.values())
