"""A wrapper that calls its part's linear layers twice in a forward pass."""

from dataclasses import replace

from megatron_ext import Plugin, Wrapper

plugin = Plugin("twice")


class Twice(Wrapper):
    def forward(self, weights, hidden, context):
        return weights.inner(hidden, context) + weights.inner(-hidden, context)


@plugin.block
def twice(block, layer, flags):
    return replace(block, feed_forward=Twice(block.feed_forward))
