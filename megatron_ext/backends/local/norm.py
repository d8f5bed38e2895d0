"""PyTorch's own norms."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_ext import architecture
from megatron_ext.parallel.collectives import sum_for_all


class PartNorm(nn.Module):
    def __init__(self, norm: architecture.Norm) -> None:
        super().__init__()
        self.shape, self.eps, self.plus_one = (norm.width,), norm.epsilon, norm.stores_gain_minus_one
        self.weight = nn.Parameter(torch.empty(norm.width))
        self.bias = nn.Parameter(torch.empty(norm.width)) if norm.centers else None

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + 1 if self.plus_one else self.weight
        if self.bias is None:
            return F.rms_norm(x, self.shape, gain, self.eps)
        return F.layer_norm(x, self.shape, gain, self.bias, self.eps)

    def of_share(self, x: Tensor, start: int, ranks: int) -> Tensor:
        """`x` is the channels from `start` on. The TP ranks have the rest, and all have each equally often."""
        own, wide = slice(start, start + x.shape[-1]), x.float()
        if self.bias is not None:
            wide = wide - sum_for_all(wide.mean(-1, keepdim=True)) / ranks
        wide = wide * torch.rsqrt(sum_for_all(wide.square().mean(-1, keepdim=True)) / ranks + self.eps)
        wide = wide * (self.weight[own] + 1 if self.plus_one else self.weight[own])
        return (wide if self.bias is None else wide + self.bias[own]).to(x.dtype)


class Norm(PartNorm):
    """For a norm's slot in a layer spec of megatron-core."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        centers = config.normalization == "LayerNorm"
        super().__init__(architecture.Norm(hidden_size, centers, eps, config.layernorm_zero_centered_gamma))
        self.to(config.params_dtype)
