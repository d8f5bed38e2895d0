"""Attention of a user's own, as the manual says to write it. By default it is ours again, with separate matrices."""

from dataclasses import dataclass, replace

import torch

from megatron_ext import Part, Plugin, Split, linear

plugin = Plugin("attention")
plugin.flag("variant", "Plain", "The class of the part.")


@dataclass(frozen=True)
class Plain(Part):
    hidden: int
    heads: int
    groups: int
    channels: int
    rope: object
    window: int | None

    def weights(self):
        queries, keys = self.heads * self.channels, self.groups * self.channels
        sizes = {"q": queries, "k": keys, "v": keys}
        inputs = [weight for name, size in sizes.items() for weight in linear(name, self.hidden, size, Split.OUTPUTS)]
        return inputs + linear("out", queries, self.hidden, Split.INPUTS)

    def forward(self, weights, hidden, attend):
        heads = (project(hidden).unflatten(2, (-1, self.channels)) for project in (weights.q, weights.k, weights.v))
        return weights.out(self.mix(attend, *heads).flatten(2))

    def mix(self, attend, query, key, value):
        return attend(query, key, value)


class Twice(Plain):
    def mix(self, attend, query, key, value):
        return attend(query, key, value) - 0.5 * attend(-query, key, value)


class Stated(Twice):
    def mixing_flops(self, seq_length):
        return 4 * seq_length * self.heads * self.channels

    def saved_bytes(self, usage):
        return usage.width * (5 * self.heads + 2 * self.groups) * self.channels / usage.tp


class ReadsValues(Plain):
    def mix(self, attend, query, key, value):
        return attend(query, key, value if torch.isfinite(value).all() else value.nan_to_num())


@plugin.block
def own_attention(block, layer, flags):
    ours = block.attention
    part = globals()[flags.variant](ours.hidden, ours.heads, ours.groups, ours.channels, ours.rope, ours.window)
    return replace(block, attention=part)
