"""A feed-forward part with each thing that a weight can declare, as a recurrent layer has them."""

from dataclasses import dataclass, replace

import numpy as np
import torch.nn.functional as F

from megatron_ext import Part, Plugin, Role, Split, Weight, linear
from megatron_ext.architecture import MLP

plugin = Plugin("weights")
plugin.flag("gates", 6, "The width of the smallest section.", defines_weights=True)
plugin.flag("factors", 1, "0 leaves the factors on the learning rate out.")
# More rows than one tile has, and a TP rank's share ends inside a tile.
CHANNELS, TAPS = 168, 3


def log_uniform(random, shape):
    """Two draws, so that the second depends on the size of the first."""
    return np.log(random.uniform(1, 4, shape) * random.uniform(1, 4, shape))


def uniform(random, shape):
    return random.uniform(-0.5, 0.5, shape)


@dataclass(frozen=True)
class Mixed(Part):
    hidden: int
    gates: int
    factors: bool

    def weights(self):
        slow, fast, frozen = (0.25, 2, 0) if self.factors else (1, 1, 1)
        widths = (TAPS * CHANNELS, CHANNELS, self.gates)
        return [
            *linear("up", self.hidden, sum(widths), Split.OUTPUTS, bias=True, sections=widths, lr_factor=slow),
            Weight("conv.weight", (CHANNELS, 1, TAPS), Role.MATRIX, Split.OUTPUTS, uniform, lr_factor=fast),
            Weight("conv.bias", (CHANNELS,), Role.BIAS, Split.OUTPUTS, uniform, lr_factor=frozen),
            Weight("log_decay", (CHANNELS,), Role.GAIN, Split.OUTPUTS, log_uniform),
            Weight("shared", (2, 1, 2, TAPS), Role.GAIN, init=log_uniform, meets_split_values=True),
            *linear("down", CHANNELS, self.hidden, Split.INPUTS),
        ]

    def forward(self, weights, hidden, attend):
        channels, wide = len(weights.log_decay), weights.up(hidden)
        taps, values, gates = wide.split([TAPS * channels, channels, self.gates * channels // CHANNELS], dim=-1)
        taps = taps.view(-1, channels, TAPS) * weights.shared.mean((0, 1, 2))
        mixed = F.conv1d(taps, weights.conv.weight, weights.conv.bias, groups=channels).view_as(values)
        gates = gates.sigmoid().repeat_interleave(CHANNELS // self.gates, dim=-1)
        return weights.down(F.silu(mixed) * values * gates * (-weights.log_decay).exp())


class Expert(MLP):
    """One of our own parts, whose module is not made from a plugin's forward pass."""

    def weights(self):
        return [replace(weight, init=uniform, lr_factor=0.5) for weight in super().weights()]


@plugin.block
def mixed(block, layer, flags):
    if block.experts:
        return replace(block, feed_forward=replace(block.experts, expert=Expert(**vars(block.experts.expert))))
    return replace(block, feed_forward=Mixed(flags.hidden_size, flags.gates, bool(flags.factors)))
