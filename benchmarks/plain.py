"""A GPT in plain PyTorch, which shares nothing with ours but its flags."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.config.schema import Config, Model


class Block(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        width, biased = model.hidden_size, not model.disable_bias_linear
        self.channels, self.gelu = model.kv_channels, "tanh" if model.gelu_form == "tanh" else "none"
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, biased), nn.Linear(width, width, biased)
        self.up = nn.Linear(width, model.ffn_hidden_size, biased)
        self.down = nn.Linear(model.ffn_hidden_size, width, biased)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(2, (-1, 3, self.channels)).transpose(1, 2).unbind(3)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate=self.gelu))


class PlainGPT(nn.Module):
    def __init__(self, config: Config, layers: range | None = None) -> None:
        """With `layers`, one stage of a pipeline."""
        super().__init__()
        model, width = config.model, config.model.hidden_size
        layers = layers or range(model.num_layers)
        first, last = layers.start == 0, layers.stop == model.num_layers
        self.words = nn.Embedding(config.padded_vocab, width) if first else None
        self.places = nn.Embedding(model.seq_length, width) if first else None
        self.blocks = nn.ModuleList(Block(model) for _ in layers)
        self.norm = nn.LayerNorm(width) if last else None
        self.head = nn.Linear(width, config.padded_vocab, bias=False) if last else None
        if model.tied and self.words and self.head:
            self.head.weight = self.words.weight
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                ends_branch = name.endswith(("mix.weight", "down.weight"))
                nn.init.normal_(
                    weight, std=model.init_method_std / math.sqrt(2 * model.num_layers if ends_branch else 1)
                )
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.words is not None and self.places is not None:
            x = self.words(x) + self.places(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = block(x)
        return x if self.head is None or self.norm is None else self.head(self.norm(x))


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def adamw(parameters: list[nn.Parameter], config: Config) -> torch.optim.AdamW:
    settings = config.optimizer
    groups = [
        {"params": [p for p in parameters if p.dim() == 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, config.schedule.lr or 0, (settings.adam_beta1, settings.adam_beta2), fused=True)
