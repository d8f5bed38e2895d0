"""An export is the model as it is now, whatever came in with it, and appears whole or not at all."""

import json
import os
import signal
import time

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
    Qwen3_5Tokenizer,
)

import megatron_ext.__main__
from megatron_ext.hf import exporting, weights
from megatron_ext.job import prepare
from tests import families as f
from tests.e2e.test_hugging_face import our_logits
from tests.e2e.test_round_trips import TUNE, round_trip, save_model
from tests.harness import ROOT, UNTIED, argv_of, command, on_ranks, train
from tests.processes import Process

WORDS = ["<|endoftext|>", "<unk>", *"abcdefgh"]
ONE_STEP = {"train_iters": 1, "eval_iters": 0, "micro_batch_size": 1, "global_batch_size": 1, "lr": 3e-2}
IMPORTED = ROOT / "tests/fixtures/v1/imported"


def word_tokenizer(**settings):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=WORDS[0], **settings)


def read(path):
    return json.loads(path.read_text())


def tuned(tmp_path, flags):
    train(TUNE | ONE_STEP | {"load": tmp_path / "first", "save": tmp_path / "c"} | flags)
    command("export-hf", tmp_path / "c", "--output", tmp_path / "out")
    return AutoTokenizer.from_pretrained(tmp_path / "out"), GenerationConfig.from_pretrained(tmp_path / "out")


def import_base(tmp_path, template):
    save_model(tmp_path / "in", vocab_size=10, max_position_embeddings=16, bos_token_id=0, eos_token_id=0)
    GenerationConfig(eos_token_id=0, max_length=16, do_sample=True, top_k=3).save_pretrained(tmp_path / "in")
    (tokenizer := word_tokenizer(chat_template=template, model_max_length=16)).save_pretrained(tmp_path / "in")
    (tmp_path / "in/special_tokens_map.json").write_text(
        json.dumps({"eos_token": WORDS[0], "unk_token": {"content": "<unk>"}})
    )
    stale = read(tmp_path / "in/config.json") | {"max_sequence_length": 16}
    (tmp_path / "in/config.json").write_text(json.dumps(stale))
    command("import-hf", tmp_path / "in", "--save", tmp_path / "first")
    return tokenizer


def test_a_fine_tune_goes_out_with_its_own_tokens_templates_and_length(tmp_path):
    chat = import_base(tmp_path, {"default": "OLD", "rag": "OLD"})
    chat.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<pad>"})
    chat.chat_template = {"default": "NEW", "tool_use": "TOOLS"}
    chat.save_pretrained(tmp_path / "chat")
    tokenizer, generation = tuned(tmp_path, {"tokenizer_model": tmp_path / "chat", "seq_length": 40})
    config, end, pad = read(tmp_path / "out/config.json"), chat.eos_token_id, chat.pad_token_id
    assert (tokenizer.eos_token_id, generation.eos_token_id, config["eos_token_id"]) == (end, [0, end], [0, end])
    assert tokenizer.pad_token_id == generation.pad_token_id == config["pad_token_id"] == pad
    assert tokenizer.chat_template == chat.chat_template
    assert tokenizer.model_max_length == generation.max_length == config["max_position_embeddings"] == 40
    assert (generation.top_k, read(tmp_path / "out/tokenizer_config.json")["unk_token"]) == (3, "<unk>")
    assert "max_sequence_length" not in config and not (tmp_path / "out/special_tokens_map.json").exists()


@pytest.mark.parametrize(("template", "end"), [("OLD", "h"), ("{{ eos_token }}", WORDS[0])], ids=["plain", "spells-it"])
def test_a_chosen_end_token_is_the_tokenizers_unless_that_changes_the_chat(tmp_path, template, end):
    import_base(tmp_path, template)
    tokenizer, generation = tuned(tmp_path, {"eod_token": "h"})
    assert (tokenizer.eos_token, tokenizer.chat_template, generation.eos_token_id) == (end, template, [0, 9])


def test_a_chosen_end_token_stays_with_its_tokenizer_and_yields_to_a_new_ones(tmp_path):
    chat = import_base(tmp_path, "OLD")
    tuned(tmp_path, {"eod_token": "h"})
    chat.add_special_tokens({"eos_token": "<|im_end|>"})
    chat.save_pretrained(tmp_path / "chat")
    for folder, end in (("in", 9), ("chat", chat.eos_token_id)):
        flags = TUNE | ONE_STEP | {"load": tmp_path / "c", "tokenizer_model": tmp_path / folder}
        assert prepare(argv_of(flags)).tokenizer.eod == end


def test_a_run_on_bare_ids_keeps_the_imported_tokenizer(tmp_path):
    import_base(tmp_path, "OLD")
    tokenizer, generation = tuned(tmp_path, {"tokenizer_type": "NullTokenizer", "seq_length": 40})
    assert (tokenizer.encode("a b"), tokenizer.model_max_length, generation.eos_token_id) == ([2, 3], 40, 0)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("chat_template.jinja", "é".encode("utf-16"), "chat_template.jinja is not UTF-8"),
        ("chat_template.json", b'{"chat_template": [{"name": "../a", "template": ""}]}', "with a plain name"),
    ],
)
def test_a_template_that_cannot_go_out_is_refused_as_it_comes_in(tmp_path, name, content, expected):
    save_model(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    (tmp_path / name).write_bytes(content)
    assert expected in command("import-hf", tmp_path, "--save", tmp_path / "c", status=2)


def test_a_template_with_a_byte_order_mark_is_the_same_template(tmp_path):
    save_model(tmp_path / "in")
    word_tokenizer().save_pretrained(tmp_path / "in")
    (tmp_path / "in/chat_template.jinja").write_text("é", encoding="utf-8-sig")
    round_trip(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "é"


def test_a_model_goes_out_in_what_it_was_trained_in(tmp_path):
    train(f.PLAIN | ONE_STEP | {"bf16": True, "save": tmp_path / "c"})
    for dtype, options in {"bfloat16": [], "float32": ["--dtype", "fp32"]}.items():
        command("export-hf", tmp_path / "c", "--output", tmp_path / dtype, *options)
        stored = {tensor.dtype for tensor in load_file(tmp_path / dtype / "model.safetensors").values()}
        assert (stored, read(tmp_path / dtype / "config.json")["dtype"]) == ({getattr(torch, dtype)}, dtype)


def test_a_weight_that_fp16_cannot_hold_is_refused(tmp_path):
    save_model(tmp_path / "in")
    tensors = load_file(tmp_path / "in/model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.full((16,), 1e5)}, tmp_path / "in/model.safetensors")
    round_trip(tmp_path)
    output = command("export-hf", tmp_path / "c", "--output", tmp_path / "half", "--dtype", "fp16", status=2)
    assert "model.norm.weight reaches 1e+05" in output


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "change",
    [
        f.STRETCHED | {"norm_epsilon": 1e-2, "latent_norm_epsilon": 0.1, "apply_layernorm_1p": True},
        UNTIED | {"q_lora_rank": None, "softmax_scale": 0.5},
        f.STRETCHED | {"mscale": 1.2, "mscale_all_dim": 0.7},
        {"rope_type": "rope", "rotary_scaling_factor": 40, "mscale_all_dim": 1},
    ],
    ids=["epsilons", "defaults", "mscales", "scaled-under-plain-rope"],
)
def test_latent_attention_is_rescaled_to_the_same_function(change, tmp_path):
    flags = f.DEEPSEEK_V3 | ONE_STEP | change | {"save": tmp_path / "c"}
    assert "`export-hf` gives a DeepseekV3ForCausalLM\n" in train(flags).output
    command("export-hf", tmp_path / "c", "--output", tmp_path / "hf")
    ((tokens, logits),) = on_ranks(flags | {"load": tmp_path / "c"}, our_logits)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(tokens).logits, logits)


def test_a_tied_head_is_written_for_the_servers_that_do_not_tie_it(tmp_path):
    f.random_model("mixtral", f.GROUPS | {"tie_word_embeddings": True}).save_pretrained(tmp_path / "in")
    round_trip(tmp_path)
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"])
    assert read(tmp_path / "out/config.json")["tie_word_embeddings"]


def test_an_export_says_where_it_is_right_and_is_refused_for_any_other_server(tmp_path):
    flags = f.PLAIN | f.WINDOW | ONE_STEP | {"save": tmp_path / "c"}
    export = ("export-hf", tmp_path / "c", "--output", tmp_path / "hf")
    told = [command("check", *argv_of(flags)), train(flags).output]
    assert "served: llama.cpp ignores --window-size" in command(*export, "--for", "vLLM", "llama.cpp", status=2)
    assert not (tmp_path / "hf").exists()
    for output in (*told, command(*export), (tmp_path / "hf/README.md").read_text()):
        assert "it is right only in transformers and vLLM: SGLang ignores --window-size" in output


def test_a_model_that_no_server_would_run_is_exported_only_on_the_users_word(tmp_path):
    assert (
        "`export-hf --for transformers` gives"
        in train(f.DEEPSEEK_V3 | f.LINEAR | ONE_STEP | {"save": tmp_path / "c"}).output
    )
    export = ("export-hf", tmp_path / "c", "--output", tmp_path / "hf")
    assert "give --for transformers" in command(*export, status=2)
    command(*export, "--for", "transformers")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "olmoe", "deepseek_v3"])
def test_experts_come_in_from_two_stacks(kind, tmp_path):
    model = f.random_model(*f.WITH_EXPERTS[{"deepseek_v3": "moonlight"}.get(kind, kind.replace("_", "-"))])
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    assert "model.layers.3.mlp.experts.gate_up_proj" in load_file(tmp_path / "in/model.safetensors")
    model.save_pretrained(tmp_path / "apart")
    command("import-hf", tmp_path / "in", "--save", tmp_path / "c")
    command("export-hf", tmp_path / "c", "--output", tmp_path / "out")
    tensors = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "apart"))
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_an_added_token_without_an_embedding_gets_one(tmp_path):
    """As Gemma 3 1B's <image_soft_token>."""
    model, tokenizer = save_model(tmp_path / "in", vocab_size=10), word_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "in")
    assert "no embedding for 1 added token of its tokenizer, from '<image>' on" in round_trip(tmp_path)
    tokens = torch.arange(10)[None]
    logits, before = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits, model(tokens).logits
    torch.testing.assert_close(logits, torch.cat([before, before.mean(-1, keepdim=True)], -1))
    train(TUNE | ONE_STEP | {"load": tmp_path / "c", "tokenizer_model": tmp_path / "in"})

    save_model(tmp_path / "in", vocab_size=9)
    assert "embeddings for only 9" in command("import-hf", tmp_path / "in", "--save", tmp_path / "small", status=2)


def halted(argv, owner, name):
    """The command, once it has come back from its first call of this function, where it then waits."""
    real = getattr(owner, name)

    def wait_there(*args):
        real(*args)
        print("halted")
        while True:
            time.sleep(0.01)

    process = Process(
        lambda: megatron_ext.__main__.main(list(map(str, argv))), lambda: setattr(owner, name, wait_there)
    )
    process.until(lambda: "halted" in process.output)
    return process


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_killed_export_leaves_no_copy_for_good(stop, tmp_path):
    argv = ("export-hf", IMPORTED, "--output", tmp_path / "model[1]")
    process = halted(argv, exporting, "save_file")
    assert "is being written by another export" in command(*argv, status=2)
    assert any(tmp_path.rglob("*.safetensors"))
    os.kill(process.pid, stop)
    assert (process.end(), len(os.listdir(tmp_path))) == ((143, 0) if stop == signal.SIGTERM else (-9, 1))
    command(*argv)
    assert os.listdir(tmp_path) == ["model[1]"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_killed_import_leaves_no_copy_for_good(stop, tmp_path):
    save_model(tmp_path / "in")
    argv = ("import-hf", tmp_path / "in", "--save", tmp_path / "c")
    process = halted(argv, weights.Weights, "read")
    os.kill(process.pid, stop)
    process.end()
    assert len(list(tmp_path.glob("c/**/*.distcp"))) == (stop == signal.SIGKILL)
    command(*argv)
    assert [path.parent.name for path in tmp_path.glob("c/**/*.distcp")] == ["iter_0000000"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [f.QWEN3_5_DENSE, f.QWEN3_5_MOE, f.QWEN2], ids=["dense", "experts", "qwen2"])
def test_the_tokenizer_of_qwen3_5_is_not_rebuilt_as_that_of_qwen2(flags, tmp_path):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: id for id, token in enumerate([*letters, "xÌ", "<|endoftext|>"])}
    (theirs := Qwen3_5Tokenizer(vocab=vocab, merges=[("x", "Ì")])).save_pretrained(tmp_path / "t")
    settings = tmp_path / "t/tokenizer_config.json"
    settings.write_text(json.dumps(read(settings) | {"tokenizer_class": "Qwen2Tokenizer"}))  # as it is published
    train(flags | ONE_STEP | {"vocab_size": None, "tokenizer_model": tmp_path / "t", "save": tmp_path / "c"})
    command("export-hf", tmp_path / "c", "--output", tmp_path / "out", *f.TRANSFORMERS_ONLY)
    assert read(tmp_path / "out/config.json")["model_type"] in ("qwen3_5_text", "qwen3_5_moe_text", "llama")
    text = "x\N{COMBINING ACUTE ACCENT}"
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == theirs.encode(text)
    assert len(theirs.encode(text)) == 2


def test_a_model_without_attention_generates(tmp_path):
    train(f.QWEN3_5_DENSE | ONE_STEP | {"linear_attention_freq": 8, "save": tmp_path / "c"})
    command("export-hf", tmp_path / "c", "--output", tmp_path / "out", *f.TRANSFORMERS_ONLY)
    model, prompt = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.tensor([[3, 4, 5]])
    expected = model(prompt, use_cache=False).logits[0, -1].argmax()
    assert model.generate(prompt, max_new_tokens=2)[0, 3] == expected
