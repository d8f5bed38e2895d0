"""Any of our tokenizers as files that `transformers.AutoTokenizer` opens, in its releases 4.57 and 5."""

import json
from pathlib import Path
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.data.token_file import Chats
from megatron_ext.hf import assets
from megatron_ext.tokenizer import (
    HUGGING_FACE_CONFIG,
    HUGGING_FACE_FILE,
    SENTENCEPIECE_FILE,
    SentencePiece,
    Tokenizer,
    conversion,
)
from megatron_ext.tokenizer.folder import SPECIAL_TOKENS
from megatron_ext.tokenizer.hugging_face import PLAIN_CLASS, named_token
from megatron_ext.tokenizer.templates import DEFAULT, read_templates, template_files

# In tokenizer.json. Qwen3.5's tokenizer has Qwen2's class in its settings, but keeps a letter and its marks together.
_QWEN3_5_WORDS = rb"[\\p{L}\\p{M}]+|\\p{N}|"


def unfit_families(tokenizer: Tokenizer) -> list[str]:
    """transformers rebuilds the tokenizer of each of these in one Qwen's way, whatever its files say."""
    if not (own := tokenizer.files()):
        return []
    is_qwen3_5 = _QWEN3_5_WORDS in own.get(HUGGING_FACE_FILE, b"")
    is_qwen2 = b"Qwen2Tokenizer" in own.get(HUGGING_FACE_CONFIG, b"") and not is_qwen3_5
    return ["qwen2"] * (not is_qwen2) + ["qwen3_5_moe_text"] * (not is_qwen3_5)


def exported_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The tokenizer's own files, with a tokenizer.json and its settings if it has none."""
    return (conversion.as_hugging_face(tokenizer) if isinstance(tokenizer, SentencePiece) else tokenizer).files()


def imported_settings(imported: Path) -> dict[str, Any]:
    def spelled(token: Any) -> Any:
        """tokenizer_config.json does not take the other file's objects."""
        if isinstance(token, list):
            return list(map(spelled, token))
        return token.get("content") if isinstance(token, dict) else token

    special = {role: spelled(token) for role, token in assets.settings(imported, SPECIAL_TOKENS).items()}
    return special | assets.settings(imported, HUGGING_FACE_CONFIG)


def model_files(
    tokenizer: Tokenizer, imported: Path, length: int, has_chosen_end: bool, chats: Chats | None = None
) -> dict[str, bytes]:
    """All the tokenizer's files for a model of this context length. `has_chosen_end` is for --eod-token."""
    if not (own := exported_files(tokenizer)):
        return {}
    original, first_templates = imported_settings(imported), read_templates(imported)
    settings = original | json.loads(own[HUGGING_FACE_CONFIG])
    templates = tokenizer.chat_templates or first_templates
    ends_turns_with_it = templates == first_templates and any("eos_token" in text for text in templates.values())
    if has_chosen_end and ends_turns_with_it and original.get("eos_token"):
        # Another would change the format of a chat. Generation stops at both.
        settings["eos_token"] = original["eos_token"]
    if chats:
        templates = templates if templates.get(DEFAULT) == chats.template else {DEFAULT: chats.template}
        # llama.cpp stops at this token alone. A template that writes it must find what it found for the training.
        settings["eos_token"] = (
            chats.eos_token if "eos_token" in chats.template else tokenizer.spelling(chats.turn_ends[0])
        )
    if templates:
        named = [{"name": name, "template": text} for name, text in templates.items()]
        settings["chat_template"] = templates[DEFAULT] if list(templates) == [DEFAULT] else named
    # Beside a tokenizer.model, llama.cpp's converter finds the added tokens only here.
    added = json.loads(own[HUGGING_FACE_FILE])["added_tokens"]
    settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
    if _QWEN3_5_WORDS in own[HUGGING_FACE_FILE]:
        settings["tokenizer_class"] = PLAIN_CLASS
    settings |= _ends_added(tokenizer, settings) | {"model_max_length": length}
    files = template_files(templates) | {HUGGING_FACE_FILE: own[HUGGING_FACE_FILE]}
    files[HUGGING_FACE_CONFIG] = json.dumps(_for_both_releases(settings), indent=2).encode()
    sentencepiece = sentencepiece_model(tokenizer, imported)
    return files | ({SENTENCEPIECE_FILE: sentencepiece} if sentencepiece else {})


def sentencepiece_model(tokenizer: Tokenizer, imported: Path | None) -> bytes | None:
    """The tokenizer.model that this tokenizer is, or has added tokens to. llama.cpp needs its scores."""
    own = tokenizer.files().get(SENTENCEPIECE_FILE)
    if isinstance(tokenizer, SentencePiece) or not tokenizer.files():
        return own
    first = assets.read(imported, [SENTENCEPIECE_FILE]).get(SENTENCEPIECE_FILE) if imported else None
    return next((content for content in (own, first) if content and _is_base_of(content, tokenizer)), None)


def _is_base_of(content: bytes, tokenizer: Tokenizer) -> bool:
    try:
        pieces = [piece.piece for piece in conversion.read_proto(content).pieces]
    except InputError:  # the name is also that of tiktoken's files
        return False
    added = tokenizer.added_tokens()
    return all(id in added or [piece] == pieces[id : id + 1] for id, piece in enumerate(tokenizer.spellings()))


def _ends_added(tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, bool]:
    """Where these are not said, llama.cpp goes by the kind of tokenizer."""
    (ids,) = tokenizer.encode([""])
    first, last = (tokenizer.find(named_token(settings, role) or "") for role in ("bos_token", "eos_token"))
    adds_bos = ids[:1] == [first]
    rest = ids[adds_bos:]
    return {"add_bos_token": adds_bos, "add_eos_token": bool(rest)} if rest in ([], [last]) else {}


def _for_both_releases(settings: dict[str, Any]) -> dict[str, Any]:
    # `auto_map` names the code of a class, which is not exported.
    if settings.pop("auto_map", None) or settings.get("tokenizer_class") in (None, "TokenizersBackend", PLAIN_CLASS):
        # By default that class also gives token_type_ids, which `generate` refuses.
        settings = {"model_input_names": ["input_ids", "attention_mask"]} | settings | {"tokenizer_class": PLAIN_CLASS}
    if isinstance(settings.get("extra_special_tokens"), list):
        tokens = [*(settings.get("additional_special_tokens") or []), *settings.pop("extra_special_tokens")]
        settings["additional_special_tokens"] = tokens
    return settings
