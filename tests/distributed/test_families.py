"""Each family against `transformers`."""

import functools
from types import SimpleNamespace

import pytest
import sentencepiece
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from megatron_ext.architecture import Role, architecture_of
from megatron_ext.architecture.feed_forward import activations
from megatron_ext.backends.local import backend
from megatron_ext.common.errors import InputError
from megatron_ext.config.resolve import resolve
from megatron_ext.hf.config import choose
from megatron_ext.hf.families import FAMILIES
from megatron_ext.training.persistence.restore import restore
from tests import families
from tests.distributed.test_reference_models import as_theirs
from tests.harness import (
    GPT,
    LLAMA,
    assemble,
    assert_same_run,
    batches,
    command,
    on_ranks,
    one_process,
    pieces_of,
    train,
)

MODELS = families.DENSE | families.WITH_EXPERTS | families.HYBRIDS
RUN = {
    name: GPT[name]
    for name in ("mock_data", "seq_length", "micro_batch_size", "global_batch_size", "eval_iters", "clip_grad")
}
RUN |= {"moe_router_load_balancing_type": "none"}  # as in the loss that transformers is asked for
RUN |= {"finetune": True, "train_iters": 5, "lr": 3e-4, "make_vocab_size_divisible_by": 8}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    @functools.cache
    def make(name):
        folder, model = tmp_path_factory.mktemp(name), families.random_model(*MODELS[name])
        model.save_pretrained(folder / "hf")
        command("import-hf", folder / "hf", "--save", folder / "c")
        return SimpleNamespace(model=model, folder=folder, flags=RUN | {"load": folder / "c"})

    return make


def first_step(job, trainer):
    restore(trainer, job.start, print)
    (rows,) = batches(job, trainer, 1)
    measures = trainer.compute_gradients(rows, job.config.batch.global_batch_size, 1)
    return job.config, rows, measures, assemble(pieces_of(trainer, [g * measures.unscale for g in trainer.gradients]))


def their_gradients(model, folder):
    """Under the names of their files, which are not always those of their modules."""
    shadow = AutoModelForCausalLM.from_config(model.config)
    for weight, source in zip(shadow.parameters(), model.parameters(), strict=True):
        weight.data = source.grad
    shadow.save_pretrained(folder)
    return tensors_in(folder)


def tensors_in(folder):
    return in_one_form(load_file(folder / "model.safetensors"))


def in_one_form(tensors):
    """transformers reads an OLMo Hybrid under two sets of names, and with its convolutions cut anywhere."""
    for name in [name for name in tensors if name.endswith("q_conv1d.weight")]:
        tensors[name] = torch.cat([tensors.pop(name.replace("q_conv", f"{part}_conv")) for part in "qkv"])
    renamed = {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"}
    return {".".join(renamed.get(word, word) for word in name.split(".")): x for name, x in tensors.items()}


def compare(one, tmp_path, before=None):
    ((config, rows, measures, gradients),) = on_ranks(one.flags, first_step, before)
    one.model.zero_grad()
    logits = one.model(torch.from_numpy(rows.tokens)).logits
    (loss := F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(rows.labels).flatten())).backward()
    assert measures.loss == pytest.approx(loss.item(), rel=1e-6), "the loss differs"
    # A router's bias has no gradient, and is zero in `their_gradients`.
    gradients |= {
        s.key: torch.zeros(s.shape) for s in architecture_of(config).all_stored() if s.weight.role is Role.STATE
    }
    ours = in_one_form(as_theirs(config, gradients, FAMILIES[one.model.config.model_type]))
    torch.testing.assert_close(ours, their_gradients(one.model, tmp_path / "gradients"), rtol=1e-4, atol=1e-6)
    return rows, logits


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_transformers_in_loss_and_every_gradient_and_goes_out_as_it_came(name, imported, tmp_path):
    one = imported(name)
    rows, logits = compare(one, tmp_path)
    command("export-hf", one.folder / "c", "--output", tmp_path / "out", *families.TRANSFORMERS_ONLY)
    if name != "deepseek-v3":  # whose epsilon and mscales are such that its weights are rescaled
        tensors = [tensors_in(folder) for folder in (tmp_path / "out", one.folder / "hf")]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(exported) is type(one.model)
    torch.testing.assert_close(exported(torch.from_numpy(rows.tokens)).logits, logits)


def test_a_window_that_is_one_too_wide_would_be_noticed(imported, tmp_path):
    def widen():
        real = backend.causal_mask
        backend.causal_mask = lambda tokens, documents, window, *rest: real(tokens, documents, window + 1, *rest)

    with pytest.raises(AssertionError, match="the loss differs"):
        compare(imported("mistral"), tmp_path, widen)


WINDOWS_AFTER_TWO = {"use_sliding_window": True, "max_window_layers": 2}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("qwen2", WINDOWS_AFTER_TWO),
        ("qwen3", WINDOWS_AFTER_TWO),
        ("gemma3_text", {"sliding_window_pattern": 3}),
        ("olmo3", {}),
        ("smollm3", {"use_sliding_window": True}),
    ],
)
def test_a_config_without_layer_types_has_its_windows_where_transformers_puts_them(kind, fields):
    fields = fields | {"num_hidden_layers": 8, "sliding_window": 3}
    listed = FAMILIES[kind].defaults | AutoConfig.for_model(kind, **fields).to_dict()
    flags = FAMILIES[kind].read(listed)
    assert "window_attn_skip_freq" in flags
    assert FAMILIES[kind].read(listed | fields | {"layer_types": None}) == flags


POST = {"norm_placement": "post", "qk_layernorm_across_heads": True, "kv_channels": 4}
FROM_FLAGS = {
    "MistralForCausalLM": LLAMA | {"window_size": "4,0"},
    "SmolLM3ForCausalLM": LLAMA | {"no_rope_freq": "[0,1,1,0]", "rotary_seq_len_interpolation_factor": 2},
    "Olmo2ForCausalLM": LLAMA | POST | {"apply_layernorm_1p": True},
    "Olmo3ForCausalLM": LLAMA | POST | {"window_size": "4,0", "window_attn_skip_freq": 2, "rotary_base": 77},
    "Gemma3ForCausalLM": LLAMA
    | {"swiglu": None, "activation": "geglu", "norm_placement": "sandwich", "qk_layernorm": True}
    | {"embedding_scale": 6.928203, "window_size": "4,0", "window_attn_skip_freq": 2},
    "GPTNeoXForCausalLM": GPT
    | {"position_embedding_type": "rope", "parallel_residual": True, "disable_bias_linear": True},
    # It gets the biases that it lacks.
    "GptOssForCausalLM": families.GPT_OSS | {"moe_router_load_balancing_type": "none", "moe_aux_loss_coeff": None},
    "NemotronHForCausalLM": families.NEMOTRON,
    # As a Qwen3.5-MoE, it would get another tokenizer.
    "Qwen3NextForCausalLM": families.QWEN3_5_MOE,
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("class_name", FROM_FLAGS)
def test_a_model_trained_from_flags_is_the_same_in_transformers(class_name, corpus, tmp_path):
    flags = FROM_FLAGS[class_name] | corpus.flags | {"save": tmp_path / "c", "train_iters": 3, "lr": 1e-2}
    assert f"` gives a {class_name}" in train(flags).output
    command("export-hf", tmp_path / "c", "--output", tmp_path / "hf", *families.TRANSFORMERS_ONLY)
    ((_, rows, measures, _),) = on_ranks(flags | {"load": tmp_path / "c"}, first_step)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(torch.from_numpy(rows.tokens)).logits
    loss = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(rows.labels).flatten())
    assert measures.loss == pytest.approx(loss.item(), rel=1e-6)
    ours = sentencepiece.SentencePieceProcessor(str(corpus.tokenizer))
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode(corpus.documents[0]) == ours.encode(
        corpus.documents[0]
    )


@pytest.mark.parametrize(
    "change",
    [
        {"embedding_scale": 2},
        {"softmax_scale": 0.3},
        {"parallel_residual": True},
        {"norm_placement": "post"},
        {"rotary_percent": 0.4},
    ],
    ids=str,
)
def test_what_no_family_has_is_refused_by_name(change):
    (name,) = change
    with pytest.raises(InputError, match=name.replace("_", "-")):
        choose(resolve(LLAMA | change).model)


def test_a_new_activation_trains_and_is_not_exported_as_another(tmp_path):
    def add():
        spelled_out = activations.Activation("own-glu", lambda F, x: x / (1 + (-1.702 * x).exp()), gated=True)
        activations.ACTIVATIONS["own-glu"] = spelled_out

    flags = LLAMA | {"swiglu": None, "train_iters": 3}
    run = train(flags | {"activation": "own-glu", "save": tmp_path / "c"}, before=add)
    assert_same_run(run, one_process(flags | {"activation": "quick-geglu"}))
    output = command("export-hf", tmp_path / "c", "--output", tmp_path / "hf", status=2, before=add)
    assert "--activation own-glu" in output


def test_an_olmo_hybrid_needs_both_kinds_of_layer():
    with pytest.raises(InputError, match="no Hugging Face family has this model"):
        choose(resolve(LLAMA | POST | {"position_embedding_type": "none"}).model)
