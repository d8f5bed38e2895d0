"""Tokens as text for a person to read, in which no text looks like a special token."""

import json
from collections.abc import Sequence
from itertools import groupby

from megatron_ext.tokenizer.base import Tokenizer
from megatron_ext.tokenizer.hugging_face import HUGGING_FACE_FILE
from megatron_ext.tokenizer.sentence_piece import SENTENCEPIECE_FILE


class Display:
    """A special token stands between ⟦ and ⟧. Where the text itself has one of those, it is doubled."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._special = tokenizer, _special_ids(tokenizer)

    def __call__(self, ids: Sequence[int]) -> str:
        parts = []
        for is_marked, run in groupby(ids, lambda id: id in self._special or not 0 <= id < self._tokenizer.size):
            if is_marked:
                parts += [f"⟦{self._special.get(id, f'id {id}')}⟧" for id in run]
            else:
                parts.append(self._tokenizer.decode(list(run)).replace("⟦", "⟦⟦").replace("⟧", "⟧⟧"))
        return (" " if self._tokenizer.kind == "NullTokenizer" else "").join(parts)


def _special_ids(tokenizer: Tokenizer) -> dict[int, str]:
    """With their spellings."""
    files, ids = tokenizer.files(), [tokenizer.eod]
    if HUGGING_FACE_FILE in files:
        ids += [token["id"] for token in json.loads(files[HUGGING_FACE_FILE])["added_tokens"] if token["special"]]
    elif SENTENCEPIECE_FILE in files:
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_proto=files[SENTENCEPIECE_FILE])
        return {
            id: model.id_to_piece(id)
            for id in range(tokenizer.size)
            if id == tokenizer.eod or model.is_control(id) or model.is_unknown(id)
        }
    return {id: tokenizer.spelling(id) for id in ids}
