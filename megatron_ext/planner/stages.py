"""Each pipeline rank's share of the model, and how much of it the schedule keeps waiting."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from megatron_ext.architecture import Block, Role, Weight, architecture_of
from megatron_ext.architecture.update import rule_of
from megatron_ext.architecture.whole import count_kinds
from megatron_ext.config.layout import stage_layers
from megatron_ext.config.schema import Config


@dataclass(frozen=True)
class StageShare:
    """One pipeline rank's share of the model."""

    rank: int
    # The layers in each of its chunks. Each layer for multi-token prediction counts as one more chunk.
    chunks: list[int]
    first: bool
    last: bool
    # Parameters of one TP rank: in its largest layer, in the embedding, in the output layer, and in all.
    layer: int
    embedding: int
    head: int
    parameters: int
    # Each chunk's blocks; each kind of block with its count; and each weight, with how many of its size the rank has.
    blocks: list[tuple[Block, ...]] = field(compare=False)
    kinds: list[tuple[Block, int]] = field(compare=False)
    weights: list[tuple[Weight, int, int]] = field(compare=False)
    # The optimizer's state beside the master weights: for the dense weights, and for the experts.
    moment_bytes: tuple[int, int]
    # Of `parameters`, those of experts.
    experts: int

    @property
    def head_is_embedding(self) -> bool:
        return self.last and not self.head

    def share(self, whole_bytes: int, ranks: int, expert_ranks: int) -> int:
        """One rank's share of some state of all its parameters. Experts are shared among ranks of their own."""
        of_experts = whole_bytes * self.experts // max(1, self.parameters)
        return (whole_bytes - of_experts) // ranks + of_experts // expert_ranks

    def moments(self, ranks: int, expert_ranks: int) -> int:
        """The same for `moment_bytes`, of which an expert's parameter may have fewer than the average one."""
        return self.moment_bytes[0] // ranks + self.moment_bytes[1] // expert_ranks

    def shard_bytes(self, config: Config, whole_bytes: int) -> int:
        return self.share(whole_bytes, config.shard_size, config.expert_shard_size)


def stages_of(config: Config) -> list[StageShare]:
    """The ranks that can be the fullest or the slowest: the first two, the last, and any with other blocks."""
    architecture, pp = architecture_of(config), config.parallel.pp
    found: dict[object, StageShare] = {}
    for rank, chunks in enumerate(stage_layers(config.model.num_layers, config.parallel) or []):
        blocks = [architecture.blocks[chunk.start : chunk.stop] for chunk in chunks]
        blocks += [(predictor,) for predictor in architecture.predictors if rank == pp - 1]
        kinds = count_kinds(block for chunk in blocks for block in chunk)
        likeness = (rank == 0, rank == pp - 1, frozenset((id(block), count) for block, count in kinds))
        if likeness not in found:
            found[likeness] = _stage(config, rank, blocks, kinds)
    return list(found.values())


def _stage(config: Config, rank: int, blocks: list[tuple[Block, ...]], kinds: list[tuple[Block, int]]) -> StageShare:
    architecture, tp, ep = architecture_of(config), config.parallel.tp, config.parallel.ep
    first, last = rank == 0, rank == config.parallel.pp - 1
    table = config.padded_vocab // tp * architecture.hidden
    embeds = first or (last and bool(architecture.predictors))
    embedding = [(architecture.embedding, table, 1)] if embeds else []
    head = [(architecture.output, table, 1)] if last and not (embeds and architecture.tied) else []
    embedding += [(w, w.size, 1) for w in architecture.outer_weights if embeds and w.role is Role.POSITIONS]
    weights = [(w, w.local_size(tp, ep), count) for block, count in kinds for w in block.weights]
    weights += [*embedding, *head, *((w, w.size, 1) for w in architecture.final_norm.weights() if last)]
    return StageShare(
        rank,
        [len(chunk) for chunk in blocks],
        first,
        last,
        layer=max((sum(weight.local_size(tp, ep) for weight in block.weights) for block, _ in kinds), default=0),
        embedding=_parameters(embedding),
        head=_parameters(head),
        parameters=_parameters(weights),
        blocks=blocks,
        kinds=kinds,
        weights=weights,
        moment_bytes=(
            _moment_bytes(config, weights, of_experts=False),
            _moment_bytes(config, weights, of_experts=True),
        ),
        experts=_parameters(entry for entry in weights if entry[0].of_experts),
    )


def _moment_bytes(config: Config, weights: Iterable[tuple[Weight, int, int]], of_experts: bool) -> int:
    return sum(
        size * count * rule_of(w, config).state_bytes for w, size, count in weights if w.of_experts == of_experts
    )


def _parameters(weights: Iterable[tuple[Weight, int, int]]) -> int:
    return sum(size * count for _, size, count in weights)


def microbatches_in_flight(config: Config, stage: StageShare) -> float:
    """Forward passes through all of a rank's chunks that wait for their backward pass."""
    pp, vpp, ahead = config.parallel.pp, config.parallel.vpp, config.parallel.pp - stage.rank - 1
    chunks = ahead + 1 if vpp == 1 else 2 * ahead + (vpp - 1) * pp + 1
    return min(chunks / vpp, config.microbatches)


def recomputed_layers(config: Config, layers: int) -> int:
    """Of a chunk's."""
    memory = config.memory
    if memory.recompute_granularity != "full":
        return 0
    return min(layers, memory.recompute_num_layers) if memory.recompute_method == "block" else layers
