"""The whole model: its blocks, what comes before and after them, and its tensors as a checkpoint holds them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from megatron_ext.architecture.block import Block
from megatron_ext.architecture.feed_forward.experts import Experts
from megatron_ext.architecture.mixers.recurrent import Recurrent
from megatron_ext.architecture.mup import growth_of
from megatron_ext.architecture.norm import Norm
from megatron_ext.architecture.part import Part
from megatron_ext.architecture.weight import Init, Role, Split, Weight

EMBEDDING = "embedding.word_embeddings.weight"
POSITIONS = "embedding.position_embeddings.weight"
OUTPUT = "output_layer.weight"
LAYERS, PREDICTORS = "decoder.layers.", "mtp.layers."


@dataclass(frozen=True)
class Stored:
    """Where a checkpoint keeps one weight of one layer, or one that belongs to no layer."""

    weight: Weight
    layer: int | None
    key: str
    # Of the stored tensor, and the weight's index along that tensor's leading axis, if layers are stacked.
    shape: tuple[int, ...]
    index: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """The same for all layers, whether or not they are stacked."""
        return self.weight.key if self.layer is None else LAYERS + self.weight.key


def count_kinds(blocks: Iterable[Block]) -> list[tuple[Block, int]]:
    """Equal blocks of one architecture are one object."""
    counts: dict[int, tuple[Block, int]] = {}
    for block in blocks:
        counts[id(block)] = block, counts.get(id(block), (block, 0))[1] + 1
    return list(counts.values())


@dataclass(frozen=True)
class Architecture:
    blocks: tuple[Block, ...]
    # The layers for multi-token prediction. Their numbers follow the blocks'.
    predictors: tuple[Block, ...]
    final_norm: Norm
    hidden: int
    # Rows in the table of learned positions.
    positions: int
    tied: bool
    # Factors on the embedding's output and on the logits.
    embedding_scale: float
    output_scale: float
    # Under muP, the hidden size over the base model's.
    width_mult: float
    # These may differ between two runs on the same weights, or are compared by other means.
    vocab: int = field(compare=False)
    seq_length: int = field(compare=False)
    standard_deviations: dict[Init, float] = field(compare=False)

    @cached_property
    def layers(self) -> tuple[Block, ...]:
        return self.blocks + self.predictors

    @cached_property
    def kinds(self) -> list[tuple[Block, int]]:
        return count_kinds(self.layers)

    @property
    def embedding(self) -> Weight:
        return Weight(EMBEDDING, (self.vocab, self.hidden), Role.EMBEDDING, Split.OUTPUTS)

    @property
    def output(self) -> Weight:
        return self.embedding if self.tied else Weight(OUTPUT, (self.vocab, self.hidden), Role.OUTPUT, Split.OUTPUTS)

    @cached_property
    def outer_weights(self) -> list[Weight]:
        """Those that belong to no block."""
        weights = [self.embedding]
        if self.positions:
            weights.append(Weight(POSITIONS, (self.positions, self.hidden), Role.POSITIONS))
        weights += [weight.under("decoder.final_layernorm") for weight in self.final_norm.weights()]
        return weights if self.tied else [*weights, self.output]

    def standard_deviation(self, weight: Weight, init: Init) -> float:
        return self.standard_deviations[init] / math.sqrt(growth_of(weight, self.width_mult).inputs)

    def sharing_stages(self, stages: int) -> dict[str, tuple[int, ...]]:
        """For each weight that several of a pipeline's `stages` hold, by its key: those stages."""
        keys = [EMBEDDING, POSITIONS] if self.predictors else [EMBEDDING] if self.tied else []
        return dict.fromkeys(keys if stages > 1 else (), (0, stages - 1))

    @cached_property
    def stacks_layers(self) -> bool:
        """As megatron-core does where all layers have the same tensors. Else each has its number in its keys."""
        return len({tuple((w.key, w.shape) for w in block.weights) for block, _ in count_kinds(self.blocks)}) == 1

    def stored(self, weight: Weight, layer: int | None = None) -> Stored:
        if layer is None:
            return Stored(weight, None, weight.key, weight.shape)
        if (depth := layer - len(self.blocks)) >= 0:
            return Stored(weight, layer, f"{PREDICTORS}{depth}.{weight.key}", weight.shape)
        if self.stacks_layers:
            return Stored(weight, layer, LAYERS + weight.key, (len(self.blocks), *weight.shape), (layer,))
        return Stored(weight, layer, f"{LAYERS}{layer}.{weight.key}", weight.shape)

    def all_stored(self) -> Iterator[Stored]:
        yield from map(self.stored, self.outer_weights)
        for layer, block in enumerate(self.layers):
            yield from (self.stored(weight, layer) for weight in (*block.weights, *block.state))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By checkpoint name, without the vocabulary's padding."""
        return {stored.key: stored.shape for stored in self.all_stored()}

    def counted_weights(self) -> Iterator[tuple[Weight, int]]:
        """Each kind of weight, and how often the model has it."""
        yield from ((weight, 1) for weight in self.outer_weights)
        yield from ((weight, count) for block, count in self.kinds for weight in block.weights)

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) * count for weight, count in self.counted_weights())

    @cached_property
    def active_parameters(self) -> int:
        """Without the experts that a token does not meet."""
        return self.parameters - sum(block.experts.idle_parameters * n for block, n in self.kinds if block.experts)

    @cached_property
    def expert_layers(self) -> dict[int, Experts]:
        return {layer: block.experts for layer, block in enumerate(self.layers) if block.experts}

    @property
    def has_plugin_parts(self) -> bool:
        return any(block.plugin_parts for block, _ in self.kinds)

    @property
    def recurrent_parts(self) -> list[Recurrent]:
        """One of each kind of block."""
        return [block.recurrent for block, _ in self.kinds if block.recurrent]

    @cached_property
    def clipped_layers(self) -> dict[int, Part]:
        """The attention of those that --qk-clip can act on."""
        parts = {layer: block.attention for layer, block in enumerate(self.layers)}
        return {layer: part for layer, part in parts.items() if part and part.logit_rows(1)}

    def size_in_words(self, show: Callable[[int], str] = "{:,}".format) -> str:
        active = f" ({show(self.active_parameters)} active)" if self.expert_layers else ""
        return f"{show(self.parameters)} parameters{active}"

    @property
    def flops_per_token(self) -> int:
        """Without document masks."""
        return round(self.flops_per_token_of(self.seq_length))

    def flops_per_token_of(self, length: int) -> float:
        """In a text of that length: forward and backward, without recomputation. It is the numerator of MFU."""
        if length not in self._flops:
            blocks = sum(n * (2 * b.matmul_parameters + b.mixing_flops(length)) for b, n in self.kinds)
            self._flops[length] = 3 * (blocks + 2 * self.output.size * (1 + len(self.predictors)))
        return self._flops[length]

    @cached_property
    def _flops(self) -> dict[int, float]:
        """Each step asks for the length of each of its documents."""
        return {}
