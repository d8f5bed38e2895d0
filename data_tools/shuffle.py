"""Shuffles documents in bounded memory, by sorting them on a hash of the seed and of each one's number.

The order therefore depends neither on how they are cut into batches, nor on any shuffle that they have had before.
"""

import shutil
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from data_tools.documents import Documents
from megatron_ext.common.seeds import derive_seed
from megatron_ext.data.order import mix
from megatron_ext.data.origins import RECORD

DEFAULT_SEED = 1234
# What is sorted in memory. More is first dealt into piles on the disk, by ranges of the hash.
_MOST_BYTES, _MOST_PILES = 2**23, 256
# Before some documents in a pile: the type of their tokens, the two counts, and whether they have a mask.
_PART = struct.Struct("<cQQ?")


def shuffled(batches: Iterable[Documents], size: int, seed: int, folder: Path) -> Iterator[Documents]:
    """`size` is about their bytes. It makes `folder` for the piles, and removes it."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        yield from _sorted(batches, size, np.uint64(derive_seed(seed, "documents")), range(2**64), folder / "pile")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _hashes(batch: Documents, key: np.uint64) -> np.ndarray:
    """No two numbers have the same."""
    return mix(batch.origins["number"] * np.uint64(0x9E3779B97F4A7C15) + key)


def _sorted(batches: Iterable[Documents], size: int, key: np.uint64, hashes: range, stem: Path) -> Iterator[Documents]:
    if size <= _MOST_BYTES or hashes.stop - hashes.start <= _MOST_PILES:
        if held := list(batches):
            whole = Documents.joined(held)
            held.clear()
            yield whole.pick(np.argsort(_hashes(whole, key), kind="stable"))
        return
    count = min(_MOST_PILES, 2 * -(-size // _MOST_BYTES))
    width, paths = -(-(hashes.stop - hashes.start) // count), [Path(f"{stem}-{number}") for number in range(count)]
    sizes, documents = [0] * count, [0] * count
    with ExitStack() as stack:
        piles = [stack.enter_context(open(path, "wb")) for path in paths]
        for batch in _at_least(_MOST_BYTES // 2, batches):
            numbers = (_hashes(batch, key) - np.uint64(hashes.start)) // np.uint64(width)
            for number, part in _parts(batch, numbers.astype(np.int64)):
                _put(part, piles[number])
                sizes[number] += part.bytes
                documents[number] += len(part.lengths)
    for number, path in enumerate(paths):
        own = range(hashes.start + number * width, hashes.start + (number + 1) * width)
        yield from _sorted(_pile(path), sizes[number] * (documents[number] > 1), key, own, path)


def _at_least(size: int, batches: Iterable[Documents]) -> Iterator[Documents]:
    held, total = [], 0
    for batch in batches:
        held.append(batch)
        if (total := total + batch.bytes) >= size:
            yield Documents.joined(held)
            held, total = [], 0
    if held:
        yield Documents.joined(held)


def _parts(batch: Documents, numbers: np.ndarray) -> Iterator[tuple[int, Documents]]:
    """The documents that have each number."""
    batch, counts = batch.pick(np.argsort(numbers, kind="stable")), np.bincount(numbers)
    edges = np.append(0, counts.cumsum())
    token_edges = np.append(0, batch.lengths.cumsum(dtype=np.int64))[edges]
    for number in np.flatnonzero(counts).tolist():
        own, tokens = slice(*edges[number : number + 2]), slice(*token_edges[number : number + 2])
        mask = None if batch.mask is None else batch.mask[tokens]
        yield number, Documents(batch.tokens[tokens], batch.lengths[own], batch.origins[own], mask)


def _put(part: Documents, pile: BinaryIO) -> None:
    pile.write(_PART.pack(part.tokens.dtype.char.encode(), len(part.tokens), len(part.lengths), part.mask is not None))
    pile.writelines(array.tobytes() for array in part if array is not None)


def _pile(path: Path) -> Iterator[Documents]:
    with open(path, "rb") as file:
        path.unlink()

        def read(kind: DTypeLike, count: int) -> np.ndarray:
            return np.frombuffer(file.read(count * np.dtype(kind).itemsize), kind)

        while header := file.read(_PART.size):
            kind, tokens, documents, has_mask = _PART.unpack(header)
            arrays = read(kind.decode(), tokens), read("<i4", documents), read(RECORD, documents)
            yield Documents(*arrays, read(np.uint8, tokens) if has_mask else None)
