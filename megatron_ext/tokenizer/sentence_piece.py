"""A SentencePiece model."""

from collections.abc import Sequence
from pathlib import Path

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import read_small
from megatron_ext.tokenizer.base import MOST_MEBIBYTES, Tokenizer
from megatron_ext.tokenizer.templates import read_templates, template_files

SENTENCEPIECE_FILE = "tokenizer.model"
SPACE_MARK = "\u2581"


class SentencePiece(Tokenizer):
    def __init__(self, kind: str, path: str, eod_token: str = "") -> None:
        import sentencepiece

        self.kind, self._proto = kind, read_small("--tokenizer-model", path, MOST_MEBIBYTES)
        try:
            self._model = sentencepiece.SentencePieceProcessor()
            self._model.load_from_serialized_proto(self._proto)
        except RuntimeError:
            raise InputError(
                f"--tokenizer-model {path} is not a SentencePiece model; check it, or --tokenizer-type"
            ) from None
        self.size, self.eod = self._model.get_piece_size(), self._model.eos_id()
        if eod_token:
            self.eod = self.id_of("--eod-token", eod_token)
        elif self.eod < 0:
            raise InputError(f"--tokenizer-model {path} has no end-of-sentence piece; name one with --eod-token")
        if Path(path).name == SENTENCEPIECE_FILE:  # as in a model's folder
            self.chat_templates = read_templates(Path(path).parent)
        self.bos = self._model.bos_id() if kind == "Llama2Tokenizer" else -1
        # SentencePiece writes a space as U+2581, and so would read that character back as a space.
        mark = [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        adds_prefix = self._model.encode("a", out_type=str)[0].startswith(SPACE_MARK)
        self._mark = mark if all(map(self._model.is_byte, mark)) and not adds_prefix else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._model.encode(list(texts), add_bos=self.bos >= 0, num_threads=1)
        for index, text in enumerate(texts):
            if self._mark and SPACE_MARK in text:
                ids = [id for part in text.split(SPACE_MARK) for id in self._mark + self._model.encode(part)]
                encoded[index] = [self.bos] * (self.bos >= 0) + ids[len(self._mark) :]
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([id for id in ids if id < self.size])

    def _pieces(self) -> list[str]:
        return self._model.id_to_piece(list(range(self.size)))

    def own_bos(self) -> int | None:
        return self._model.bos_id() if self._model.bos_id() >= 0 else None

    def files(self) -> dict[str, bytes]:
        return {SENTENCEPIECE_FILE: self._proto} | template_files(self.chat_templates)
