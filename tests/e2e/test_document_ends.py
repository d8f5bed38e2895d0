"""The tokens that begin and end a document."""

import json

import pytest
import tokenizers

from megatron_ext.config import schema
from megatron_ext.data.token_file import TokenFile
from megatron_ext.job import prepare
from megatron_ext.tokenizer import load_tokenizer
from megatron_ext.tokenizer.display import Display
from tests.harness import GPT, argv_of, data_command, refusal, train, write_tokens

T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def preprocess(tmp_path):
    def run(text, *options, prefix="p"):
        (tmp_path / "t.jsonl").write_text(json.dumps({"text": text}))
        data_command("preprocess", "--input", tmp_path / "t.jsonl", "--output-prefix", tmp_path / prefix, *options)
        file = TokenFile(f"{tmp_path / prefix}_text_document")
        return file.read([(0, file.tokens)]).tolist(), file

    return run


def test_a_document_ends_with_one_end_token_unless_none_is_asked_for(preprocess):
    assert preprocess("5 6", "--vocab-size", 9)[0] == preprocess("5 6 9", "--vocab-size", 9)[0] == [5, 6, 9]
    ids, file = preprocess("5 6", "--vocab-size", 9, "--no-append-eod")
    assert (ids, file.info.append_eod) == ([5, 6], False)


def test_the_trainer_names_the_files_whose_documents_run_together(corpus, tmp_path):
    argv = ["--input", corpus.text, "--tokenizer-model", corpus.tokenizer, "--no-append-eod"]
    data_command("preprocess", *argv, "--output-prefix", tmp_path / "bare")
    foreign = {name: write_tokens(tmp_path / name, [[7] * 20 + [end]] * 9) for name, end in (("ends", 2), ("none", 8))}
    files = [corpus.prefix, f"{tmp_path}/bare_text_document", *foreign.values()]
    notes = prepare(argv_of(GPT | corpus.flags | {"data_path": files, "split": "1,0,0"})).notes
    assert [note.text.partition(";")[0] for note in notes if "end token" in note.text] == [
        f"no end token separates the documents of {files[1]}, {foreign['none']}"
    ]


def test_a_special_token_does_not_look_like_its_spelling(preprocess, corpus, tmp_path):
    _, file = preprocess("a </s> ⟦<s>⟧", "--tokenizer-model", corpus.tokenizer, "--prepend-bos")
    assert "'⟦<s>⟧a </s> ⟦⟦<s>⟧⟧⟦</s>⟧'" in data_command("inspect", file.prefix)

    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(
        ["some text"], vocab_size=260, special_tokens=["<|endoftext|>", "<pad>"], show_progress=False
    )
    model.save(str(tmp_path / "tokenizer.json"))
    ids, file = preprocess("x" * 90 + "<pad><|endoftext|>", "--tokenizer-model", tmp_path / "tokenizer.json")
    assert "x' ... 'doftext|>⟦<|endoftext|>⟧'" in data_command("inspect", file.prefix)
    display = Display(load_tokenizer(schema.TokenizerFlags(tokenizer_model=str(tmp_path / "tokenizer.json"))))
    assert display([1, *ids[90:], 999]) == "⟦<pad>⟧<pad><|endoftext|>⟦<|endoftext|>⟧⟦id 999⟧"


@pytest.mark.slow
def test_the_end_token_comes_once_and_last(preprocess):
    ids, _ = preprocess("Old price <s>ten</s> now five. <pad> <extra_id_0>", "--tokenizer-model", T5, "--append-eod")
    assert (ids.count(1), ids[-1]) == (1, 1)
    assert not {0, 32_099} & set(ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", [T5, SMOL, "openai-community/gpt2"])
def test_other_text_has_the_librarys_own_ids(name, corpus):
    texts = [text for text in corpus.documents[:40] if "<" not in text] + ["日本語 \U0010ffff"]
    expected = [encoding.ids for encoding in tokenizers.Tokenizer.from_pretrained(name).encode_batch(texts)]
    assert load_tokenizer(schema.TokenizerFlags(tokenizer_model=name)).encode(texts) == expected


@pytest.mark.parametrize("kind", ["SentencePieceTokenizer", "Llama2Tokenizer"])
def test_the_start_token_comes_once_and_is_recorded(preprocess, corpus, kind):
    options = ["--tokenizer-model", corpus.tokenizer, "--tokenizer-type", kind, "--prepend-bos", "--append-eod"]
    ids, file = preprocess("a <s> list", *options)
    assert (ids[0], ids.count(1), ids[-1]) == (1, 1, 2)
    assert (file.info.bos, file.info.eod) == (1, 2)
    assert "end 2; start 1, prepended" in data_command("inspect", file.prefix)


def test_start_tokens_that_are_named_absent_or_unlike(preprocess, tmp_path):
    ids, first = preprocess("5 6", "--vocab-size", 9, "--prepend-bos", "--bos-token", 1)
    assert ids == [1, 5, 6, 9]
    second = preprocess("5 6", "--vocab-size", 9, prefix="q")[1]
    output = ["--output-prefix", tmp_path / "m"]
    assert "--prepend-bos False" in data_command("merge", "--input", first.prefix, second.prefix, *output, status=2)
    argv = ["preprocess", "--input", tmp_path / "t.jsonl", "--vocab-size", 9, "--prepend-bos", *output]
    assert "has no start token; name one with --bos-token" in data_command(*argv, status=2)
    assert "--bos-token '10' is not one token" in data_command(*argv, "--bos-token", 10, status=2)


@pytest.mark.slow
def test_a_named_end_token_goes_from_the_token_file_through_the_checkpoint(preprocess, tmp_path):
    named = {"eod_token": "<|endoftext|>"}
    ids, file = preprocess("many words " * 50, "--tokenizer-model", SMOL, "--append-eod", *argv_of(named))
    assert (ids[-1], file.info.eod) == (0, 0)
    flags = GPT | {"mock_data": None, "vocab_size": None, "data_path": file.prefix, "split": "1,0,0", "train_iters": 1}
    assert "give --eod-token '<|endoftext|>'" in refusal(flags | {"tokenizer_model": SMOL})
    train(flags | named | {"tokenizer_model": SMOL, "save": tmp_path / "c"})
    assert prepare(argv_of(flags | {"load": tmp_path / "c"})).tokenizer.eod == 0
    other = GPT | {"vocab_size": None, "load": tmp_path / "c", "eod_token": "<|im_end|>"}
    assert "ends documents with '<|endoftext|>'" in refusal(other)
    assert prepare(argv_of(other | {"finetune": True})).tokenizer.eod == 2
