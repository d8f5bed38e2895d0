"""What a worker of `preprocess` does: from a batch of lines to documents of tokens."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from data_tools import corpus
from data_tools.chats.encoding import ChatEncoder
from data_tools.chats.messages import Chat
from data_tools.documents import Documents, origins_of
from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.data.token_file import BEGINS_CHAT, token_type
from megatron_ext.tokenizer import load_tokenizer
from megatron_ext.tokenizer.loading import as_hugging_face

tokenizer_of = cache(load_tokenizer)


@dataclass(frozen=True)
class Task:
    reading: corpus.Reading
    tokenizer: schema.TokenizerFlags
    append_eod: bool
    prepend_bos: bool
    # Its spelling, where it is not the tokenizer's own.
    bos_token: str
    parse_special_tokens: bool
    # For a chat template: its own options, as JSON, and the date that it may ask for.
    template_options: str
    today: date
    # Of the shuffle, if there is to be one.
    seed: int | None

    @property
    def text_unit(self) -> str:
        """As journals and parts record it. It is left out only where no file is plain text."""
        return self.reading.text_unit or "line"


@dataclass(frozen=True)
class Encoded:
    path: str
    # For each key: the documents, and the number of empty texts.
    columns: list[tuple[Documents, int]]
    bad_lines: list[str]
    remarks: Counter[str]
    bytes_read: int


@cache
def bos_of(task: Task) -> int | None:
    tokenizer = tokenizer_of(task.tokenizer)
    if not task.prepend_bos:
        return None
    bos = tokenizer.id_of("--bos-token", task.bos_token) if task.bos_token else tokenizer.own_bos()
    if bos is None:
        raise InputError(f"--prepend-bos: {tokenizer.describe()} has no start token; name one with --bos-token")
    return bos


@cache
def frame_of(task: Task) -> tuple[list[int], list[int]]:
    """The tokens to put before and after a document. A start token that the tokenizer adds by itself is not doubled."""
    tokenizer, bos = tokenizer_of(task.tokenizer), bos_of(task)
    (own,) = tokenizer.encode([""])
    (sample,) = tokenizer.encode(["0"]) if own else [[]]
    return [bos] if bos is not None and sample[:1] != [bos] else [], [tokenizer.eod] if task.append_eod else []


@cache
def chat_encoder(task: Task) -> ChatEncoder:
    options, flags = json.loads(task.template_options or "{}"), task.tokenizer
    return ChatEncoder(tokenizer_of(flags), flags.chat_template, options, task.today, task.parse_special_tokens)


@cache
def text_encoder(task: Task) -> Callable[[Sequence[str]], list[list[int]]]:
    tokenizer = tokenizer_of(task.tokenizer)
    if not task.parse_special_tokens:
        return tokenizer.encode
    model = as_hugging_face(tokenizer, "--parse-special-tokens").hiding(())
    # What is put before every document, by the tokenizer or by --prepend-bos, a formatted one may have already.
    put, own = frame_of(task)[0], [tokenizer.own_bos()] * 2

    def encode(texts: Sequence[str]) -> list[list[int]]:
        encoded = (encoding.ids for encoding in model.encode_batch_fast(list(texts)))
        return [ids[1:] if ids[:1] == put or ids[:2] == own else ids for ids in encoded]

    return encode


def mixture(place: str, key: str) -> InputError:
    return InputError(f"{place}: {key!r} holds both chats and plain text; preprocess them apart, and blend the files")


def encode(task: Task, file: int, batch: corpus.RawBatch) -> Encoded:
    """`file` is the number of the batch's file."""
    tokenizer, remarks = tokenizer_of(task.tokenizer), Counter[str]()

    def prepare(texts: list[str | Chat]) -> list[Any]:
        """What can fail on one line alone."""
        if tokenizer.kind == "NullTokenizer":
            tokenizer.encode([text for text in texts if isinstance(text, str)])
        return [text if isinstance(text, str) else chat_encoder(task).encode(text, remarks) for text in texts]

    rows, bad_lines = corpus.rows(batch, task.reading, prepare)
    columns = []
    for index, key in enumerate(task.reading.keys):
        values = {line: row[index] for line, row in rows.items() if row[index]}
        firsts = {isinstance(value, str): line for line, value in reversed(values.items())}
        if len(firsts) > 1:
            raise mixture(f"{batch.path}:{max(firsts.values())}", key)
        documents = (_chats if False in firsts else _texts)(task, file, values)
        columns.append((documents, len(rows) - len(documents.lengths)))
    return Encoded(batch.path, columns, bad_lines, remarks, batch.bytes_read)


def _texts(task: Task, file: int, texts: dict[int, str]) -> Documents:
    tokenizer, (first, last) = tokenizer_of(task.tokenizer), frame_of(task)
    encoded = zip(texts, text_encoder(task)(list(texts.values())), strict=True)
    documents = {line: first + ids + last * (ids[-1] != tokenizer.eod) for line, ids in encoded if ids}
    lengths = np.fromiter(map(len, documents.values()), "<i4", len(documents))
    tokens = np.fromiter(chain.from_iterable(documents.values()), token_type(tokenizer.size), int(lengths.sum()))
    return Documents(tokens, lengths, origins_of(file, list(documents)))


def _chats(task: Task, file: int, chats: dict[int, tuple[np.ndarray, np.ndarray]]) -> Documents:
    """They have no end token but the template's own."""
    pairs, bos = list(chats.values()), bos_of(task)
    for number, (ids, mask) in enumerate(pairs):
        if bos is not None and ids[0] != bos:
            pairs[number] = np.insert(ids, 0, bos), np.insert(mask[1:], 0, [BEGINS_CHAT, 0])
    tokens, mask = map(np.concatenate, zip(*pairs, strict=True))
    lengths = np.array([len(ids) for ids, _ in pairs], "<i4")
    return Documents(
        tokens.astype(token_type(tokenizer_of(task.tokenizer).size)), lengths, origins_of(file, [*chats]), mask
    )
