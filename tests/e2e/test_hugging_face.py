"""Hugging Face models in and out, judged by `transformers` itself."""

import json

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from megatron_ext.hf import exporting
from megatron_ext.job import prepare
from megatron_ext.training.persistence.restore import restore
from tests.harness import (
    GPT,
    LLAMA,
    UNTIED,
    argv_of,
    batches,
    command,
    data_command,
    first_samples,
    layout,
    logits_of,
    on_ranks,
    train,
)


def their_loss(model, flags):
    config = (job := prepare(argv_of(flags))).config
    tokens = torch.from_numpy(first_samples(job.datasets["valid"][0], config.batch.global_batch_size))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(tokens[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()


def our_logits(job, trainer):
    restore(trainer, job.start, print)
    (rows,) = batches(job, trainer, 1)
    return torch.from_numpy(rows.tokens), logits_of(trainer, rows)


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parallel"),
    [("openai-community/gpt2", layout(tp=2, pp=2, vpp=2)), ("HuggingFaceTB/SmolLM2-135M-Instruct", layout(tp=3, pp=2))],
    ids=["gpt2", "smollm2"],
)
def test_a_published_model_comes_in_and_goes_out_unchanged(name, parallel, corpus, tmp_path):
    command("import-hf", name, "--save", tmp_path / "ckpt")
    data_command("preprocess", "--input", corpus.text, "--tokenizer-model", name, "--output-prefix", tmp_path / "p")
    flags = {"load": tmp_path / "ckpt", "eval_only": True, "valid_data_path": tmp_path / "p_text_document"}
    flags |= {"seq_length": 96, "micro_batch_size": 1, "global_batch_size": 2, "eval_iters": 1}
    (loss,) = train(flags | parallel).values("valid_loss")
    assert 1.5 < loss < 5
    assert loss == pytest.approx(their_loss(name, flags), abs=1e-4)

    command("export-hf", tmp_path / "ckpt", "--output", tmp_path / "hf")
    exported = {key.removeprefix("transformer."): tensor for key, tensor in tensors(tmp_path / "hf").items()}
    original = {k: v for k, v in load_file(hf_hub_download(name, "model.safetensors")).items() if ".attn.bias" not in k}
    torch.testing.assert_close(exported, original, rtol=0, atol=0)
    text = corpus.documents[0]
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode(text) == AutoTokenizer.from_pretrained(name).encode(
        text
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "model",
    [GPT | {"disable_bias_linear": True, "apply_layernorm_1p": True}, LLAMA | UNTIED, LLAMA | {"add_qkv_bias": True}],
    ids=["gpt2", "llama", "qwen2"],
)
def test_a_model_trained_here_is_the_same_in_transformers(model, corpus, tmp_path):
    flags = model | corpus.flags | {"lr": 1e-2}
    (loss,) = train(flags | layout(tp=2, dp=2, zero=1, save=tmp_path / "ckpt")).values("valid_loss")
    small_files = lambda: setattr(exporting, "FILE_BYTES", 200_000)  # noqa: E731
    command("export-hf", tmp_path / "ckpt", "--output", tmp_path / "hf", before=small_files)
    assert their_loss(tmp_path / "hf", flags) == pytest.approx(loss, rel=1e-6)
    ((tokens, logits),) = on_ranks(flags | {"load": tmp_path / "ckpt"}, our_logits)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(tokens).logits, logits)

    ours = (job := prepare(argv_of(flags))).tokenizer
    theirs = AutoTokenizer.from_pretrained(tmp_path / "hf")
    texts = [*corpus.documents[:20], " two  spaces\tand 日本語\n"]
    assert [theirs.encode(text) for text in texts] == ours.encode(texts)
    assert theirs.decode(theirs.encode(texts[-1])) == texts[-1]

    # And back again, from several files, with the token files that the first tokenizer made.
    command("import-hf", tmp_path / "hf", "--save", tmp_path / "again")
    again = {key: flags[key] for key in ("data_path", "split", "micro_batch_size", "global_batch_size", "eval_iters")}
    again |= {"load": tmp_path / "again", "finetune": True, "train_iters": 1, "lr": 0}
    assert train(again).values("valid_loss") == pytest.approx([loss], rel=1e-6)
    assert prepare(argv_of(again)).tokenizer.fingerprint == job.tokenizer.fingerprint


def test_what_transformers_cannot_express_is_refused(tmp_path):
    flags = GPT | {"normalization": "RMSNorm", "train_iters": 1, "save": tmp_path / "ckpt"}
    before = [command("check", *argv_of(flags)), train(flags).output]
    for output in (*before, command("export-hf", tmp_path / "ckpt", "--output", tmp_path / "hf", status=2)):
        assert "GPT-2, which has no: --normalization RMSNorm" in output
    assert not (tmp_path / "hf").exists()
    assert "is not empty" in command("export-hf", tmp_path / "ckpt", "--output", tmp_path, status=2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "mamba"}, "its model_type is 'mamba'"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE scaling 'dynamic'"),
        ({"num_hidden_layers": 2}, "it lacks layers.1."),
        ({"intermediate_size": 24}, "its config.json gives [24, 16]"),
        ({"hidden_size": "wide"}, "--hidden-size needs a whole number"),
    ],
)
def test_what_we_cannot_express_is_refused(tmp_path, change, expected):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=50, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    assert expected in command("import-hf", tmp_path, "--save", tmp_path / "ckpt", status=2)
    assert not any((tmp_path / "ckpt").glob("*iter_*"))


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_a_model_without_a_tokenizer_keeps_its_kind_and_its_tensors(tmp_path, kind):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(kind, vocab_size=50, num_key_value_heads=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "in")
    command("import-hf", tmp_path / "in", "--save", tmp_path / "ckpt")
    command("export-hf", tmp_path / "ckpt", "--output", tmp_path / "out")
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(tmp_path / "in"), rtol=0, atol=0)
    assert AutoConfig.from_pretrained(tmp_path / "out").model_type == kind
