"""Reads this rank's rows of each global batch, ahead of training."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from megatron_ext.config.schema import Data
from megatron_ext.data.sampler import Draw, Sampler

_MOST_AHEAD = 4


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


def make_rows(samples: np.ndarray, eod: int, data: Data) -> Rows:
    tokens = np.ascontiguousarray(samples[:, :-1])
    positions = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
    ends = tokens == eod
    starts = np.ones_like(ends)
    starts[:, 1:] = ends[:, :-1]
    if data.reset_position_ids:
        positions -= np.maximum.accumulate(positions * starts, axis=1)
    loss_mask = (~ends if data.eod_mask_loss else np.ones_like(ends)).astype(np.float32)
    documents = starts.cumsum(dtype=np.int32).reshape(tokens.shape) if data.reset_attention_mask else None
    return Rows(tokens, np.ascontiguousarray(samples[:, 1:]), positions, loss_mask, documents, ends)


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
        samples = sampler.read(draw, slice(dp_rank * share, (dp_rank + 1) * share))
        return draw, make_rows(samples, sampler.sources[0].eod, data)

    draws = map(sampler.draw, sizes)
    if not (reads and data.num_workers):
        yield from map(read, draws)
        return
    threads = min(data.num_workers, _MOST_AHEAD)
    with ThreadPoolExecutor(threads, "loader") as pool:
        ahead: deque[Future[tuple[Draw, Rows | None]]] = deque()
        for draw in draws:
            ahead.append(pool.submit(read, draw))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
