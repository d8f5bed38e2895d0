"""Steps between a recurrent layer's matmuls and its scan, which keep only their inputs for the backward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_ext.runtime.device import is_gpu

# Uncompiled, a CPU takes this many tokens at a time, so that one step finds the last one's result in its cache.
_BLOCK = 128
_checkpoint = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def recomputed(
    function: Callable[..., Any], inputs: Sequence[Any], weights: Sequence[Tensor], axis: int = 0, lookback: int = 0
) -> Any:
    """`function(*inputs, *weights)`. Each token along `axis` may depend on `lookback` tokens before it.

    All inputs but the first may be None. With a `lookback`, the result is a sequence of tensors.
    """
    if torch.compiler.is_compiling() or is_gpu(inputs[0].device) or inputs[0].shape[axis] <= _BLOCK:
        return _checkpoint(function, *inputs, *weights)

    def after(before: Sequence[Any], own: Sequence[Any]) -> Any:
        pairs = zip(before, own, strict=True)
        joined = (
            x if x is None else torch.cat([b.narrow(axis, _BLOCK - lookback, lookback), x], axis) for b, x in pairs
        )
        return [y.narrow(axis, lookback, own[0].shape[axis]) for y in function(*joined, *weights)]

    blocks = list(zip(*(repeat(None) if x is None else x.split(_BLOCK, axis) for x in inputs), strict=False))
    results = [
        _checkpoint(after, blocks[number - 1], own) if number and lookback else _checkpoint(function, *own, *weights)
        for number, own in enumerate(blocks)
    ]
    if isinstance(results[0], Tensor):
        return torch.cat(results, axis)
    return [torch.cat(parts, axis) for parts in zip(*results, strict=True)]
