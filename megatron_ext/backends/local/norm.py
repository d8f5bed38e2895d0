"""PyTorch's own norms."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.architecture import Norm


class NormModule(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.shape, self.eps, self.plus_one = (norm.width,), norm.epsilon, norm.stores_gain_minus_one
        self.weight = nn.Parameter(torch.empty(norm.width))
        self.bias = nn.Parameter(torch.empty(norm.width)) if norm.centers else None

    def forward(self, x: Tensor, context: object = None) -> Tensor:
        gain = self.weight + 1 if self.plus_one else self.weight
        if self.bias is None:
            return F.rms_norm(x, self.shape, gain, self.eps)
        return F.layer_norm(x, self.shape, gain, self.bias, self.eps)
