"""A recurrent mixer, blocks of one branch, and wrappers that change nothing."""

from dataclasses import dataclass, replace

import torch

from megatron_ext import Part, Plugin, Role, Split, Weight, Wrapper, linear

plugin = Plugin("scan")
plugin.flag("scan-heads", 4, "0 keeps our attention, and only wraps each part.", defines_weights=True)
CHANNELS = 8


@dataclass(frozen=True)
class Scan(Part):
    """Each head's state decays at a rate of its own, and takes in each token's value."""

    hidden: int
    heads: int
    records = ("scan_input",)

    def weights(self):
        return [
            *linear("up", self.hidden, self.heads * CHANNELS, Split.OUTPUTS),
            Weight("rate", (self.heads,), Role.GAIN, Split.OUTPUTS, lambda random, shape: random.uniform(0, 1, shape)),
            *linear("unused", self.hidden, 8),
            *linear("down", self.heads * CHANNELS, self.hidden, Split.INPUTS),
        ]

    def forward(self, weights, hidden, context):
        def scan(values, rate):
            places = torch.arange(values.shape[1], device=values.device)
            back = places[:, None] - places
            texts = torch.bucketize(
                torch.arange(context.offsets.numel(), device=values.device), context.cu_seqlens, right=True
            )
            texts = texts.view(len(values), -1)
            seen = (back >= 0) & (texts[:, :, None] == texts[:, None])
            factors = (-rate * back.clamp(min=0)[..., None]).exp() * seen[..., None]
            return (factors[..., None] * values[:, None]).sum(2)

        values = weights.up(hidden).unflatten(2, (-1, CHANNELS))
        context.record("scan_input", values.square())
        return weights.down(context.over_samples(scan, values, weights=[weights.rate]).flatten(2))


@plugin.block
def change(block, layer, flags):
    if not flags.scan_heads:
        return replace(block, **{name: Wrapper(getattr(block, name)) for name in ("attention", "feed_forward", "norm")})
    if layer % 4 == 1:
        return replace(block, attention=None, feed_forward=Wrapper(block.feed_forward))
    if layer % 4 == 2:
        return replace(block, attention=Scan(flags.hidden_size, flags.scan_heads), feed_forward=None)
    return block
