"""Tokenizers, behind one interface. Text that spells a special token stays text."""

from megatron_ext.tokenizer.base import HUGGING_FACE_CONFIG, NullTokenizer, Tokenizer
from megatron_ext.tokenizer.hub import read_json_object
from megatron_ext.tokenizer.hugging_face import HUGGING_FACE_FILE
from megatron_ext.tokenizer.loading import load_tokenizer, stored_flags
from megatron_ext.tokenizer.sentence_piece import SENTENCEPIECE_FILE, SentencePiece

__all__ = [
    "HUGGING_FACE_CONFIG",
    "HUGGING_FACE_FILE",
    "SENTENCEPIECE_FILE",
    "NullTokenizer",
    "SentencePiece",
    "Tokenizer",
    "load_tokenizer",
    "read_json_object",
    "stored_flags",
]
