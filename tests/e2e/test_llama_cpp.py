"""Exports where they are served: llama.cpp's converter and runtime against the model that was trained."""

import io
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import sentencepiece
import torch
from transformers import AutoTokenizer

from megatron_ext.data.loader import make_rows
from megatron_ext.hf.families import FAMILIES
from megatron_ext.tokenizer import conversion
from megatron_ext.training.persistence.restore import restore
from tests import families as f
from tests import llama_cpp
from tests.harness import UNTIED, command, logits_of, on_ranks, train
from tests.once import once
from tests.processes import Process

pytestmark = pytest.mark.slow
PROMPT = "The for statement is used to iterate over the elements of a sequence:\n  for i in range(10): print(i, 'é')"
SHORT_RUN = {"vocab_size": None, "train_iters": 2, "lr": 3e-2, "eval_iters": 0, "no_save_optim": True}
SHORT_RUN |= {"micro_batch_size": 1, "global_batch_size": 1}
# llama.cpp looks GELU up in a table of fp16 values.
TOLERANCE, WITH_GELU = 1e-4, 5e-3


def make_tokenizers(folder, documents):
    for name, options in {"spaced": {"model_type": "bpe"}, "unigram": {"model_type": "unigram"}}.items():
        options |= {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(documents),
            model_writer=(model := io.BytesIO()),
            vocab_size=600,
            minloglevel=2,
            **options,
        )
        (folder / f"{name}.model").write_bytes(model.getvalue())
    converted = conversion.converted(conversion.read_proto((folder / "spaced.model").read_bytes()), adds_prefix=True)
    converted.save(str(folder / "converted.json"))
    # The converter needs these names for GLM-4.5, and a multiple of 8 tokens for Nemotron-H.
    chat = AutoTokenizer.from_pretrained("openai-community/gpt2")
    chat.add_tokens(["[gMASK]", "<|user|>", "<|observation|>", "<a>", "<b>", "<c>", "<d>"], special_tokens=True)
    chat.save_pretrained(folder / "gpt2-chat")


@pytest.fixture
def tokenizers(corpus):
    """Ours, one like Llama 2's, which begins a text with a space, and others."""
    llama_cpp.require()

    def make(folder):
        Process(lambda: make_tokenizers(folder, corpus.documents)).wait()  # the trainer leaves threads behind
        return folder

    folder = once("tokenizers", make)
    # Most families' converters take only a byte-level tokenizer that they know.
    return {"ours": corpus.tokenizer, "gpt2": "openai-community/gpt2"} | {path.stem: path for path in folder.iterdir()}


def trained(flags, tokenizer, folder):
    """Its checkpoint, and its own tokens and log-probabilities for the prompt."""

    def score(job, trainer):
        restore(trainer, job.start, print)
        (tokens,) = job.tokenizer.encode([PROMPT])
        sample = np.zeros((1, job.config.model.seq_length + 1), np.int64)
        sample[0, : len(tokens)] = tokens
        logits = logits_of(trainer, make_rows(sample, job.tokenizer.eod, job.config.data))[0, : len(tokens)]
        return tokens, logits.log_softmax(-1).numpy()

    flags = flags | SHORT_RUN | {"tokenizer_model": tokenizer, "save": folder / "c"}
    train(flags)
    ((tokens, values),) = on_ranks(flags | {"load": folder / "c", "no_load_optim": True}, score)
    return SimpleNamespace(checkpoint=folder / "c", tokens=tokens, log_probabilities=torch.from_numpy(values))


def gap(ours, theirs):
    assert theirs.tokens == ours.tokens
    return (theirs.log_probabilities - ours.log_probabilities).abs().max().item()


EVEN = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# The family, the flags, and the tokenizer.
SERVED = {
    "gpt2": ("gpt2", f.PLAIN_GPT, "gpt2"),
    "neox": ("gpt_neox", f.NEOX, "gpt2"),
    "llama-yarn": ("llama", f.PLAIN | f.STRETCHED, "ours"),
    "llama3-untied": ("llama", f.PLAIN | f.LLAMA3 | UNTIED | {"kv_channels": 16}, "spaced"),
    "llama-linear-biases": ("llama", f.QWEN2 | f.LINEAR, "ours"),
    "mistral": ("mistral", f.PLAIN | {"window_size": "63,0"}, "spaced"),
    "qwen2": ("qwen2", f.QWEN2, "spaced"),
    "qwen3-yarn": ("qwen3", f.QWEN3 | f.STRETCHED, "spaced"),
    "smollm3": ("smollm3", f.SMOLLM3, "ours"),
    "olmo2": ("olmo2", f.OLMO2, "gpt2"),
    "olmo3-yarn": ("olmo3", f.OLMO3 | f.STRETCHED, "gpt2"),
    "gemma3-linear": ("gemma3_text", f.GEMMA3 | f.LINEAR, "ours"),
    "gemma3-no-window": ("gemma3_text", f.FULL_GEMMA3 | f.LINEAR, "ours"),
    "mixtral": ("mixtral", f.MIXTRAL, "ours"),
    "qwen3-moe": ("qwen3_moe", f.QWEN3_MOE, "gpt2"),
    "olmoe": ("olmoe", f.OLMOE, "gpt2"),
    "glm-4.5": ("glm4_moe", f.GLM_4_5 | {"mtp_num_layers": 1}, "gpt2-chat"),
    "minimax-m2": ("minimax_m2", f.MINIMAX_M2, "gpt2"),
    "gpt-oss": ("gpt_oss", f.GPT_OSS | {"activation_func_clamp_value": 7}, "gpt2"),
    "qwen3.5": ("qwen3_5_text", f.QWEN3_5_DENSE | EVEN | {"mtp_num_layers": 1, "kv_channels": 32}, "gpt2"),
    "qwen3-next": ("qwen3_next", f.QWEN3_5_MOE | EVEN, "gpt2"),
    "nemotron": ("nemotron_h", f.NEMOTRON | {"mamba_head_dim": 64, "mamba_state_dim": 16}, "gpt2-chat"),
    "deepseek-yarn": ("deepseek_v3", f.DEEPSEEK_V3 | f.STRETCHED | {"norm_epsilon": 1e-2}, "gpt2"),
    "deepseek-mscales": (
        "deepseek_v3",
        f.DEEPSEEK_V3 | f.STRETCHED | UNTIED | {"mscale": 1.2, "mscale_all_dim": 0.7},
        "gpt2",
    ),
}
# Kimi K2 goes out as a DeepSeek-V3, llama.cpp has no OLMo Hybrid, and Qwen3.5-MoE needs its published tokenizer.
assert {kind for kind, *_ in SERVED.values()} == FAMILIES.keys() - {"kimi_k2", "olmo_hybrid", "qwen3_5_moe_text"}


@pytest.mark.parametrize("name", SERVED)
def test_llama_cpp_gives_our_tokens_and_probabilities(name, tokenizers, tmp_path):
    kind, flags, tokenizer = SERVED[name]
    if kind == "qwen2":  # with another tokenizer than Qwen's, only an imported model stays in this family
        shape = {"intermediate_size": 92, "num_hidden_layers": 2, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
        f.random_model(kind, f.GROUPS | shape | {"vocab_size": 600}).save_pretrained(tmp_path / "in")
        command("import-hf", tmp_path / "in", "--save", tmp_path / "first")
        flags = flags | {"pretrained_checkpoint": tmp_path / "first", "tokenizer_type": "SentencePieceTokenizer"}
    ours = trained(flags, tokenizers[tokenizer], tmp_path)
    options = ("--for", "llama.cpp")
    assert FAMILIES[kind].class_name in command("export-hf", ours.checkpoint, "--output", tmp_path / "hf", *options)
    tolerance = TOLERANCE if flags.get("swiglu") else WITH_GELU
    assert gap(ours, llama_cpp.serve(tmp_path / "hf", PROMPT, transformers_4=kind == "gpt_neox")) < tolerance


BETAS = {"yarn_beta_fast": 2, "yarn_beta_slow": 0.1}
# The flags, the tokenizer, and the words of the refusal.
PASSED_OVER = {
    "window": (f.PLAIN | f.WINDOW, "ours", "ignores --window-size"),
    "gemma3-pattern": (f.GEMMA3 | {"window_attn_skip_freq": 2}, "ours", "--window-attn-skip-freq 6"),
    "gemma3-scale": (f.FULL_GEMMA3 | {"softmax_scale": 0.5}, "ours", "--softmax-scale to be 0.25"),
    "smollm3-pattern": (f.SMOLLM3 | {"no_rope_freq": 2}, "ours", "--no-rope-freq 4"),
    "qwen3-llama3": (f.QWEN3 | f.LLAMA3, "spaced", "this scaling of RoPE"),
    "mscale": (f.PLAIN | f.STRETCHED | {"mscale": 2}, "ours", "--mscale"),
    "geglu": (f.PLAIN | {"swiglu": None, "activation": "geglu"}, "ours", "only --activation swiglu"),
    "pre-softmax": (f.QWEN3_MOE | {"moe_router_pre_softmax": True}, "gpt2", "--moe-router-pre-softmax"),
    "betas": (f.PLAIN | f.STRETCHED | BETAS, "ours", "started with --yarn-beta-fast 2 --yarn-beta-slow 0.1"),
    "space": (f.QWEN3, "ours", "started with --override-kv tokenizer.ggml.add_space_prefix=bool:false"),
    "olmo3-pattern": (f.OLMO3 | {"window_attn_skip_freq": 2}, "gpt2", "--window-attn-skip-freq 4"),
    "olmoe-routing": (f.OLMOE | {"moe_router_pre_softmax": None}, "gpt2", "always routes as"),
    "deepseek-linear": (f.DEEPSEEK_V3 | f.LINEAR, "gpt2", "llama.cpp takes any scaling of RoPE"),
    "clamp": (f.GPT_OSS | {"activation_func_clamp_value": 0.1}, "gpt2", "--activation-func-clamp-value to be 7"),
    "rotary-share": (f.QWEN3_5_MOE | EVEN | {"rotary_percent": 0.5}, "gpt2", "--rotary-percent to be 0.25"),
    "no-scores": (f.PLAIN, "converted", "has its tokenizer.model"),
    "unigram": (f.PLAIN, "unigram", "for a BPE"),
}


@pytest.mark.parametrize("name", PASSED_OVER)
def test_what_is_refused_for_llama_cpp_is_another_model_there(name, tokenizers, tmp_path):
    flags, tokenizer, words = PASSED_OVER[name]
    ours = trained(flags, tokenizers[tokenizer], tmp_path)
    export = ("export-hf", ours.checkpoint, "--output", tmp_path / "hf")
    refusal = command(*export, "--for", "llama.cpp", status=2)
    assert words in refusal
    command(*export, *refusal.rpartition(", give ")[2].split())
    theirs = llama_cpp.serve(tmp_path / "hf", PROMPT)
    assert theirs.tokens != ours.tokens or gap(ours, theirs) > 10 * TOLERANCE
    if options := words.partition("started with ")[2].split():
        assert gap(ours, llama_cpp.serve(tmp_path / "hf", PROMPT, *options)) < TOLERANCE


def test_a_sentencepiece_model_with_an_added_end_token(tokenizers, tmp_path):
    (folder := tmp_path / "chat").mkdir()
    shutil.copy(tokenizers["spaced"], folder / "tokenizer.model")
    # Four of them, since llama-results can run out of room for logits whose number is no multiple of four.
    (folder / "added_tokens.json").write_text('{"<end>": 600, "<a>": 601, "<b>": 602, "<c>": 603}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    ours = trained(f.PLAIN, folder, tmp_path)
    command("export-hf", ours.checkpoint, "--output", tmp_path / "hf")
    theirs = llama_cpp.serve(tmp_path / "hf", PROMPT)
    assert gap(ours, theirs) < TOLERANCE
    assert theirs.end == (600, "<end>")
