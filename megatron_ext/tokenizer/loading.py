"""From the tokenizer flags to a tokenizer."""

import os
from dataclasses import replace
from pathlib import Path

from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.tokenizer.base import NullTokenizer, Tokenizer
from megatron_ext.tokenizer.folder import byte_level_bpe, open_pretrained
from megatron_ext.tokenizer.hugging_face import HUGGING_FACE_FILE, HuggingFace
from megatron_ext.tokenizer.sentence_piece import SENTENCEPIECE_FILE, SentencePiece
from megatron_ext.tokenizer.templates import DEFAULT, read_template


def _load_hugging_face(name: str, eod_token: str) -> Tokenizer:
    try:
        if not (tokenizer := open_pretrained(name, eod_token)):
            raise InputError(f"{name} has no {HUGGING_FACE_FILE}, and no {SENTENCEPIECE_FILE}; check the name")
        return tokenizer
    except InputError as error:
        raise InputError(f"--tokenizer-model {error}") from None


def _kind(flags: schema.TokenizerFlags) -> str:
    if flags.tokenizer_type:
        return flags.tokenizer_type
    if flags.tokenizer_model:
        is_sentencepiece = os.path.isfile(flags.tokenizer_model) or flags.tokenizer_model.endswith(".model")
        is_sentencepiece &= not flags.tokenizer_model.endswith(".json")
        return "SentencePieceTokenizer" if is_sentencepiece else "HuggingFaceTokenizer"
    if flags.vocab_file or flags.merge_file:
        return "GPT2BPETokenizer"
    if flags.vocab_size:
        return "NullTokenizer"
    raise InputError("no tokenizer: give --tokenizer-model, or --vocab-file and --merge-file, or only --vocab-size")


def load_tokenizer(flags: schema.TokenizerFlags) -> Tokenizer:
    ends_with_a_new_token = flags.eod_token in flags.tokenizer_special_tokens
    tokenizer = _as_stored(replace(flags, eod_token="") if ends_with_a_new_token else flags)
    if flags.tokenizer_special_tokens:
        tokenizer = _with_special_tokens(tokenizer, flags)
    if flags.chat_template:
        require_text(tokenizer, "--chat-template")
        tokenizer.chat_templates = {DEFAULT: read_template(flags.chat_template, "--chat-template")}
    return tokenizer


def require_text(tokenizer: Tokenizer, what: str) -> None:
    if isinstance(tokenizer, NullTokenizer):
        raise InputError(f"{what} needs a tokenizer that reads text; give --tokenizer-model")


def as_hugging_face(tokenizer: Tokenizer, what: str) -> HuggingFace:
    """As an export has it."""
    from megatron_ext.tokenizer import conversion

    require_text(tokenizer, what)
    converted = conversion.as_hugging_face(tokenizer) if isinstance(tokenizer, SentencePiece) else tokenizer
    assert isinstance(converted, HuggingFace)
    return converted


def _with_special_tokens(tokenizer: Tokenizer, flags: schema.TokenizerFlags) -> Tokenizer:
    if not all(token.strip() for token in flags.tokenizer_special_tokens):
        raise InputError("--tokenizer-special-tokens holds an empty token; quote each one, as in '<|im_end|>'")
    base = as_hugging_face(tokenizer, "--tokenizer-special-tokens")
    return base.with_special_tokens(flags.tokenizer_special_tokens, flags.eod_token)


def _as_stored(flags: schema.TokenizerFlags) -> Tokenizer:
    kind = _kind(flags)
    paths = {"--tokenizer-model": flags.tokenizer_model, "--vocab-file": flags.vocab_file}
    paths["--merge-file"] = flags.merge_file
    needed = {"NullTokenizer": [], "GPT2BPETokenizer": ["--vocab-file", "--merge-file"]}.get(kind, [*paths][:1])
    if absent := [flag for flag in needed if not paths[flag]]:
        raise InputError(f"--tokenizer-type {kind} needs {' and '.join(absent)}")
    if unused := [flag for flag, path in paths.items() if path and flag not in needed]:
        raise InputError(f"--tokenizer-type {kind} does not read {' or '.join(unused)}; remove it, or change the type")
    if kind == "NullTokenizer":
        if not flags.vocab_size:
            raise InputError("--tokenizer-type NullTokenizer needs --vocab-size")
        null = NullTokenizer(flags.vocab_size)
        return NullTokenizer(flags.vocab_size, null.id_of("--eod-token", flags.eod_token)) if flags.eod_token else null
    tokenizer: Tokenizer
    if kind == "GPT2BPETokenizer":
        definition = byte_level_bpe(flags.vocab_file, flags.merge_file).to_str().encode()
        tokenizer = HuggingFace(definition, {}, f"--vocab-file {flags.vocab_file}", flags.eod_token)
    elif kind == "HuggingFaceTokenizer":
        tokenizer = _load_hugging_face(flags.tokenizer_model, flags.eod_token)
    else:
        tokenizer = SentencePiece(kind, flags.tokenizer_model, flags.eod_token)
    if 0 < flags.vocab_size < tokenizer.size:
        raise InputError(
            f"--vocab-size {flags.vocab_size} is below the tokenizer's {tokenizer.size}; use that, or leave it out"
        )
    return tokenizer


def stored_flags(kind: str, size: int, folder: Path, eod_token: str) -> schema.TokenizerFlags:
    """The flags that open a tokenizer whose `files` were written to `folder`."""
    if kind == "NullTokenizer":
        return schema.TokenizerFlags(kind, vocab_size=size - 1, eod_token=eod_token)
    path = folder if kind == "HuggingFaceTokenizer" else folder / SENTENCEPIECE_FILE
    return schema.TokenizerFlags(kind, str(path), eod_token=eod_token)
