"""The tokenizer of a Hugging Face model, in each of the forms that `transformers` has saved it in."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import read_small
from megatron_ext.tokenizer.base import HUGGING_FACE_CONFIG, MOST_MEBIBYTES, Tokenizer
from megatron_ext.tokenizer.hub import model_file, read_json_object
from megatron_ext.tokenizer.hugging_face import HUGGING_FACE_FILE, PLAIN_CLASS, HuggingFace, named_token
from megatron_ext.tokenizer.sentence_piece import SENTENCEPIECE_FILE, SentencePiece
from megatron_ext.tokenizer.templates import TEMPLATE_FILE

VOCAB_FILE, MERGE_FILE = "vocab.json", "merges.txt"
ADDED_TOKENS, SPECIAL_TOKENS = "added_tokens.json", "special_tokens_map.json"
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
Find = Callable[[str], Path | None]


def open_pretrained(name: str, eod_token: str = "") -> Tokenizer | None:
    """From a name on the Hub, a folder, or a tokenizer.json. None if there is no tokenizer."""
    is_file = os.path.isfile(name)
    find = partial(model_file, str(Path(name).parent) if is_file else name, along=(TEMPLATE_FILE, SENTENCEPIECE_FILE))
    definition = Path(name) if is_file else find(HUGGING_FACE_FILE)
    settings = _json(find, HUGGING_FACE_CONFIG)
    if definition:
        return HuggingFace(read_small("", definition, MOST_MEBIBYTES), settings, name, eod_token, definition.parent)
    settings = {role: token for role, token in _json(find, SPECIAL_TOKENS).items() if role in _ROLES} | settings
    if path := find(SENTENCEPIECE_FILE):
        return _sentencepiece(path, find, settings, name, eod_token)
    if (vocab := find(VOCAB_FILE)) and (merges := find(MERGE_FILE)):
        from megatron_ext.tokenizer.conversion import add_tokens

        model = byte_level_bpe(str(vocab), str(merges))
        add_tokens(model, _added_tokens(find, settings, name), name)
        return HuggingFace(model.to_str().encode(), settings, name, eod_token, vocab.parent)
    return None


def _json(find: Find, file: str) -> dict[str, Any]:
    return read_json_object(path) if (path := find(file)) else {}


def _added_tokens(find: Find, settings: dict[str, Any], name: str) -> dict[int, Any]:
    from tokenizers import AddedToken

    special = {named_token(settings, role) for role in _ROLES}
    try:
        added = {
            int(id): AddedToken(token, normalized=False, special=token in special)
            for token, id in _json(find, ADDED_TOKENS).items()
        }
        for id, fields in settings.get("added_tokens_decoder", {}).items():
            added[int(id)] = AddedToken(**{key: value for key, value in fields.items() if key != "__type"})
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{name} lists its added tokens in an unknown form ({error}); download it again") from None
    return added


def _sentencepiece(path: Path, find: Find, settings: dict[str, Any], name: str, eod_token: str) -> Tokenizer:
    """The model itself where the files beside it ask for nothing more, else a tokenizer.json with what they ask for."""
    from megatron_ext.tokenizer import conversion

    adds_bos, adds_eos = settings.get("add_bos_token", True), settings.get("add_eos_token", False)
    plain = SentencePiece("Llama2Tokenizer" if adds_bos else "SentencePieceTokenizer", str(path))
    proto, added = conversion.read_proto(plain.files()[SENTENCEPIECE_FILE]), _added_tokens(find, settings, name)
    own_prefix, own_bos = proto.normalizer_spec.add_dummy_prefix, plain.own_bos()
    adds_prefix = own_prefix if settings.get("add_prefix_space") is None else settings["add_prefix_space"]
    own = {"bos_token": None if own_bos is None else plain.spelling(own_bos), "eos_token": plain.spelling(plain.eod)}
    ends = {role: named_token(settings, role) or token for role, token in own.items()}
    if ends == own and max(added, default=0) < plain.size and adds_prefix == own_prefix and not adds_eos:
        return SentencePiece(plain.kind, str(path), eod_token)
    model = conversion.converted(proto, adds_prefix)
    conversion.add_tokens(model, added, name)
    model.add_special_tokens([token for token in ends.values() if token])
    conversion.surround(model, ends["bos_token"] if adds_bos else None, ends["eos_token"] if adds_eos else None)
    # The class that the settings name would rebuild the tokenizer from files that are no longer beside it.
    settings = settings | ends | {"tokenizer_class": PLAIN_CLASS}
    return HuggingFace(model.to_str().encode(), settings, name, eod_token, path.parent)


def byte_level_bpe(vocab_file: str, merge_file: str) -> Any:
    """GPT-2's kind of tokenizer, from its two files."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    files = {"--vocab-file": vocab_file, "--merge-file": merge_file}
    if absent := [f"{flag} {path}: no such file" for flag, path in files.items() if not os.path.isfile(path)]:
        raise InputError(*absent)
    try:
        model = Tokenizer(models.BPE.from_file(vocab_file, merge_file))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"--vocab-file {vocab_file} and --merge-file {merge_file} are not GPT-2's: {error}") from None
    model.pre_tokenizer, model.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if model.token_to_id("<|endoftext|>") is not None:
        model.add_special_tokens(["<|endoftext|>"])
    return model
