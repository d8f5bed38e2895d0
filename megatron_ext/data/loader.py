"""Reads this rank's rows of each global batch, ahead of training."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from megatron_ext.config.data_flags import Data
from megatron_ext.data.sampler import Draw, Sampler
from megatron_ext.data.source import Mark

# In batches. A request to an object store can take as long as several small steps.
_MOST_AHEAD, _AHEAD_OF_A_STORE = 4, 16


@dataclass(frozen=True)
class Rows:
    """Samples, one to a row, with their document boundaries applied."""

    tokens: np.ndarray
    labels: np.ndarray
    positions: np.ndarray
    loss_mask: np.ndarray
    # Rises by one at each document's start, through all rows. None unless attention stays inside documents.
    documents: np.ndarray | None
    # True at each document's last token.
    ends: np.ndarray | None = None
    # 0 at padding, and 1 elsewhere. None where samples have no padding.
    filled: np.ndarray | None = None
    # For multi-token prediction. A last axis counts its layers, and in the latter two the next token comes first.
    later_tokens: np.ndarray | None = None
    all_labels: np.ndarray | None = None
    all_loss_masks: np.ndarray | None = None

    def attended_lengths(self) -> list[int]:
        """Of the runs of tokens that attention stays inside: documents, cut at each sample's end, or else samples."""
        if self.documents is None:
            return [self.tokens.shape[1]] * len(self.tokens)
        numbers = self.documents.ravel()
        return np.diff(numbers.searchsorted(np.arange(1, numbers[-1] + 2, dtype=numbers.dtype))).tolist()


def make_rows(samples: np.ndarray, eod: int, data: Data, marks: np.ndarray | None = None) -> Rows:
    tokens = np.ascontiguousarray(samples[:, :-1], np.int64)
    positions = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
    ends, loss_mask = samples[:, :-1] == eod, np.ones(tokens.shape, np.float32)
    filled = np.ones(tokens.shape, np.float32) if data.packs else None
    if marks is not None and marks.any():
        own, next_ones = marks[:, :-1], marks[:, 1:]
        ends = ends & (own & Mark.WITHIN_DOCUMENT == 0) | (next_ones & Mark.BEGINS_DOCUMENT > 0)
        loss_mask[next_ones & Mark.NO_LABEL > 0] = 0
        if filled is not None:  # a document's last token counts for nothing, wherever in a sample it falls
            filled[next_ones & (Mark.PADDING | Mark.BEGINS_DOCUMENT) > 0] = 0
    if data.reset_position_ids:
        positions -= np.maximum.accumulate(positions * _starts(ends), axis=1)
    if data.eod_mask_loss:
        loss_mask[ends] = 0
    documents = _starts(ends).cumsum(dtype=np.int32).reshape(tokens.shape) if data.reset_attention_mask else None
    return Rows(tokens, np.ascontiguousarray(samples[:, 1:], np.int64), positions, loss_mask, documents, ends, filled)


def _starts(ends: np.ndarray) -> np.ndarray:
    starts = np.ones_like(ends)
    starts[:, 1:] = ends[:, :-1]
    return starts


def looking_ahead(rows: Rows, depths: int) -> Rows:
    """At depth k, a place is given the token k further on, and has its label, if both lie within its own document."""

    def ahead(array: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(np.pad(array, ((0, 0), (0, depths))), depths + 1, axis=1).copy()

    labels, masks = ahead(rows.labels), ahead(rows.loss_mask)
    if rows.ends is not None:
        masks[..., 1:] *= ahead(rows.ends).cumsum(-1)[..., 1:] == 0
    return replace(rows, later_tokens=labels[..., :-1].copy(), all_labels=labels, all_loss_masks=masks)


def load(
    sampler: Sampler, sizes: Iterable[int], data: Data, dp_rank: int, dp: int, reads: bool = True
) -> Generator[tuple[Draw, Rows | None], None, None]:
    """One global batch for each of `sizes`. A rank that needs no tokens only keeps the position.

    Threads, not processes: a stop signal cannot kill them, and reading releases the interpreter's lock.
    """

    def read(draw: Draw) -> tuple[Draw, Rows | None]:
        if not reads:
            return draw, None
        share = len(draw.samples) // dp
        tokens, marks = sampler.samples(draw, slice(dp_rank * share, (dp_rank + 1) * share))
        return draw, make_rows(tokens, sampler.sources[0].eod, data, marks)

    if not (reads and data.num_workers):
        yield from map(read, map(sampler.draw, sizes))
        return
    threads = min(data.num_workers, _MOST_AHEAD)
    if any(source.is_remote for source in sampler.sources):
        threads = _AHEAD_OF_A_STORE
    in_turn, pool = ThreadPoolExecutor(1, "sampler"), ThreadPoolExecutor(threads, "loader")
    ahead: deque[Future[tuple[Draw, Rows | None]]] = deque()
    try:
        for size in sizes:
            ahead.append(pool.submit(lambda drawn: read(drawn.result()), in_turn.submit(sampler.draw, size)))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        for executor in (pool, in_turn):
            executor.shutdown(cancel_futures=True)
