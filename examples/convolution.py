"""A plugin that wraps each block's attention, and puts a short causal convolution before it. See docs/extending.md.

python pretrain_gpt.py --config examples/tiny.yaml --plugin examples/convolution.py --taps 4
"""

from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_ext import Block, Part, Plugin, Role, Weight, Wrapper

plugin = Plugin("convolution")
plugin.flag("taps", 3, "The number of tokens that the convolution sees.", defines_weights=True)


@dataclass(frozen=True)
class Convolved(Wrapper):
    inner: Part
    hidden: int
    taps: int

    def own_weights(self) -> list[Weight]:
        return [Weight("taps", (self.hidden, self.taps), Role.GAIN)]

    def forward(self, weights: Any, hidden: Tensor, context: Any) -> Tensor:
        def convolve(x: Tensor, taps: Tensor) -> Tensor:
            """`x` is [samples, tokens, channels]. A token looks back no further than its own text goes."""
            total = x
            for back in range(self.taps):
                earlier = F.pad(x, (0, 0, back, 0))[:, : x.shape[1]]
                total = total + earlier * (context.offsets >= back)[..., None] * taps[:, back]
            return total

        return weights.inner(context.over_samples(convolve, hidden, weights=[weights.taps]), context)


@plugin.block
def convolved(block: Block, layer: int, flags: Any) -> Block:
    if block.attention is None:  # a layer of a hybrid that has only its MLP
        return block
    return replace(block, attention=Convolved(block.attention, flags.hidden_size, flags.taps))
