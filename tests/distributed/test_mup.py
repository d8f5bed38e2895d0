"""muP against a plain model in torch, its coordinate check, its checkpoints, and its exports."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks import mup as benchmark
from megatron_ext.architecture import architecture_of, linear
from megatron_ext.architecture.muon import scale_of
from megatron_ext.architecture.mup import Growth, growth_of
from megatron_ext.checkpoint import megatron_args
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Optimizer
from megatron_ext.job import prepare
from megatron_ext.training.persistence.restore import restore
from tests import families
from tests.harness import (
    EXPERTS,
    GPT,
    HYBRID,
    LATENT,
    LLAMA,
    MUP,
    UNTIED,
    argv_of,
    assemble,
    batches,
    command,
    logits_of,
    on_ranks,
    pieces_of,
    refusal,
    step,
    train,
)
from tests.processes import Process

LAYERS, EMBEDDING = "decoder.layers.", "embedding.word_embeddings.weight"


def plain_loss(w, rows):
    """One layer of `GPT | MUP`, at 3 times the base's width, with 12 heads of 4 channels."""

    def normed(x, key):
        return F.layer_norm(x, (48,), *(w[f"{key}{name}"].flatten() for name in ("weight", "bias")))

    def through(x, key):
        return F.linear(x, w[f"{LAYERS}{key}.weight"][0], w[f"{LAYERS}{key}.bias"][0])

    x = 1.5 * (w[EMBEDDING][rows.tokens] + w["embedding.position_embeddings.weight"])
    fused = through(normed(x, f"{LAYERS}self_attention.linear_qkv.layer_norm_"), "self_attention.linear_qkv")
    query, key, value = fused.unflatten(2, (12, 3, 4)).permute(3, 0, 2, 1, 4)
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=8**0.5 / 4**0.9)
    x = x + through(mixed.transpose(1, 2).flatten(2), "self_attention.linear_proj")
    wide = through(normed(x, f"{LAYERS}mlp.linear_fc1.layer_norm_"), "mlp.linear_fc1")
    x = x + through(F.gelu(wide, approximate="tanh"), "mlp.linear_fc2")
    logits = normed(x, "decoder.final_layernorm.") @ w[EMBEDDING].T / 3
    return F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(rows.labels).flatten())


def test_it_equals_a_plain_model_under_torchs_adamw():
    def run(job, trainer):
        data, start = batches(job, trainer, 3), assemble(pieces_of(trainer))
        losses = [step(trainer, rows, number).loss for number, rows in enumerate(data, 1)]
        return data, start, losses, assemble(pieces_of(trainer))

    flags = GPT | MUP | {"num_layers": 1, "adam_eps": 1e-4, "clip_grad": 0, "decoupled_lr": 5e-3}
    ((data, weights, losses, end),) = on_ranks(flags, run)
    groups = []
    for key, weight in weights.items():
        rate = 5e-3 if key == EMBEDDING else 2e-3 / 3 if weight.dim() == 3 else 2e-3
        decay = 0.3 if weight.dim() == 3 else 0.1 if key.startswith("embedding") else 0
        groups.append({"params": [weight.requires_grad_()], "lr": rate, "weight_decay": decay})
    optimizer = torch.optim.AdamW(groups, eps=1e-4 / 3, foreach=False)
    for rows, ours in zip(data, losses, strict=True):
        optimizer.zero_grad()
        (loss := plain_loss(weights, rows)).backward()
        optimizer.step()
        assert ours == pytest.approx(loss.item(), rel=1e-6)
    torch.testing.assert_close(end, weights, rtol=0, atol=1e-6)


def test_only_hidden_matrices_and_routers_start_smaller():
    flags = LLAMA | EXPERTS | HYBRID | UNTIED | {"mtp_num_layers": 1}
    ((plain,), (narrower,)) = (on_ranks(flags | more, lambda _, t: assemble(pieces_of(t))) for more in ({}, MUP))
    hidden = ("proj.weight", "qkv.weight", "fc1.weight", "fc2.weight", "router.weight", "gate_weight")
    torch.testing.assert_close(narrower, {key: x / 3**0.5 if key.endswith(hidden) else x for key, x in plain.items()})


def test_a_matrix_grows_only_on_the_sides_that_are_not_fixed():
    weights = [*linear("a", 4, 6, bias=True, fixed_inputs=True), *linear("b", 4, 6, fixed_outputs=True)]
    assert [growth_of(weight, 3) for weight in weights] == [Growth(1, 3), Growth(), Growth(3, 1)]


@pytest.mark.parametrize("mode", ["spectral", "unit_rms_norm", "shape_scaling"])
@pytest.mark.parametrize("growth", [Growth(4, 4), Growth(1, 4), Growth(4, 1)], ids=str)
def test_muons_update_moves_a_matrixs_outputs_as_far_as_at_the_base_width(mode, growth):
    def moved(rows, columns, growth):
        return scale_of(rows, columns, Optimizer(muon_scale_mode=mode), growth) * (columns / rows) ** 0.5

    assert moved(30 * growth.outputs, 20 * growth.inputs, growth) == pytest.approx(moved(30, 20, Growth()))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("model", "optimizer"), [("hybrid", "AdamW"), ("experts", "Muon")])
def test_what_the_steps_change_keeps_its_size_in_a_wider_model_and_grows_without_mup(model, optimizer, tmp_path):
    def changes(times, more):
        flags = GPT | benchmark.models(times)[model] | benchmark.OPTIMIZERS[optimizer] | more | {"micro_batch_size": 12}
        Process(lambda: torch.save(benchmark.activation_sizes(flags), tmp_path / "sizes")).wait()
        return torch.tensor([change for _, change in torch.load(tmp_path / "sizes").values()])

    narrow = changes(2, benchmark.MUP)
    growth, without = changes(8, benchmark.MUP) / narrow, changes(8, {}) / changes(2, {})
    assert 2 / 3 < growth[:-1].min() <= growth.max() < 3 / 2 < 2 < without.median()
    # The logits come last. What the output layer's initial weights add to them falls with the root of the width.
    assert growth[-1] > 1 / 3


def test_at_the_base_width_it_is_the_usual_model():
    for flags in (LLAMA, LLAMA | LATENT | {"kv_channels": 10, "num_query_groups": 12}):
        base = flags | {"use_mup": True, "mup_base_hidden_size": 48, "mup_base_head_dim": flags["kv_channels"]}
        assert architecture_of(resolve(base)) == architecture_of(resolve(flags))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"mup_base_hidden_size": 16}, "would have no effect without --use-mup; give that too"),
        ({"use_mup": True, "mup_width_mult": 3}, "give the base model's width as --mup-base-hidden-size"),
        (MUP | {"mup_output_mult": -1}, "--mup-output-mult -1 is too small"),
    ],
)
def test_wrong_flags_get_one_line(flags, expected):
    assert expected in (message := refusal(GPT | flags))
    assert "\n" not in message


def test_megatrons_arguments_give_the_same_flags():
    args = MUP | {"mup_width_mult": 1.0, "mup_output_mult": 1.0}
    assert megatron_args.parsed_flags(args) == MUP | {"mup_output_mult": 1.0}
    assert not list(megatron_args.doubts(args, ()))
    (doubt,) = megatron_args.doubts(args | {"multi_latent_attention": True}, ())
    assert "give --softmax-scale" in doubt


EXPORTS = {
    # Tied, with positions, biases, zero-centred norms and transposed matrices.
    "GPT2LMHeadModel": families.PLAIN_GPT | {"apply_layernorm_1p": True},
    # Its norms are stored minus one, so it is untied.
    "Qwen3NextForCausalLM": families.QWEN3_5_MOE,
    "DeepseekV3ForCausalLM": families.DEEPSEEK_V3 | families.STRETCHED | {"mscale_all_dim": 0.7},
    "GptOssForCausalLM": families.GPT_OSS | UNTIED | {"mup_output_mult": 0.6},
    "Olmo2ForCausalLM": families.OLMO2 | {"softmax_scale": 0.2},
    # Its config has a field for this scale of the attention logits.
    "Gemma3ForCausalLM": families.FULL_GEMMA3 | {"mup_attn_scale_power": 1},
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("class_name", EXPORTS)
def test_the_export_has_the_same_logits_and_a_resume_inherits_the_flags(class_name, corpus, tmp_path):
    def logits(job, trainer):
        restore(trainer, job.start, print)
        (rows,) = batches(job, trainer, 1)
        return rows, logits_of(trainer, rows)

    flags = MUP | EXPORTS[class_name] | corpus.flags | {"train_iters": 2, "lr": 3e-2, "eval_iters": 0}
    flags |= {"save": tmp_path / "c", "seq_length": 12, "max_position_embeddings": 64, "global_batch_size": 3}
    assert f"` gives a {class_name}" in train(flags).output
    command("export-hf", tmp_path / "c", "--output", tmp_path / "hf", *families.TRANSFORMERS_ONLY)
    ((rows, ours),) = on_ranks(flags | {"load": tmp_path / "c"}, logits)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(theirs(torch.from_numpy(rows.tokens)).logits, ours, rtol=0, atol=1e-5)
    assert getattr(theirs.config, "query_pre_attn_scalar", 32) == 32
    assert theirs.config.tie_word_embeddings == class_name.startswith(("GPT2", "Deepseek", "Olmo"))
    assert (
        prepare(argv_of({"load": tmp_path / "c"})).config.model == prepare(argv_of(flags | {"save": None})).config.model
    )
    assert "--mup-base-hidden-size is 24 here" in refusal({"load": tmp_path / "c", "mup_base_hidden_size": 24})
