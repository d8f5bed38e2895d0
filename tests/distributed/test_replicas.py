"""What ranks must have alike, bit for bit, and what each must draw for itself."""

import pytest
import torch

from tests.harness import (
    DROPOUT,
    GPT,
    LLAMA,
    assemble,
    batches,
    layout,
    on_ranks,
    pieces_of,
    step,
)


def weights_after(steps):
    def work(job, trainer):
        for number, rows in enumerate(batches(job, trainer, steps), 1):
            step(trainer, rows, number)
        return pieces_of(trainer)

    return work


def test_initial_weights_do_not_depend_on_the_layout():
    # Wider than a tile, so that shards begin and end inside tiles.
    model = LLAMA | {"ffn_hidden_size": 1100}
    whole = assemble(on_ranks(model, weights_after(0))[0])
    for parallel in (layout(tp=2, pp=2, vpp=2), layout(dp=3, zero=3, micro_batch_size=2)):
        split = assemble(piece for rank in on_ranks(model | parallel, weights_after(0)) for piece in rank)
        assert whole.keys() == split.keys()
        assert all(torch.equal(whole[key], split[key]) for key in whole)
    assert whole["decoder.layers.mlp.linear_fc1.weight"].std() == pytest.approx(0.1, rel=0.01)
    assert whole["decoder.layers.mlp.linear_fc2.weight"].std() == pytest.approx(0.1 / 8**0.5, rel=0.01)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "parallel",
    [layout(tp=2, dp=2), layout(tp=2, sp=True, pp=2, vpp=2), layout(tp=2, dp=2, zero=3)],
    ids=["tp-dp", "sp-pp", "tp-zero3"],
)
def test_replicas_stay_bit_equal_with_dropout(parallel):
    flags = GPT | DROPOUT | parallel | {"qk_layernorm": True, "micro_batch_size": 6}
    pieces = [piece for rank in on_ranks(flags, weights_after(2)) for piece in rank]
    whole = assemble(pieces)
    assert sum(piece.data.numel() for piece in pieces) > sum(tensor.numel() for tensor in whole.values())


@pytest.mark.parametrize("sp", [False, True])
def test_ranks_draw_their_own_dropout_masks(sp):
    def masks(job, trainer):

        trainer._seed_dropout(1)
        ones = torch.ones(1, 16, 2, 4)
        attention = trainer.stages[0].contexts.attention(ones, ones, ones, None, None, None, True)
        return str(attention.tolist()), str(torch.rand(4).tolist())

    attention, hidden = zip(*on_ranks(GPT | layout(tp=2, dp=2, sp=sp, attention_dropout=0.5), masks), strict=True)
    assert len(set(attention)) == 4
    assert len(set(hidden)) == (4 if sp else 2)
    assert (hidden[0] == hidden[1]) != sp


def test_dropout_follows_from_the_iteration():
    def losses(job, trainer):
        (rows,) = batches(job, trainer, 1)
        return [trainer.compute_gradients(rows, 12, iteration).loss for iteration in (1, 2, 1)]

    ((first, second, again),) = on_ranks(GPT | DROPOUT, losses)
    assert first == again != second


def test_another_seed_draws_independent_weights_and_other_samples():
    def start(job, trainer):
        return assemble(pieces_of(trainer))["embedding.word_embeddings.weight"], batches(job, trainer, 1)[0].tokens

    (weights, tokens), (other_weights, other_tokens) = (on_ranks(GPT | {"seed": seed}, start)[0] for seed in (1, 2))
    assert [weights.std(), other_weights.std()] == pytest.approx([0.1, 0.1], rel=0.03)
    assert torch.cosine_similarity(weights.flatten(), other_weights.flatten(), dim=0) == pytest.approx(0, abs=0.03)
    assert not set(map(tuple, tokens)) & set(map(tuple, other_tokens))
