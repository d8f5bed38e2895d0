"""The examples' weights of the routers' losses, against the formulas that their sources train with."""

import pytest
import torch

from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from tests.harness import ROOT


def test_olmoes_routers_add_its_published_losses():
    config = resolve(parse(["--config", str(ROOT / "examples/olmoe-1b-7b.yaml")]).values)
    layers, tokens, experts, topk = 16, 32, 64, 8
    logits = torch.randn(layers, tokens, experts, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    counts = torch.zeros_like(logits).scatter(2, logits.topk(topk).indices, 1).sum(1)
    scores, squares = logits.softmax(2).mean(1), logits.logsumexp(2).square()
    # OLMoE's fork of MegaBlocks has one divisor for both losses.
    divisor = layers * tokens * topk
    balance, z_loss = 0.01 * experts * (counts * scores).sum() / divisor, 0.001 * squares.sum() / divisor
    # Each of our layers adds a mean over its tokens, and a load is 1 when it is even.
    load = counts / counts.mean(1, keepdim=True)
    assert config.loss.moe_aux_loss_coeff[0] * (load * scores).sum().item() == pytest.approx(balance.item())
    assert config.loss.moe_z_loss_coeff * squares.mean(1).sum().item() == pytest.approx(z_loss.item())
