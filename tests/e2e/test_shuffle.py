"""Shuffled documents, each of which knows its raw file and line."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from data_tools import shuffle
from data_tools.documents import Documents, numbered, origins_of
from megatron_ext.data.origins import Origins
from megatron_ext.data.token_file import TokenFile
from megatron_ext.job import prepare
from tests.harness import GPT, argv_of, data_command, refusal, write_tokens
from tests.unit.test_token_files import built_by_megatron


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    """Sorted by topic. A document's first two tokens are its shard and its line, and every tenth line is blank."""
    monkeypatch.chdir(tmp_path)
    for shard in range(4):
        lines = [json.dumps({"text": f"{shard} {n}" + " 7" * (n % 37)}) * (n % 10 > 0) for n in range(1, 301)]
        Path(f"{shard}.jsonl").write_text("\n".join(lines))


def preprocess(prefix, *argv, shards="*.jsonl", before=None):
    data_command("preprocess", "--input", shards, "--vocab-size", 400, "--output-prefix", prefix, *argv, before=before)
    return f"{prefix}_text_document"


def content_of(prefix):
    return [Path(prefix + ending).read_bytes() for ending in (".bin", ".idx", ".meta.json", ".origins")]


def heads_of(prefix):
    file = TokenFile(prefix)
    return file.read([(start, 2) for start, _ in file.sequence_spans([range(file.sequences)])]).reshape(-1, 2).tolist()


def in_little_memory():
    shuffle._MOST_BYTES, shuffle._MOST_PILES = 2000, 3


def test_the_order_follows_from_the_seed_alone():
    expected = content_of(whole := preprocess("whole"))
    assert content_of(preprocess("piles", "--workers", 1, before=in_little_memory)) == expected
    plain, other = preprocess("plain", "--no-shuffle"), preprocess("other", "--seed", 5)
    assert heads_of(plain) == sorted(heads_of(whole)) == sorted(heads_of(other)) and heads_of(whole) != heads_of(other)
    for source in (plain, other):
        data_command("shuffle", "--input", source, "--output-prefix", "again")
        assert content_of("again") == expected
    # What --split holds out has all topics.
    assert np.bincount(np.array(heads_of(whole))[-200:, 0]).min() > 35
    assert not list(Path().glob("*partial*"))


def test_each_document_keeps_its_origin_through_merges_and_shuffles():
    first, second = preprocess("a", shards="[01].jsonl"), preprocess("b", "--no-shuffle", shards="[23].jsonl")
    data_command("merge", "--input", second, write_tokens("foreign", [[9, 9]]), first, "--output-prefix", "merged")
    data_command("shuffle", "--input", "merged", "--output-prefix", "mixed", before=in_little_memory)
    for prefix in ("merged", "mixed"):
        origins, heads = Origins(TokenFile(prefix)), heads_of(prefix)
        expected = [None if shard == 9 else f"{Path.cwd()}/{shard}.jsonl:{line}" for shard, line in heads]
        assert list(map(origins.of, range(len(heads)))) == expected and len(heads) == 1081
    Path("mixed.origins").write_bytes(Path(f"{first}.origins").read_bytes())
    assert "mixed.origins is damaged, or belongs to other tokens" in data_command("inspect", "mixed", status=2)


def test_a_document_of_several_sentences_stays_whole():
    documents = [[[number] * 2, [number] * (number % 3 + 1)] for number in range(30)]
    data_command("shuffle", "--input", built_by_megatron("theirs", documents, np.uint16), "--output-prefix", "mixed")
    file = TokenFile("mixed")
    found = [file.read([span]).tolist() for span in file.sequence_spans([range(file.sequences)])]
    assert found != sorted(found) == [first + second for first, second in documents]
    flags = GPT | {"mock_data": None, "split": "1,0,0", "eval_iters": 0, "pack_documents": True}
    assert "`python -m data_tools shuffle` joins them" in refusal(flags | {"data_path": "theirs"})


def test_ten_times_the_documents_take_no_more_memory(monkeypatch):
    monkeypatch.setattr(shuffle, "_MOST_BYTES", 2**18), monkeypatch.setattr(shuffle, "_MOST_PILES", 16)
    peaks = []
    for count in (20, 200):
        origins = (numbered(origins_of(0, [1] * 50), 50 * n) for n in range(count))
        batches = (Documents(np.zeros(50_000, "<u2"), np.full(50, 1000, "<i4"), one) for one in origins)
        tracemalloc.start()
        assert sum(len(one.lengths) for one in shuffle.shuffled(batches, count * 10**5, 1, Path("piles"))) == 50 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] < 3 * 10**6


def test_a_shuffle_hides_no_held_out_text_and_a_few_shared_documents_are_no_leak():
    flags = GPT | {"mock_data": None, "vocab_size": 400, "valid_data_path": preprocess("v", shards="3.jsonl")}
    assert "would train on tokens that are held out" in refusal(flags | {"train_data_path": preprocess("all")})
    Path("3.jsonl").write_text("\n".join(Path("3.jsonl").read_text().splitlines()[::12]))
    assert prepare(argv_of(flags | {"train_data_path": preprocess("few")}))


def test_parts_are_merged_in_the_order_of_their_numbers():
    for name, part in (("b", "0/2"), ("a", "1/2")):
        preprocess(f"parts/{name}", "--part", part)
    data_command("merge", "--input", "parts/*", "--output-prefix", "merged")
    assert content_of("merged") == content_of(preprocess("whole"))
