"""A `tokenizer.json` of Hugging Face's `tokenizers`."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import read_small
from megatron_ext.tokenizer.base import HUGGING_FACE_CONFIG, MOST_MEBIBYTES, Tokenizer
from megatron_ext.tokenizer.sentence_piece import SENTENCEPIECE_FILE
from megatron_ext.tokenizer.templates import read_templates, template_files

HUGGING_FACE_FILE = "tokenizer.json"
# This class of `transformers` takes tokenizer.json as it is; a model's own may rebuild it.
PLAIN_CLASS = "PreTrainedTokenizerFast"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# Code points that Unicode keeps out of all text.
NOT_TEXT = "\U0010fffe\U0010ffff\ufdd0"


def named_token(settings: dict[str, Any], key: str) -> str | None:
    """A token of tokenizer_config.json, where it is either text or an object."""
    value = settings.get(key)
    value = value.get("content") if isinstance(value, dict) else value
    return value if isinstance(value, str) else None


class HuggingFace(Tokenizer):
    kind = "HuggingFaceTokenizer"

    def __init__(
        self, definition: bytes, settings: dict, source: str, eod_token: str, folder: Path | None = None
    ) -> None:
        """From `folder` it keeps what an export needs: the chat templates, and a tokenizer.model."""
        import tokenizers

        try:
            self._model = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{source} is not a tokenizer.json ({error}); check it, or --tokenizer-type") from None
        self._vocab = self._model.get_vocab(with_added_tokens=True)
        end = eod_token or named_token(settings, "eos_token")
        end = end or next((name for name in _USUAL_ENDS if name in self._vocab), None)
        if end is None:
            raise InputError(f"{source} has no end-of-text token; name one with --eod-token")
        if end not in self._vocab:
            raise InputError(f"{source} has no token {end!r} to end documents with; name another with --eod-token")
        self.size, self.eod = max(self._vocab.values()) + 1, self._vocab[end]
        self._files, self._settings = {HUGGING_FACE_FILE: definition}, settings | {"eos_token": end}
        # A chat template means this one, whatever ends a document.
        self._own_end = named_token(settings, "eos_token") or end
        if folder:
            self.chat_templates = read_templates(folder)
            if (folder / SENTENCEPIECE_FILE).is_file():
                self._files[SENTENCEPIECE_FILE] = read_small("", folder / SENTENCEPIECE_FILE, MOST_MEBIBYTES)

    def keep(self, original: Tokenizer) -> "HuggingFace":
        """What an export needs of the tokenizer that this one was made from."""
        self.chat_templates = original.chat_templates
        self._files |= {name: content for name, content in original.files().items() if name == SENTENCEPIECE_FILE}
        return self

    def special_tokens(self) -> list[str]:
        added = self._model.get_added_tokens_decoder()
        return [token.content for id, token in added.items() if token.special or id == self.eod]

    def hidden_name(self, token: str) -> str:
        return f"{NOT_TEXT}{self._vocab[token]}{NOT_TEXT}"

    def hiding(self, special: Collection[str]) -> Any:
        """The library's tokenizer, with other names for these added tokens, so that no text spells one.

        The library's own switch only keeps them from being cut out first. Unigram then finds them in its vocabulary.
        """
        import tokenizers

        content = json.loads(self._model.to_str())
        model, added = content["model"], content["added_tokens"]
        hidden = {name: self.hidden_name(name) for name in special}
        for token in added:
            token["content"] = hidden.get(token["content"], token["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {hidden.get(piece, piece): id for piece, id in model["vocab"].items()}
        else:
            model["vocab"] = [(hidden.get(piece, piece), score) for piece, score in model["vocab"]]
        if model.get("unk_token") in hidden:
            model["unk_token"] = hidden[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if hidden.keys().isdisjoint((*pair, "".join(pair)))]
        return tokenizers.Tokenizer.from_str(json.dumps(content | {"truncation": None, "padding": None}))

    @cached_property
    def _encoder(self) -> Any:
        encoder = self.hiding(self.special_tokens())
        encoder.encode_special_tokens = True
        return encoder

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encoder.encode_batch_fast(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids), skip_special_tokens=False)

    def _pieces(self) -> list[str]:
        return sorted(self._vocab, key=lambda piece: (self._vocab[piece], piece))

    def spelling(self, id: int) -> str:
        return self._model.id_to_token(id) or ""

    def spellings(self) -> list[str]:
        return list(map(self.spelling, range(self.size)))

    def find(self, spelling: str) -> int | None:
        return self._vocab.get(spelling)

    def named_tokens(self) -> dict[str, str]:
        """By their roles, such as `eos_token`."""
        named = {key: named_token(self._settings, key) for key in self._settings if key.endswith("_token")}
        return {key: token for key, token in named.items() if token} | {"eos_token": self._own_end}

    def with_special_tokens(self, spellings: Sequence[str], eod_token: str) -> "HuggingFace":
        import tokenizers

        model = tokenizers.Tokenizer.from_buffer(self._files[HUGGING_FACE_FILE])
        model.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in spellings])
        grown = HuggingFace(model.to_str().encode(), self._settings, "--tokenizer-special-tokens", eod_token)
        grown._own_end = self._own_end
        return grown.keep(self)

    def own_bos(self) -> int | None:
        return self._vocab.get(named_token(self._settings, "bos_token") or "")

    def added_tokens(self) -> set[int]:
        return set(self._model.get_added_tokens_decoder())

    def files(self) -> dict[str, bytes]:
        settings = {HUGGING_FACE_CONFIG: json.dumps(self._settings).encode()}
        return self._files | settings | template_files(self.chat_templates)
