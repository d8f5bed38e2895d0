"""One process against models that share no code with ours."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_ext.architecture import Role
from megatron_ext.hf.config import choose, to_hugging_face
from megatron_ext.hf.names import links
from megatron_ext.nn.rope import rotate
from megatron_ext.optim.adamw import AdamW
from tests.harness import GPT, LLAMA, UNTIED, assemble, batches, on_ranks, pieces_of, step

MODELS = {
    "gpt2": GPT,
    "gpt2-untied-exact": GPT | UNTIED | {"gelu_form": "exact", "norm_epsilon": 1e-3, "max_position_embeddings": 20},
    "llama": LLAMA | UNTIED,
    "llama-3.1": LLAMA
    | {"use_rope_scaling": True, "rope_scaling_factor": 32, "rotary_base": 500_000, "kv_channels": 16},
    "llama-biased": LLAMA | {"disable_bias_linear": False},
    "qwen2": LLAMA | {"add_qkv_bias": True},
    "qwen3": LLAMA | {"qk_layernorm": True},
    "z-loss": GPT | {"z_loss_coeff": 0.05, "eod_mask_loss": True},
    "undecayed-embeddings": GPT | UNTIED | {"no_embedding_weight_decay": True},
    "adam": GPT | {"adam_beta1": 0.5, "adam_beta2": 0.7, "adam_eps": 1e-3, "clip_grad": 0},
    "own-rate-for-the-vocabulary": GPT | UNTIED | {"decoupled_lr": 1e-2},
    "positions-by-document": LLAMA | {"reset_position_ids": True},
    # In one microbatch, the two draw the same masks in the same order.
    "hidden-dropout": GPT | {"hidden_dropout": 0.2, "micro_batch_size": 12},
    # Enough logits that the loss takes them in several chunks.
    "chunked-loss": GPT
    | {"vocab_size": 20_000, "seq_length": 100, "global_batch_size": 3, "num_layers": 1, "z_loss_coeff": 1e-3},
}


def their_model(config):
    fields = to_hugging_face(config.model, config.vocab, choose(config.model)[0])
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))


def as_theirs(config, ours, family=None):
    theirs = {}
    for link in links(config.model, config.vocab, family or choose(config.model)[0]):
        theirs[link.name] = torch.empty(link.shape)
        for piece in link.pieces(theirs[link.name]):
            piece.data.copy_(ours[link.key][piece.overlap((0,) * piece.data.dim(), link.global_shape)[1]])
    return theirs


def record(job, trainer):
    for shard in trainer.weights.shards:
        if not shard.placement.is_matrix:  # biases of zero and gains of one would hide a mix-up
            shard.master.add_(torch.randn_like(shard.master) * 0.1)
    data, start = batches(job, trainer, 3), assemble(pieces_of(trainer))
    trainer._seed_dropout = torch.manual_seed
    first = trainer.compute_gradients(data[0], job.config.batch.global_batch_size, 1)
    gradients = assemble(pieces_of(trainer, [g * first.unscale for g in trainer.gradients]))
    measures = [step(trainer, rows, number) for number, rows in enumerate(data, 1)]
    return job.config, data, start, gradients, measures, assemble(pieces_of(trainer))


def positions_of(tokens, flags):
    positions = torch.zeros_like(tokens)
    for column in range(1, tokens.shape[1]):
        goes_on = (tokens[:, column - 1] != flags["vocab_size"]) | ("reset_position_ids" not in flags)
        positions[:, column] = (positions[:, column - 1] + 1) * goes_on
    return positions


def compare(flags, before=None):
    ((config, data, start, gradients, measures, end),) = on_ranks(flags, record, before)
    model = their_model(config)
    weights, start, gradients = dict(model.named_parameters()), as_theirs(config, start), as_theirs(config, gradients)
    assert weights.keys() == start.keys()
    model.load_state_dict(start, strict=False)
    spared = ("wte.weight", "wpe.weight") if flags.get("no_embedding_weight_decay") else ()
    groups = [
        {
            "params": [weight],
            "weight_decay": 0.1 if weight.dim() == 2 and not name.endswith(spared) else 0,
            "lr": flags.get("decoupled_lr" if name.endswith(("wte.weight", "lm_head.weight")) else "lr", flags["lr"]),
        }
        for name, weight in weights.items()
    ]
    betas = flags.get("adam_beta1", 0.9), flags.get("adam_beta2", 0.999)
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=flags.get("adam_eps", 1e-8), foreach=False)
    for number, (rows, ours) in enumerate(zip(data, measures, strict=True), 1):
        optimizer.zero_grad()
        torch.manual_seed(number)
        tokens = torch.from_numpy(rows.tokens)
        # Given a mask, transformers does not take a reset position for a reason to keep documents apart.
        logits = model(tokens, attention_mask=torch.ones_like(tokens), position_ids=positions_of(tokens, flags)).logits
        counted = torch.from_numpy(rows.loss_mask) > 0
        loss = F.cross_entropy(logits[counted], torch.from_numpy(rows.labels)[counted])
        z_loss = logits[counted].logsumexp(-1).square().mean()
        (loss + flags.get("z_loss_coeff", 0) * z_loss).backward()
        assert ours.terms == ({"z_loss": pytest.approx(z_loss.item(), rel=1e-5)} if "z_loss_coeff" in flags else {})
        for name, weight in weights.items() if number == 1 else ():
            torch.testing.assert_close(gradients[name], weight.grad, rtol=1e-4, atol=1e-6, msg=name)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), flags["clip_grad"] or torch.inf)
        optimizer.step()
        assert ours.loss == pytest.approx(loss.item(), rel=1e-5), f"the loss of iteration {number}"
        assert ours.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    for name, ours in as_theirs(config, end).items():
        # A key's bias has no true gradient, and Adam turns the rounding noise into steps.
        if not name.endswith(("c_attn.bias", "k_proj.bias")):
            assert (ours - weights[name]).norm() < 1e-3 * (ours - start[name]).norm(), name


@pytest.mark.parametrize("name", MODELS)
def test_loss_gradients_and_adamw_equal_transformers(name):
    compare(MODELS[name])


def test_a_wrong_update_would_be_noticed():
    def miscount():
        real = AdamW.step
        AdamW.step = lambda self, gradients, factor, number, *rates: real(self, gradients, factor, number + 1, *rates)

    with pytest.raises(AssertionError, match="the loss of iteration 2"):
        compare(GPT, miscount)


def test_without_positions_it_is_a_gpt2_whose_table_of_positions_is_zero():
    def first_gradients(job, trainer):
        for shard in trainer.weights.shards:
            if shard.placement.stored.weight.role is Role.POSITIONS:
                shard.master.zero_()
        trainer.compute_gradients(batches(job, trainer, 1)[0], 12, 1)
        return assemble(pieces_of(trainer, trainer.gradients))

    (learned,), (without,) = (
        on_ranks(GPT | more, first_gradients) for more in ({}, {"position_embedding_type": "none"})
    )
    assert learned.pop("embedding.position_embeddings.weight").any()
    torch.testing.assert_close(without, learned)


def test_attention_dropout_zeroes_its_share_of_the_weights_and_scales_the_rest():
    """Equal queries give even weights, and values that are rows of the identity bring each of them out."""

    def weights(job, trainer):
        zeros, values = torch.zeros(200, 12, 12, 12), torch.eye(12)[None, :, None].expand(200, -1, 12, -1)
        return trainer.stages[0].contexts.attention(zeros, zeros, values, None, None, None, True)[:, -1]

    (of_the_last_token,) = on_ranks(GPT | {"attention_dropout": 0.25}, weights)
    assert of_the_last_token.unique().tolist() == pytest.approx([0, 1 / 12 / 0.75])
    assert (of_the_last_token == 0).float().mean() == pytest.approx(0.25, abs=0.01)


def test_partial_rope_equals_complex_rotation():
    x, angles = torch.randn(2, 5, 3, 10), torch.randn(5, 1, 3)
    turned = torch.complex(x[..., :3], x[..., 3:6]) * torch.polar(torch.ones_like(angles), angles)
    expected = torch.cat([turned.real, turned.imag, x[..., 6:]], -1)
    torch.testing.assert_close(rotate(x, (angles.cos(), angles.sin())), expected)
