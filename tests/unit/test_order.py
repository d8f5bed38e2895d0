"""The order of samples: each once in an epoch, well mixed, in proportion, and kept through changes."""

import time
from collections import Counter
from contextlib import closing
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.config.data_flags import Data
from megatron_ext.data import order
from megatron_ext.data.blend import Blend
from megatron_ext.data.loader import load, make_rows
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.job import prepare
from tests.harness import GPT, argv_of, write_tokens

keys = st.integers(0, 2**62 - 1)


@given(st.integers(1, 3000), keys)
def test_permute_is_a_permutation(size, key):
    assert sorted(order.permute(np.arange(size), size, key)) == list(range(size))


@given(st.integers(2, 40), st.integers(30, 200), st.integers(0, 39), keys)
def test_epochs_cover_the_text_once_and_differ_in_order_and_cut(seq_length, count, spare, key):
    tokens, epochs = count * seq_length + 1 + spare % seq_length, min(seq_length, 4)
    starts = order.window_starts(np.arange(epochs * count), tokens, seq_length, key).reshape(epochs, count)
    for epoch in starts:
        assert len(np.unique((epoch[:, None] + np.arange(seq_length)) % tokens)) == count * seq_length
    assert len({tuple(epoch // seq_length) for epoch in starts}) == epochs
    assert len(np.unique(starts)) == starts.size


@given(keys)
def test_a_corpus_sorted_by_topic_gives_mixed_batches(key):
    samples, topics = 64_000, 10
    places = order.permute(np.arange(6400), samples, key)
    batches = (places * topics // samples).reshape(100, 64)
    assert min(len(set(batch)) for batch in batches) >= 7
    # Chance gives a variance of 5.76 for a topic's count. An affine order gives far less, and a poor shuffle more.
    assert 4.5 < np.var([np.bincount(batch, minlength=topics) for batch in batches]) < 7
    assert len(set(np.diff(places) % samples)) > 5800


@given(st.lists(st.integers(1, 10**6) | st.integers(1, 5), min_size=1, max_size=40), st.integers(0, 600))
def test_every_prefix_of_a_blend_is_within_one_sample_and_its_counts_are_its_state(weights, cut):
    chosen = Blend(weights).take(600)
    counts = np.cumsum(np.eye(len(weights))[chosen], axis=0)
    assert np.abs(counts - np.arange(1, 601)[:, None] * np.array(weights) / sum(weights)).max() < 1
    assert Blend(weights, np.bincount(chosen[:cut], minlength=len(weights)).tolist()).take(600 - cut) == chosen[cut:]


def test_one_large_source_among_a_thousand_small():
    chosen = np.array(Blend([1000] + [1] * 1000).take(4000))
    assert np.abs(np.cumsum(chosen == 0) - np.arange(1, 4001) / 2).max() < 1


def datasets(*data_path, **flags):
    flags = GPT | {"mock_data": None, "vocab_size": 10**6, "seq_length": 4, "data_path": data_path} | flags
    return prepare(argv_of({"split": "1,0,0"} | flags)).datasets


@settings(max_examples=15)
@given(st.lists(st.integers(5, 30), min_size=30, max_size=60), st.tuples(*[st.integers(1, 9)] * 3))
def test_splits_share_no_document(tmp_path_factory, lengths, shares):
    path = write_tokens(tmp_path_factory.mktemp("split") / "p", [[number] * n for number, n in enumerate(lengths)])
    parts = datasets(path, split=",".join(map(str, shares)))
    samplers = [Sampler(sources, Position(1, 4)) for sources in parts.values()]
    seen = [set(one.read(one.draw(3 * one.sources[0].samples_per_epoch), slice(None)).flat) for one in samplers]
    assert sum(map(len, seen)) == len(set.union(*seen)) == len(lengths)


@pytest.fixture
def files(tmp_path):
    """Each token is unique, so a sample's first token names it."""
    sizes = {"a": 2001, "b": 801, "c": 41}
    return [write_tokens(tmp_path / name, [np.arange(n) + 10_000 * i]) for i, (name, n) in enumerate(sizes.items())]


def test_weights_default_to_size_and_a_small_source_wraps(files):
    sampler = Sampler(datasets(*files)["train"], Position(1, 4))
    assert Counter(sampler.draw(710).sources.tolist()) == {0: 500, 1: 200, 2: 10}
    sampler = Sampler(datasets("1e-3", files[0], "0", files[1], "0.999", files[2])["train"], Position(1, 4))
    assert Counter(sampler.read(sampler.draw(1000), slice(None))[:, 0] // 10_000) == {0: 1, 2: 999}


def test_no_sample_repeats_when_the_blend_the_batch_or_the_paths_change(files, tmp_path):
    a, b, _ = files
    moved = write_tokens(tmp_path / "moved", [np.arange(2001)])
    position, firsts = Position(1, 4), []
    for blend, batch, count in (
        ((a,), 7, 10),
        (("1", b, "1", moved), 20, 5),
        ((b,), 50, 2),
        (("19", a, "2.5", b), 43, 10),
    ):
        sampler = Sampler(datasets(*blend)["train"], position)
        for draw in map(sampler.draw, [batch] * count):
            firsts += sampler.read(draw, slice(None))[:, 0].tolist()
            position = draw.after
    assert sorted(firsts) == [*range(0, 2000, 4), *range(10_000, 10_800, 4)]


def test_a_blend_goes_on_from_any_position_as_it_would_have(files):
    sources = datasets("5", files[0], "3", files[1], "2", files[2])["train"]
    unbroken = Sampler(sources, Position(1, 4))
    draws = [unbroken.draw(3) for _ in range(8)]
    for before, draw in pairwise(draws):
        resumed = Sampler(sources, before.after).draw(3)
        assert (resumed.sources.tolist(), resumed.samples.tolist()) == (draw.sources.tolist(), draw.samples.tolist())


def test_new_weights_hold_from_the_next_sample_and_no_source_catches_up(files):
    position = Sampler(datasets("9", files[0], "1", files[1])["train"], Position(1, 4)).draw(100).after
    sampler = Sampler(datasets("1", files[0], "1", files[1])["train"], position)
    assert Counter(sampler.draw(10).sources.tolist()) == {0: 5, 1: 5}


def test_the_loader_runs_ahead_and_reads_only_where_needed(files):
    def make(**options):
        sampler = Sampler(datasets(*files)["train"], Position(1, 4))
        return sampler, load(sampler, [6] * 100, Data(), dp_rank=1, dp=3, **options)

    sampler, batches = make()
    draw, rows = next(batches)
    with closing(batches):
        assert sum(draw.after.taken.values()) == 6
        while sum(sampler.position.taken.values()) != 18:
            time.sleep(0.01)
    assert np.array_equal(rows.tokens, sampler.read(draw, slice(None))[2:4, :-1])
    assert [rows for _, rows in islice(make(reads=False)[1], 2)] == [None, None]


def test_document_boundaries():
    everything = Data(reset_position_ids=True, reset_attention_mask=True, eod_mask_loss=True)
    rows = make_rows(np.array([[1, 9, 2, 3, 9, 4], [9, 9, 5, 6, 7, 9]]), 9, everything)
    assert rows.positions.tolist() == [[0, 1, 0, 1, 2], [0, 0, 0, 1, 2]]
    assert rows.loss_mask.tolist() == [[1, 0, 1, 1, 0], [0, 0, 1, 1, 1]]
    assert rows.documents.tolist() == [[1, 1, 2, 2, 2], [3, 4, 5, 5, 5]]
