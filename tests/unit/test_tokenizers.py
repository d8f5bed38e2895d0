import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.tokenizer import load_tokenizer
from tests.harness import OTHER_TOKENIZER, data_command

GPT2 = "openai-community/gpt2"


def load(**flags):
    return load_tokenizer(schema.TokenizerFlags(**flags))


@given(st.text() | st.text(" \t\r\n\u2581\u2028\0\ufeff\ufffda<>/s"))
@example("  two spaces, a mark \u2581, </s> and \ufb01\r\n")
def test_a_trained_tokenizer_is_lossless(corpus, text):
    tokenizer = load(tokenizer_model=str(corpus.tokenizer))
    (ids,) = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text
    assert tokenizer.eod not in ids


@pytest.mark.parametrize(("kind", "first"), [("SentencePiece", []), ("GPTSentencePiece", []), ("Llama2", [1])])
def test_sentencepiece_kinds(corpus, kind, first):
    tokenizer = load(tokenizer_type=f"{kind}Tokenizer", tokenizer_model=str(corpus.tokenizer))
    assert tokenizer.encode(["a list"]) == [
        first + sentencepiece.SentencePieceProcessor(str(corpus.tokenizer)).encode("a list")
    ]
    assert (tokenizer.size, tokenizer.eod) == (600, 2)


@pytest.mark.slow
def test_gpt2_by_name_and_by_its_two_files():
    files = {"vocab_file": hf_hub_download(GPT2, "vocab.json"), "merge_file": hf_hub_download(GPT2, "merges.txt")}
    both = [load(tokenizer_model=GPT2), load(tokenizer_type="GPT2BPETokenizer", **files)]
    for tokenizer in both:
        assert (tokenizer.size, tokenizer.eod) == (50_257, 50_256)
        assert tokenizer.encode(["Hello world", "<|endoftext|>"]) == [[15496, 995], [27, 91, 437, 1659, 5239, 91, 29]]
    assert both[0].fingerprint == both[1].fingerprint


def test_null_tokenizer():
    tokenizer = load(tokenizer_type="NullTokenizer", vocab_size=10)
    assert (tokenizer.size, tokenizer.eod, tokenizer.encode(["3 10  0"])) == (11, 10, [[3, 10, 0]])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"tokenizer_model": "absent.model"}, "--tokenizer-model absent.model: No such file"),
        ({"tokenizer_model": __file__}, "is not a SentencePiece model"),
        ({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": __file__}, "is not a tokenizer.json"),
        ({"tokenizer_model": "./absent"}, "no such folder or file"),
        ({"vocab_file": "vocab.json"}, "needs --merge-file"),
        ({"tokenizer_model": str(OTHER_TOKENIZER), "vocab_size": 100}, "is below the tokenizer's 290"),
    ],
)
def test_errors(flags, expected):
    with pytest.raises(InputError, match=expected):
        load(**flags)


def test_a_vocabulary_that_the_text_cannot_fill(tmp_path):
    (tmp_path / "t.txt").write_text("a little text")
    argv = ["train-tokenizer", "--input", tmp_path / "t.txt", "--output", tmp_path / "t.model", "--vocab-size"]
    most = data_command(*argv, 5000, status=2).split("use ")[1].split()[0]
    assert f"{most} tokens" in data_command(*argv, most)
