"""Raw shards and token files on a real S3 server. Every process that is given a URL runs in the server's namespace."""

import gzip
import os
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from megatron_ext.common import objects
from megatron_ext.data import loader
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.job import prepare
from tests.chats import preprocessed, write_lines
from tests.harness import GPT, LLAMA, argv_of, assert_same_run, data_command, train, write_tokens
from tests.object_store import BUCKET, SECRET
from tests.processes import Process

pytestmark = pytest.mark.slow
FLAGS = GPT | {"mock_data": None, "num_layers": 1, "split": "8,1,1"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def large_files(store, count, tokens):
    random = np.random.default_rng(0)
    for number in range(count):
        write_tokens(
            f"data/{number}", np.split(random.integers(0, 200, tokens), np.unique(random.integers(1, tokens, 99)))
        )
    store.upload("data", f"{BUCKET}/data")
    return [f"{BUCKET}/data/{number}" for number in range(count)]


def test_the_data_tools_read_and_write_objects_as_they_do_files(store, corpus):
    (raw := Path("raw")).mkdir()
    records = [{"text": text} for text in corpus.documents[:90]]
    write_lines(raw / "a.jsonl", records[:30])
    (raw / "b.jsonl.gz").write_bytes(gzip.compress(write_lines(raw / "b.md", records[30:60]).read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records[60:]), raw / "c.parquet")
    store.upload(raw, f"{BUCKET}/raw")

    def remote(*argv, **options):
        return data_command(*argv, before=store.enter, **options)

    argv = ["preprocess", "--tokenizer-model", corpus.tokenizer, "--input"]
    data_command(*argv, raw, "--output-prefix", "local")
    listing = remote(*argv, f"{BUCKET}/raw", "--part", "0/2", "--output-prefix", f"{BUCKET}/parts/0")
    assert f"to read it): {BUCKET}/raw/b.md" in listing
    remote(*argv, f"{BUCKET}/r*/*.[jp]*", "--part", "1/2", "--output-prefix", f"{BUCKET}/parts/1")
    remote("merge", "--input", f"{BUCKET}/parts", "--output-prefix", f"{BUCKET}/whole/p")
    store.download(f"{BUCKET}/whole", "whole")
    for ending in (".bin", ".idx", ".meta.json"):
        assert Path(f"whole/p{ending}").read_bytes() == Path(f"local_text_document{ending}").read_bytes()
    assert f", from {BUCKET}/raw/" in remote("inspect", f"{BUCKET}/whole/p")

    store.upload("local_text_document.bin", f"{BUCKET}/theirs/train.bin")
    converting = ["--format", "nanogpt", "--no-shuffle", "--output-prefix", "again"]
    remote("convert", *argv[1:], f"{BUCKET}/theirs", *converting)
    assert Path("again.idx").read_bytes() == Path("whole/p.idx").read_bytes()
    assert "no such file" in remote(*argv, f"{BUCKET}/none", "--output-prefix", "p", status=2)
    assert "no such bucket" in remote(*argv, raw, "--output-prefix", "s3://other/p", status=2)


def test_chats_and_text_give_the_local_run_and_a_wrong_key_gives_one_error(store, corpus):
    (folder := Path("chats")).mkdir()
    flags = LLAMA | preprocessed("gemma", corpus.tokenizer, folder, 200).flags | {"split": "8,1,1"}
    flags |= {"num_layers": 1, "seq_length": 128, "train_iters": 3}
    store.upload(folder, f"{BUCKET}/chats")
    remote = flags | {"data_path": f"{BUCKET}/{flags['data_path']}"}
    assert_same_run(train(remote, before=store.enter), train(flags), 0, 0)
    blend = {"data_path": [f"{BUCKET}/{number}" for number in range(3)], "save": f"{BUCKET}/c", "load": f"{BUCKET}/c"}
    refused = train(remote | blend, status=2, before=lambda: store.enter(AWS_SECRET_ACCESS_KEY=f"not-{SECRET}")).output
    assert refused.count("refuses the credentials") == 1 and SECRET not in refused


def test_a_nodes_ranks_make_the_requests_of_one(store, monkeypatch):
    # Else they would ask for each object's size again, should that time run out while they start.
    monkeypatch.setattr("megatron_ext.data.files._HEAD_SECONDS", 10**9)
    flags = FLAGS | {"data_path": large_files(store, 6, 600_000)}

    def requests_of(ranks):
        def start(rank):
            launch = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
            argv = argv_of(flags | {"object_storage_cache_path": f"cache-{ranks}"})
            return Process(lambda: not prepare(argv, ranks), lambda: store.enter(**launch))

        for process in list(map(start, range(ranks))):
            process.wait()
        return store.take_requests()

    # Each process first asks whether the bucket is there.
    alone, together = requests_of(1), requests_of(4)
    assert len(together) == len(alone) + 3 and len(alone) < 6 * 80


def test_the_loader_fetches_large_pieces_ahead_into_a_cache_that_stays_bounded(store):
    (url,) = large_files(store, 1, 2_000_000)
    flags = FLAGS | {"split": "1,0,0", "eval_iters": 0, "object_storage_cache_path": "cache"}

    def batches(path, **more):
        job = prepare(argv_of(flags | {"data_path": path} | more))
        return loader.load(Sampler(job.datasets["train"], Position.first(job.config)), [12] * 40, job.config.data, 0, 1)

    def without_the_server():
        """After the first batch, those that follow are there already."""
        samples, done = Sampler.samples, []
        Sampler.samples = lambda *arguments: (samples(*arguments), done.append(1))[0]
        ours, expected = batches(url), [rows.tokens for _, rows in batches("data/0")]
        done.clear()
        assert np.array_equal(next(ours)[1].tokens, expected[0])
        while len(done) <= loader._AHEAD_OF_A_STORE:
            time.sleep(0.01)
        objects.read = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        for (_, rows), tokens in zip(ours, expected[1:], strict=True):
            assert np.array_equal(rows.tokens, tokens)

    store.delay(0.05)
    Process(without_the_server, store.enter).wait()
    ranges = Counter(one.range for one in store.take_requests() if one.target.endswith(".bin") and one.method == "GET")
    assert ranges[f"bytes={2**20}-{2**21 - 1}"] == max(ranges.values()) == 1

    def in_little_room():
        for (_, ours), (_, theirs) in zip(batches(url, object_storage_cache_gb=1e-3), batches("data/0"), strict=True):
            assert np.array_equal(ours.tokens, theirs.tokens)

    store.delay(0)
    Process(in_little_room, store.enter).wait()
    assert 2**19 < sum(file.stat().st_size for file in Path("cache").glob("*/*")) < 1e-3 * 2**30 + 2**12
