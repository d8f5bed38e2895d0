"""A source of samples: a range of a token file's documents, or mock tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron_ext.common.errors import InputError
from megatron_ext.common.seeds import derive_seed
from megatron_ext.data import order
from megatron_ext.data.blocks import Span
from megatron_ext.data.token_file import BEGINS_CHAT, LEARNED, TokenFile

MOCK_TOKENS = 2**50


class Mark:
    """What a token of a sample may be, as bits. One of plain text has none."""

    NO_LABEL = 1
    BEGINS_DOCUMENT = 2
    # If it is the end token, it ends nothing: in a chat, that token may close every turn.
    WITHIN_DOCUMENT = 4
    PADDING = 8


class Samples(NamedTuple):
    """Both have a row of `seq_length + 1` for each sample."""

    tokens: np.ndarray
    marks: np.ndarray


class Fit(NamedTuple):
    """Of a source's first documents: their number, those that exceed a sample, and the longest one's tokens."""

    documents: int
    too_long: int
    longest: int


_MEASURED_DOCUMENTS = 2**20
_FIRST = Mark.BEGINS_DOCUMENT | Mark.NO_LABEL
_PADDING = Mark.PADDING | Mark.NO_LABEL | Mark.WITHIN_DOCUMENT


@dataclass(frozen=True)
class Source:
    # Names the content, not the path. It keys the order, and the position in a checkpoint.
    identity: str
    file: TokenFile | None
    first_token: int
    tokens: int
    weight: int
    seq_length: int
    vocab: int
    eod: int
    # The run's --sft and --pack-documents.
    sft: bool = False
    pack_documents: bool = False
    # The file's documents that --exclude-documents names, in their order there.
    excluded: tuple[Span, ...] = ()

    @property
    def name(self) -> str:
        return self.file.prefix if self.file else "mock data"

    @property
    def is_remote(self) -> bool:
        return bool(self.file and self.file.is_remote)

    @property
    def samples_per_epoch(self) -> int:
        """As plain text is cut. A packed source has 1 at least, and `packing` knows how many."""
        return max(self.is_packed, order.samples_per_epoch(self.tokens, self.seq_length))

    @property
    def holds_chats(self) -> bool:
        """That are read as chats."""
        return self.sft and bool(self.file and self.file.chats)

    @property
    def is_packed(self) -> bool:
        return bool(self.file) and (self.holds_chats or self.pack_documents)

    @property
    def cursor_name(self) -> str:
        """Chats that a run has packed as plain text are read from their start as chats, and the other way round."""
        return f"{self.identity} as chats" if self.holds_chats else self.identity

    @cached_property
    def sequences(self) -> range:
        assert self.file
        return range(self.file.sequence_at(self.first_token), self.file.sequence_at(self.first_token + self.tokens))

    @cached_property
    def fit(self) -> Fit:
        assert self.file
        lengths = self.file.lengths(self.sequences.start, min(len(self.sequences), _MEASURED_DOCUMENTS))
        return Fit(len(lengths), int((lengths > self.seq_length + 1).sum()), int(lengths.max(initial=0)))

    def key(self, seed: int) -> int:
        return derive_seed(seed, self.identity)

    def windows(self, samples: np.ndarray, seed: int) -> list[list[Span]]:
        """The numbered samples in the order of `order.py`."""
        starts = order.window_starts(samples, self.tokens, self.seq_length, self.key(seed)).tolist()
        first, width = self.first_token, self.seq_length + 1
        return [
            [(first + start, width)]
            if start + width <= self.tokens
            else [(first + start, self.tokens - start), (first, start + width - self.tokens)]
            for start in starts
        ]

    def read(self, samples: Sequence[Sequence[Span]], by_blocks: bool) -> Samples:
        """What a sample's spans do not fill is padding. In the order by samples, two spans are one text."""
        assert self.file
        spans, width = [span for sample in samples for span in sample], self.seq_length + 1
        tokens = self.file.read(spans, reads_on=by_blocks)
        check_ids(self.file, tokens, self.vocab)
        marks = np.zeros(len(tokens), np.uint8)
        if self.file.chats:
            stored = self.file.read_mask(spans, reads_on=by_blocks)
            marks[:] = Mark.WITHIN_DOCUMENT + Mark.BEGINS_DOCUMENT * (stored & BEGINS_CHAT > 0)
            marks += np.uint8(Mark.NO_LABEL * self.sft) * (stored & LEARNED == 0)
        if (by_blocks or self.is_packed) and len(spans) > len(samples):
            marks[np.cumsum([count for _, count in spans[:-1]])] |= _FIRST
        if self.excluded:
            tokens = self._without_excluded(tokens, marks, spans)
        if len(tokens) == len(samples) * width:
            return Samples(tokens.reshape(-1, width), marks.reshape(-1, width))
        filled = np.array([sum(count for _, count in sample) for sample in samples])
        padded, is_filled = self._padding(filled)
        padded.tokens[is_filled], padded.marks[is_filled] = tokens, marks
        return padded

    def excluded_within(self, span: Span) -> list[Span]:
        """Whole documents, of which `span` has a part."""
        start, count = span
        low, high = (bisect_left(self.excluded, (token, 0)) for token in (start, start + count))
        return [(first, length) for first, length in self.excluded[max(0, low - 1) : high] if first + length > start]

    def _without_excluded(self, tokens: np.ndarray, marks: np.ndarray, spans: list[Span]) -> np.ndarray:
        """Such a document keeps its place, as end tokens that are no labels. So no later one attends to its text."""
        tokens, place = tokens.astype(np.int32), 0
        for start, count in spans:
            for first, length in self.excluded_within((start, count)):
                low, high = max(first, start), min(first + length, start + count)
                own = slice(place + low - start, place + high - start)
                tokens[own] = self.eod
                marks[own] |= Mark.NO_LABEL | Mark.PADDING
                marks[own][: first + length - 1 - low] |= Mark.WITHIN_DOCUMENT
            place += count
        return tokens

    def _padding(self, filled: np.ndarray) -> tuple[Samples, np.ndarray]:
        """It is a document of its own. Its tokens vary, since equal ones would all go to the same experts."""
        places = np.arange(self.seq_length + 1)
        marks = np.where(places == filled[:, None], _PADDING | _FIRST, _PADDING).astype(np.uint8)
        return Samples(np.tile(places % self.vocab, (len(filled), 1)), marks), places < filled[:, None]

    def mock(self, samples: np.ndarray, seed: int) -> Samples:
        """Low ids are the most frequent, which gives a model something to learn. One token in 32 ends a document.

        Under --sft half of the tokens are no labels. Packed samples are up to half padding.
        """
        width = self.seq_length + 1
        bits = order.mix((samples[:, None] * width + np.arange(width)).astype(np.uint64) + np.uint64(self.key(seed)))
        uniform = (bits >> np.uint64(40)) / 2**24
        tokens = np.where(bits & np.uint64(31), (uniform * uniform * self.vocab).astype(np.int64), self.eod)
        marks = (bits >> np.uint64(8) & np.uint64(self.sft)).astype(np.uint8) * np.uint8(Mark.NO_LABEL)
        if not (self.sft or self.pack_documents):
            return Samples(tokens, marks)
        padded, is_filled = self._padding(width - (uniform[:, 0] * width / 2).astype(np.int64))
        return Samples(np.where(is_filled, tokens, padded.tokens), np.where(is_filled, marks, padded.marks))


def check_ids(file: TokenFile, tokens: np.ndarray, vocab: int) -> None:
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < vocab:
        worst = int(tokens.min() if tokens.min() < 0 else tokens.max())
        fix = f", or --vocab-size {worst + 1} or more" if worst > 0 else ""
        raise InputError(
            f"{file.bin} holds token id {worst}, beyond the vocabulary of {vocab}; give the tokenizer that made it{fix}"
        )
