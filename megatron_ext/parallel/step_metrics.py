"""The sums and counts of a step's named terms, which stay on the device until the step's one all-reduce."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Tally:
    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._entries: dict[str, list[Tensor]] = {name: [] for name in names}
        self._device = device

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def add(self, name: str, total: Tensor, count: Tensor) -> None:
        self._entries[name] += [total.detach(), count]

    def clear(self) -> None:
        for entries in self._entries.values():
            entries.clear()

    def totals(self) -> list[Tensor]:
        """This rank's share of each term's sum and count."""
        return [
            torch.stack(entries or [torch.zeros((), device=self._device)] * 2).double().view(-1, 2).sum(0)
            for entries in self._entries.values()
        ]

    def means(self, totals: Sequence[float]) -> dict[str, float]:
        """From the sum of `totals` over all ranks."""
        pairs = zip(self._entries, totals[0::2], totals[1::2], strict=True)
        return {name: total / max(count, 1) for name, total, count in pairs}
