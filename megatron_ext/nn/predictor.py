"""The module with which a layer for multi-token prediction begins."""

import torch
from torch import Tensor, nn

from megatron_ext.architecture.predictor import Merge
from megatron_ext.backends.interface import Backend
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.part import PartModule


class MergeModule(PartModule):
    enorm: nn.Module
    hnorm: nn.Module
    eh_proj: nn.Module

    def __init__(self, part: Merge, backend: Backend) -> None:
        super().__init__(part, backend, {name: backend.norm(part.norm) for name in ("enorm", "hnorm")})

    def forward(self, both: Tensor, context: ForwardContext) -> Tensor:
        """`both` is [2, tokens, 1, hidden size]: the later tokens' embeddings, and the hidden states."""
        embedded, hidden = both.unbind()
        return self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
