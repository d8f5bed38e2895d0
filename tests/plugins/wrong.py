"""Parts with the slips that their authors really make, each beside its right form."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from megatron_ext import Init, Part, Plugin, Role, Split, Weight, linear

plugin = Plugin("wrong")
plugin.flag("variant", "Right", "The class of the part.")
plugin.flag("first-layer", 0, "Layers before this one keep our attention.")
plugin.flag("least-width", 0, "Narrower models keep our attention.")
CHANNELS = 8


@dataclass(frozen=True)
class Right(Part):
    hidden: int
    length: int
    declares_gain = True

    def weights(self):
        gain = Weight("gain", (CHANNELS,), Role.GAIN, init=Init.ONES, meets_split_values=self.declares_gain)
        inputs = linear("qkv", self.hidden, 3 * self.hidden, Split.OUTPUTS)
        return [*inputs, gain, *linear("out", self.hidden, self.hidden, Split.INPUTS)]

    def forward(self, weights, hidden, attend):
        query, key, value = self.wide(weights.qkv(self.narrow(hidden))).unflatten(2, (-1, 3, CHANNELS)).unbind(3)
        return weights.out(attend(query * weights.gain, key, value).flatten(2))

    def narrow(self, x):
        """On the residual stream."""
        return x

    def wide(self, x):
        """On this rank's channels."""
        return x

    def plus_previous(self, x):
        """Right only where `x` has whole samples, without document masks."""
        starts = torch.arange(len(x), device=x.device) % self.length == 0
        return x + x.roll(1, 0) * ~starts[:, None, None]


class UndeclaredGain(Right):
    declares_gain = False


class UndeclaredGainBehindZero(UndeclaredGain):
    """As with LayerScale: at first no gradient passes."""

    def weights(self):
        return [*super().weights(), Weight("scale", (self.hidden,), Role.GAIN, init=Init.ZEROS)]

    def forward(self, weights, hidden, attend):
        return super().forward(weights, hidden, attend) * weights.scale


class ShiftsAcrossSamples(Right):
    def narrow(self, x):
        return x + F.pad(x, (0, 0, 0, 0, 1, -1))


class CountsPositionsThroughSamples(Right):
    def narrow(self, x):
        return x + torch.arange(len(x), device=x.device)[:, None, None].sin()


class LooksAhead(Right):
    def wide(self, x):
        samples = x.unflatten(0, (-1, self.length))
        return (samples + samples.mean(1, keepdim=True)).flatten(0, 1)


class ShiftsWide(Right):
    wide = Right.plus_previous


class ShiftsNarrow(Right):
    narrow = Right.plus_previous


class NeedsGroup(Right):
    def narrow(self, x):
        return x * min(1, torch.distributed.get_world_size())


@dataclass(frozen=True)
class Numbered(Right):
    depth: float


@plugin.block
def own_attention(block, layer, flags):
    if layer < flags.first_layer or flags.hidden_size < flags.least_width:
        return block
    depth = [layer / flags.num_layers] if flags.variant == "Numbered" else []
    return replace(block, attention=globals()[flags.variant](flags.hidden_size, flags.seq_length, *depth))


@plugin.activation("centered")
def centered(x):
    return F.gelu(x - x.mean(0))
