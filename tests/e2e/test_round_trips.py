"""All that comes in with a Hugging Face model goes out with it, and nothing is passed over in silence."""

import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import huggingface_hub
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from megatron_ext.job import prepare
from tests.harness import LLAMA, ROOT, argv_of, command, train

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TUNE = {"finetune": True, "mock_data": True, "seq_length": 8, "micro_batch_size": 2, "train_iters": 2, "lr": 1e-3}
TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"


def save_model(folder, **options):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **{"vocab_size": 608} | SIZES | options))
    model.save_pretrained(folder)
    return model


def round_trip(tmp_path):
    output = command("import-hf", tmp_path / "in", "--save", tmp_path / "c")
    command("export-hf", tmp_path / "c", "--output", tmp_path / "out")
    return output


@pytest.fixture(scope="module")
def llama_tokenizer(corpus):
    """With the settings of Llama 2's."""
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus.documents),
        model_writer=(model := io.BytesIO()),
        vocab_size=600,
        remove_extra_whitespaces=False,
        **options,
    )
    return model.getvalue()


@pytest.mark.parametrize("stored", ["a head of its own", "both names", "only the head"])
def test_a_config_that_says_tied(tmp_path, stored):
    model = save_model(tmp_path / "in", tie_word_embeddings=True)
    tensors = load_file(tmp_path / "in/model.safetensors")
    head = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + (stored == "a head of its own")
    if stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    save_file(
        tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, tmp_path / "in/model.safetensors"
    )
    output = round_trip(tmp_path)
    assert ("imported untied" in output) == (stored == "a head of its own")
    assert "rotary_emb.inv_freq" in output
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(exported.lm_head.weight, head)
    assert torch.equal(exported.model.embed_tokens.weight, model.model.embed_tokens.weight)


def test_the_template_token_ids_and_licence_outlive_a_fine_tune_and_its_resume(tmp_path, llama_tokenizer):
    ids = {"bos_token_id": 1, "eos_token_id": [0, 2], "pad_token_id": 2}
    save_model(tmp_path / "in", **ids)
    GenerationConfig(do_sample=True, temperature=0.6, **ids).save_pretrained(tmp_path / "in")
    (tmp_path / "in/tokenizer.model").write_bytes(llama_tokenizer)
    (tmp_path / "in/tokenizer_config.json").write_text('{"pad_token": "</s>", "padding_side": "left"}')
    (tmp_path / "in/chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "in/LICENSE").write_text("terms")
    command("import-hf", tmp_path / "in", "--save", tmp_path / "p")
    flags = TUNE | {"pretrained_checkpoint": tmp_path / "p", "finetune": None, "eval_iters": 0, "exit_interval": 1}
    for _ in range(2):
        train(flags | {"save": tmp_path / "c", "load": tmp_path / "c"})
    command("export-hf", tmp_path / "c", "--output", tmp_path / "out", before=lambda: os.umask(0o027))

    config, tokenizer = AutoConfig.from_pretrained(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    assert {name: getattr(config, name) for name in ids} == ids
    assert GenerationConfig.from_pretrained(tmp_path / "out") == GenerationConfig.from_pretrained(tmp_path / "in")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<user>hi"
    assert (tokenizer.pad_token_id, tokenizer.padding_side) == (2, "left")
    assert (tmp_path / "out/LICENSE").read_text() == "terms"
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}

    train(TUNE | {"load": tmp_path / "p", "save": tmp_path / "other", "eod_token": "<s>", "eval_iters": 0})
    command("export-hf", tmp_path / "other", "--output", tmp_path / "ends")
    assert GenerationConfig.from_pretrained(tmp_path / "ends").eos_token_id == [0, 2, 1]


@pytest.mark.parametrize(
    ("settings", "added"),
    [
        ({"add_bos_token": False, "eos_token": "<|end|>"}, {"<|end|>": 600, "<tool>": 601}),
        ({"add_bos_token": False}, {}),
        ({"add_bos_token": True, "add_eos_token": True}, {}),
    ],
    ids=["added-end", "no-bos", "both-ends"],
)
def test_a_sentencepiece_model_with_files_beside_it(tmp_path, llama_tokenizer, corpus, settings, added):
    save_model(tmp_path / "in")
    (tmp_path / "in/tokenizer.model").write_bytes(llama_tokenizer)
    (tmp_path / "in/tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizer"}))
    (tmp_path / "in/added_tokens.json").write_text(json.dumps(added))
    round_trip(tmp_path)
    theirs, exported = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("in", "out"))
    texts = [text.strip() for text in corpus.documents[:10]]
    for flags in ({"load": tmp_path / "c"} | TUNE, LLAMA | {"tokenizer_model": tmp_path / "in", "vocab_size": None}):
        ours = prepare(argv_of(flags)).tokenizer
        assert (ours.size, ours.eod) == (len(theirs), theirs.eos_token_id) == (len(exported), exported.eos_token_id)
        assert ours.encode(texts) == theirs(texts).input_ids == exported(texts).input_ids


GENERATE = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = model.generate(**tokenizer("a list", return_tensors="pt"), max_new_tokens=1)[0, :-1].tolist()
print(transformers.__version__.split(".")[0], ids)
"""


@pytest.mark.slow
def test_a_sentencepiece_export_generates_in_transformers_4_and_5(tmp_path, corpus):
    save_model(tmp_path / "in")
    shutil.copy(corpus.tokenizer, tmp_path / "in/tokenizer.model")
    (tmp_path / "in/tokenizer_config.json").write_text('{"extra_special_tokens": ["<unk>"]}')
    round_trip(tmp_path)
    assert (tmp_path / "out/tokenizer.model").read_bytes() == corpus.tokenizer.read_bytes()
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text())["add_prefix_space"] is False

    older = ["transformers==4.57.1", "huggingface-hub==0.36.0", "tokenizers==0.22.1"]
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", tmp_path / "4"]
    subprocess.run([*install, *older], check=True)
    ids = [1, *sentencepiece.SentencePieceProcessor(str(corpus.tokenizer)).encode("a list")]
    for release in ("4", "5"):
        env = os.environ | {"PYTHONPATH": str(tmp_path / release)}
        done = subprocess.run(
            [sys.executable, "-c", GENERATE, tmp_path / "out"], env=env, capture_output=True, text=True
        )
        assert done.stdout == f"{release} {ids}\n", done.stderr


def test_a_sharded_model_is_imported_from_the_cache_offline(tmp_path):
    repository = tmp_path / "hub/models--lab--sharded"
    model = save_model(tmp_path / "whole")
    model.save_pretrained(repository / "snapshots" / ("0" * 40), max_shard_size=30_000)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)

    def offline():
        huggingface_hub.constants.HF_HUB_OFFLINE, huggingface_hub.constants.HF_HUB_CACHE = True, str(tmp_path / "hub")

    assert "has no tokenizer" in command("import-hf", "lab/sharded", "--save", tmp_path / "c", before=offline)
    command("export-hf", tmp_path / "c", "--output", tmp_path / "out")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")))


def test_an_export_to_a_full_disk_gets_one_line_and_leaves_nothing(tmp_path):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    output = command(
        "export-hf", ROOT / "tests/fixtures/v1/imported", "--output", tmp_path / "hf", status=1, before=fill_disk
    )
    assert (output.count("\n"), "File too large" in output, list(tmp_path.iterdir())) == (1, True, [])
