"""PyTorch's own norms, for the norm slots of megatron-core's layer spec."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn


class Norm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.shape, self.eps, self.plus_one = (hidden_size,), eps, config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if config.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + 1 if self.plus_one else self.weight
        if self.bias is None:
            return F.rms_norm(x, self.shape, gain, self.eps)
        return F.layer_norm(x, self.shape, gain, self.bias, self.eps)
