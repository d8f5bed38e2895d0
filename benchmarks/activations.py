"""Measures what autograd keeps for the backward pass."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class _Kept:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def peak_saved_bytes(step: Callable[[], Any], modules: list[nn.Module]) -> int:
    """The most storage, weights aside, that is saved at once during `step`, over all microbatches in flight."""
    holders: Counter[int] = Counter()
    sizes: dict[int, int] = {}
    weights: set[int] = set()
    peak = 0

    def release(address: int) -> None:
        holders[address] -= 1
        if not holders[address]:
            del sizes[address]

    def pack(tensor: Tensor) -> _Kept:
        nonlocal peak
        kept, storage = _Kept(tensor.detach()), tensor.untyped_storage()
        if (address := storage.data_ptr()) not in weights:
            holders[address] += 1
            sizes[address] = storage.nbytes()
            weakref.finalize(kept, release, address)
            peak = max(peak, sum(sizes.values()))
        return kept

    def note_weights(module: nn.Module, inputs: Any) -> None:
        # Anew for each unit: under ZeRO-3 its weights have just been given storage, and the last one's is free.
        weights.clear()
        weights.update(p.untyped_storage().data_ptr() for p in module.parameters() if type(p) is nn.Parameter)

    handles = [module.register_forward_pre_hook(note_weights) for module in modules]
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept.tensor):
        step()
    for handle in handles:
        handle.remove()
    return peak
