"""What a fused attention kernel computes, on the host. Tensors are [samples, heads, tokens, channels]."""

from dataclasses import dataclass

import torch
from torch import Tensor


def draw_seed():
    """operators.cpp has seeded the host's generator from the device's."""
    return torch.randint(2**31, ())


@dataclass
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    # Query i sees the keys up to i + `diagonal`. With None it sees all.
    diagonal: int | None
    bias: Tensor | None
    dropout: float
    seed: Tensor

    def __post_init__(self):
        self.dtype, self.scale = self.value.dtype, self.scale or self.query.shape[-1] ** -0.5
        self.groups = self.key.shape[1]
        self.query = self.query.float()
        heads_per_group = self.query.shape[1] // self.groups
        self.key, self.value = (x.float().repeat_interleave(heads_per_group, 1) for x in (self.key, self.value))

    def forward(self):
        """The output, and the logarithm of each query's sum of exponentials."""
        scores = self._scores()
        weights = self._rounded(scores.softmax(-1) * self._dropout_factors(scores))
        return weights @ self.value, scores.logsumexp(-1)

    def backward(self, grad, output, log_sums):
        """For the query, the key and the value. As in the kernels, it relies on what the forward pass has saved."""
        grad, scores = grad.float(), self._scores()
        weights, factors = (scores - log_sums[..., None]).exp(), self._dropout_factors(scores)
        of_weights = grad @ self.value.mT * factors
        of_scores = self._rounded(weights * (of_weights - (grad * output).sum(-1, keepdim=True))) * self.scale
        of_key, of_value = of_scores.mT @ self.query, self._rounded(weights * factors).mT @ grad
        return of_scores @ self.key, *(x.unflatten(1, (self.groups, -1)).sum(2) for x in (of_key, of_value))

    def _scores(self):
        scores = self.query @ self.key.mT * self.scale
        if self.bias is not None:
            scores += self.bias
        if self.diagonal is not None:
            scores += torch.full(scores.shape[2:], -torch.inf).triu(self.diagonal + 1)
        return scores

    def _rounded(self, x):
        """Each side of a kernel's matmul has the type of its inputs."""
        return x.to(self.dtype).float()

    def _dropout_factors(self, like):
        if not self.dropout:
            return 1.0
        generator = torch.Generator().manual_seed(int(self.seed))
        return torch.empty_like(like).bernoulli_(1 - self.dropout, generator=generator) / (1 - self.dropout)
