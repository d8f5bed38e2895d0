"""The order by samples: a pure function of a key and the sample's number, with no index to build."""

import numpy as np

from megatron_ext.common.seeds import derive_seed

_ROUNDS = 6


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble 64-bit integers, with SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permute(indices: np.ndarray, size: int, key: int) -> np.ndarray:
    """A keyed permutation of range(size).

    A Feistel network permutes the next power of four; results beyond `size` go through it again. An affine map
    would be cheaper, but would fill each batch with evenly spaced samples.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    keys = mix(np.uint64(key) + np.arange(_ROUNDS, dtype=np.uint64))
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low_bits
        for round_key in keys:
            left, right = right, left ^ (mix(right + round_key) & low_bits)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def samples_per_epoch(tokens: int, seq_length: int) -> int:
    """A sample is `seq_length + 1` tokens, and shares its last with the next one's first."""
    return max(0, tokens - 1) // seq_length


def window_starts(samples: np.ndarray, tokens: int, seq_length: int, key: int) -> np.ndarray:
    """Where each sample starts, among `tokens` tokens. A window that passes the end goes on at the beginning."""
    count = samples_per_epoch(tokens, seq_length)
    epochs, places = np.divmod(samples, count)
    starts = np.empty_like(samples)
    for epoch in map(int, np.unique(epochs)):
        chosen = epochs == epoch
        starts[chosen] = permute(places[chosen], count, derive_seed(key, epoch)) * seq_length
        starts[chosen] += shift(epoch, seq_length, key)
    return starts % tokens


def shift(epoch: int, seq_length: int, key: int) -> int:
    """Later epochs cut the text elsewhere, each at an offset of its own until all offsets are used."""
    if epoch == 0 or seq_length == 1:
        return 0
    turn = np.array([(epoch - 1) % (seq_length - 1)])
    return 1 + int(permute(turn, seq_length - 1, derive_seed(key, "shift"))[0])
