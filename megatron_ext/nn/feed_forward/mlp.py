"""The module of the dense feed-forward part."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.architecture import MLP
from megatron_ext.architecture.feed_forward.activations import Activation
from megatron_ext.backends.interface import Backend
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.part import PartModule


def activate(activation: Activation, wide: Tensor) -> Tensor:
    if not activation.gated:
        return activation.function(F, wide)
    gate, up = wide.chunk(2, dim=-1)
    if limit := activation.clamp:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return activation.function(F, gate) * (up + activation.offset if activation.offset else up)


class MLPModule(PartModule):
    linear_fc1: nn.Module
    linear_fc2: nn.Module

    def __init__(self, part: MLP, backend: Backend) -> None:
        super().__init__(part, backend)
        self.activate = partial(backend.fused(activate), part.activation)
        self.backend, self.selective = backend, backend.config.recomputes_selectively

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        wide = self.linear_fc1(hidden)
        if self.selective and self.training:
            return self.backend.recomputing(self.activate, self.linear_fc2, wide)
        return self.linear_fc2(self.activate(wide))
