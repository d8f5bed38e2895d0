"""What the modules of the recurrent mixers share. Their tensors are [samples, tokens, groups or heads, ...]."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.architecture.mixers.recurrent import Recurrent
from megatron_ext.backends.interface import Backend
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.mixers.recomputed import recomputed
from megatron_ext.nn.part import PartModule


def _earlier(x: Tensor, by: int) -> Tensor:
    """What lies so many tokens before each token, and zeros where the sample has none."""
    return F.pad(x, (0, 0) * (x.dim() - 2) + (by, -by)) if by < x.shape[1] else torch.zeros_like(x)


def convolved(x: Tensor, taps: Tensor, documents: Tensor | None) -> Tensor:
    """Each channel by itself, within each document, in fp32. `taps` is [groups, channels, taps], the latest last."""
    x, (own, *others) = x.float(), taps.float().movedim(-1, 0).contiguous().unbind()[::-1]
    total = x * own
    for by, tap in enumerate(others, 1):
        earlier = _earlier(x, by)
        if documents is not None:
            earlier = earlier * (_earlier(documents, by) == documents)[..., None, None]
        total = torch.addcmul(total, earlier, tap)
    return total


def log_decays(steps: Tensor, log_rates: Tensor, documents: Tensor | None) -> Tensor:
    """From [samples, tokens, groups, a group's heads], for `scan`. Nothing outlasts a document."""
    log_decay = (steps * -log_rates.float().exp()).flatten(2)
    if documents is None:
        return log_decay
    return log_decay.masked_fill((_earlier(documents, 1) != documents)[..., None], -torch.inf)


def rms_normed(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


class RecurrentModule(PartModule, ABC):
    in_proj: nn.Module
    out_proj: nn.Module
    conv1d: Any
    out_norm: Any
    dt_bias: Tensor
    A_log: Tensor

    def __init__(
        self, part: Recurrent, backend: Backend, for_scan: Callable[..., Any], gated_norm: Callable[..., Tensor]
    ) -> None:
        """Both functions first take the part.

        `for_scan` then takes the inputs, the documents and weights, and gives the tensors that `scan` takes.
        `gated_norm` takes the scan's output, the gates and the gain.
        """
        super().__init__(part, backend)
        self.part, self.backend, self.groups = part, backend, part.groups // backend.config.parallel.tp
        self._for_scan, self.gated_norm = (partial(backend.fused(one), part) for one in (for_scan, gated_norm))
        self.selective = backend.config.recomputes_selectively

    @abstractmethod
    def mixing_weights(self) -> list[Tensor]:
        """Those that `mix` takes. The rows of each run group by group."""

    @abstractmethod
    def mix(self, documents: Tensor | None, inputs: Tensor, *weights: Tensor) -> Tensor:
        """Whole samples of some of the groups, to [samples, tokens, groups, a group's heads, channels]."""

    def for_scan(self, documents: Tensor | None, inputs: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        return recomputed(self._for_scan, [inputs, documents], weights, axis=1, lookback=self.part.taps)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        *rows, gate_rows = self.part.group_rows
        inputs, gates = self.in_proj(hidden).unflatten(2, (self.groups, -1)).split([sum(rows), gate_rows], dim=3)
        weights = [weight.unflatten(0, (self.groups, -1)) for weight in self.mixing_weights()]
        mixed = context.over_samples(partial(self.mix, context.documents), inputs, weights=weights)
        if self.selective and self.training:
            return self.backend.recomputing(self.gated_norm, self.out_proj, mixed, gates, self.out_norm.weight)
        return self.out_proj(recomputed(self.gated_norm, [mixed, gates], [self.out_norm.weight]))
