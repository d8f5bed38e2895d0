"""The order by blocks, and the packing of whole documents: nothing twice and nothing lost, at any lengths."""

import json
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.config.data_flags import Data
from megatron_ext.data import blocks, packing
from megatron_ext.data.blocks import BlockOrder, by_lane
from megatron_ext.data.loader import make_rows
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.data.source import Mark
from megatron_ext.job import prepare
from tests.harness import GPT, argv_of, refusal, train, write_tokens

keys = st.integers(0, 2**62 - 1)
FLAGS = GPT | {"mock_data": None, "vocab_size": 10**6, "split": "1,0,0", "eval_iters": 0}


def sampler_of(path, length, position=None, **flags):
    """The position goes through JSON, as in a checkpoint."""
    sources = prepare(argv_of(FLAGS | {"data_path": path, "seq_length": length} | flags)).datasets["train"]
    return Sampler(sources, Position.from_json(json.loads(json.dumps(asdict(position or Position(1234, length))))))


@given(st.integers(200, 3000), st.lists(st.tuples(st.integers(1, 40), st.floats(0, 0.8)), max_size=4), keys)
def test_an_epoch_has_each_token_once_whatever_lengths_it_is_read_at(size, changes, key):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "LANES", 7)
        earlier, inputs = [], []
        for length, share in [*changes, (9, 1)]:
            order, count = (
                BlockOrder(size, length, key, earlier, block=12),
                int((size - 1 - len(inputs)) // length * share),
            )
            for spans in map(order.spans, range(count)):
                tokens = [token for start, count in spans for token in range(start, start + count)]
                assert len(tokens) == length + 1 and tokens[-1] == tokens[-2] + 1
                inputs += tokens[:-1]
            earlier += [(length, count)] * bool(count)
        assert len(set(inputs)) == len(inputs) >= size - 9
        later = [order.spans(count + number) for number in range((size - 1) // 9)]
        tokens = [[token for start, count in spans for token in range(start, start + count)][:-1] for spans in later]
        assert len(np.unique(tokens)) == 9 * len(later)


def test_a_longer_context_repeats_nothing_and_skips_nothing_in_a_corpus_of_many_blocks(tmp_path, monkeypatch):
    """Each token is its own place in the file."""
    monkeypatch.setattr(blocks, "BLOCK_TOKENS", 128)
    size = 900_000
    path = write_tokens(tmp_path / "t", [np.arange(size)])
    short = sampler_of(path, 16)
    first = short.read(draw := short.draw(size * 8 // 10 // 16), slice(None))[:, :-1]
    long = sampler_of(path, 64, draw.after)
    second, marks = long.samples(long.draw((size - 1 - first.size) // 64), slice(None))
    read = np.concatenate([first.ravel(), second[:, :-1].ravel()])
    assert len(np.unique(read)) == len(read) > size - 65
    # Where one block follows another in a sample, nothing is learned or attended to across the seam.
    rows = make_rows(second, -1, Data(reset_attention_mask=True), marks)
    is_seam = rows.labels != rows.tokens + 1
    assert is_seam.any() and np.array_equal(is_seam, rows.loss_mask == 0) and np.array_equal(is_seam, rows.ends)


def test_reads_are_large_and_a_node_meets_its_own_lanes():
    order = BlockOrder(2**36 + 1, 4096, 5)
    starts = np.array([order.spans(number)[0][0] for number in range(12_000)])
    assert len(np.unique(starts // blocks.BLOCK_TOKENS)) == blocks.LANES
    first_tenths = [starts[own[by_lane(np.zeros(300, int), own)][:30]] for own in np.arange(12_000).reshape(-1, 300)]
    assert len(np.unique(np.array(first_tenths) // blocks.BLOCK_TOKENS)) < 1.3 * blocks.LANES / 10


@settings(max_examples=6)
@given(keys, st.sampled_from([[], [(256, 500_001)]]))
def test_a_corpus_sorted_by_topic_gives_batches_as_mixed_as_the_order_by_samples(key, earlier):
    size, topics = 2**33, 10
    order = BlockOrder(size, 1024, key, earlier)
    batches = np.array([order.spans(number)[0][0] * topics // size for number in range(6400)]).reshape(100, 64)
    assert min(len(set(batch)) for batch in batches) >= 7
    # Chance gives a variance of 5.76 for a topic's count in a batch, and of 576 in all of them.
    assert 4.5 < np.var([np.bincount(batch, minlength=topics) for batch in batches]) < 7
    assert np.var(np.bincount(batches.ravel())) < 576


def documents_of(lengths):
    """Each token is unique."""
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


@settings(max_examples=15)
@given(st.lists(st.integers(2, 50), min_size=5, max_size=300), st.lists(st.integers(8, 40), min_size=1, max_size=4))
def test_packing_cuts_only_what_does_not_fit_and_learns_each_token_once(tmp_path_factory, sizes, lengths):
    documents = documents_of(sizes)
    path, position, labels = write_tokens(tmp_path_factory.mktemp("packed") / "t", documents), None, Counter()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_POOL_SAMPLES", 3), patch.setattr(packing, "_LEAST_RUNS", 4)
        for length, most in zip(lengths, [3] * (len(lengths) - 1) + [10**6], strict=True):
            sampler = sampler_of(path, length, position, pack_documents=True)
            while most and not next(iter((draw := sampler.draw(1)).after.packed.values())).epoch:
                (tokens,), (marks,) = sampler.samples(draw, slice(None))
                labels.update(tokens[1:][marks[1:] & Mark.NO_LABEL == 0].tolist())
                for start, count in draw.packed[0, draw.samples[0]]:
                    whole = next(one for one in documents if start in one)
                    assert count == len(whole) or len(whole) > min(lengths) + 1
                position, most = draw.after, most - 1
    assert labels == Counter(token for document in documents for token in document[1:].tolist())


def test_packing_goes_on_from_any_position_and_wastes_little(tmp_path):
    sizes = np.random.default_rng(0).lognormal(3, 0.8, 20_000).astype(int) + 2
    path = write_tokens(tmp_path / "t", documents_of(sizes))
    unbroken = sampler_of(path, 128, pack_documents=True)
    draws = [unbroken.draw(700) for _ in range(8)]
    assert next(iter(draws[-1].after.packed.values())).epoch == 1
    for before, draw in zip(draws[::3], draws[1::3], strict=True):
        assert sampler_of(path, 128, before.after, pack_documents=True).draw(700).packed == draw.packed
    assert (unbroken.samples(draws[0], slice(None)).marks & Mark.PADDING > 0).mean() < 0.005


@pytest.mark.parametrize("count", [3, 40, 700])
def test_every_epoch_packs_each_document_once_in_an_order_of_its_own(tmp_path, count):
    sampler = sampler_of(write_tokens(tmp_path / "t", documents_of([9] * count)), 8, pack_documents=True)
    epochs = [[sampler.draw(1).packed.popitem()[1][0][0] for _ in range(count)] for _ in range(4)]
    assert all(sorted(epoch) == list(range(0, 9 * count, 9)) for epoch in epochs) and epochs[1:] != epochs[:-1]


def test_a_run_keeps_its_order(tmp_path):
    flags = FLAGS | {"vocab_size": 202, "num_layers": 1, "train_iters": 2, "lr_decay_style": "constant"}
    train(flags | {"data_path": write_tokens(tmp_path / "t", [np.arange(200)] * 9), "save": tmp_path / "c"})
    further = {"load": tmp_path / "c", "train_iters": 3}
    assert "this run has --data-order blocks" in refusal(further | {"data_order": "samples"})
    assert "without --pack-documents" in refusal(further | {"pack_documents": True})
    assert "may come again" not in str(prepare(argv_of(further | {"seq_length": 6})).notes)
