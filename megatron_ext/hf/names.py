"""Between a family's tensors and ours. It yields views, so it serves both directions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

from megatron_ext.architecture import Architecture, DeltaNet, Mamba, Part, Role, Stored, Weight, describe
from megatron_ext.architecture.block import FEED_FORWARD
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.config.schema import Model
from megatron_ext.hf.family import Family, Name


@dataclass(frozen=True)
class Link:
    """One of their tensors, as rows of one of ours."""

    name: str
    key: str
    global_shape: tuple[int, ...]
    # Its index along the stored tensor's leading axes.
    index: tuple[int, ...]
    # Our rows, in their order.
    rows: list[range]
    # GPT-2 and gpt-oss store some matrices as [in, out].
    transposed: bool
    weight: Weight
    # They have one row of each of `rows` in turn.
    alternates: bool = False
    # Their first axis counts all experts.
    is_stack: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(map(len, self.rows)), *self.weight.own_shape[1:])
        if self.weight.role is Role.FILTER:
            return shape[0], 1, shape[1]
        return (*self.weight.shape[: self.is_stack], *(shape[::-1] if self.transposed else shape))

    def pieces(self, theirs: Tensor) -> Iterator[Piece]:
        if self.is_stack:
            for expert, own in enumerate(theirs):
                yield from replace(self, index=(*self.index, expert), is_stack=False).pieces(own)
            return
        theirs = theirs.T if self.transposed else theirs[:, 0] if self.weight.role is Role.FILTER else theirs
        parts = (theirs[0::2], theirs[1::2]) if self.alternates else theirs.split([len(rows) for rows in self.rows])
        for rows, part in zip(self.rows, parts, strict=True):
            offset = (*self.index, rows.start, *[0] * (part.dim() - 1))
            yield Piece(self.key, self.global_shape, offset, part[(None,) * len(self.index)])


def _letters(mixer: Part | None, runs: int) -> str:
    """For the runs of one group's rows. A convolution has only the first three."""
    return (
        "qkvbaz" if isinstance(mixer, DeltaNet) else "qkvaz" if isinstance(mixer, Mamba) else ("qkv", "qzkv")[runs - 3]
    )


def _rows(name: Name, weight: Weight, mixer: Part | None, model: Model) -> list[range]:
    total = weight.own_shape[0]
    gate, up = range(total // 2), range(total // 2, total)
    if found := {"": [range(total)], "gate": [gate], "up": [up], "alternating": [gate, up]}.get(name.rows):
        return found
    assert mixer
    runs = weight.fused_rows or mixer.group_rows  # type: ignore[attr-defined]
    starts = dict(zip(_letters(mixer, len(runs)), zip(accumulate(runs, initial=0), runs, strict=False), strict=False))
    by_group = [
        [range(group + starts[letter][0], group + sum(starts[letter])) for letter in name.rows]
        for group in range(0, total, sum(runs))
    ]
    if name.by == "head":
        heads = range(0, runs[0], model.kv_channels)
        return [rows[head : head + model.kv_channels] for group in by_group for head in heads for rows in group]
    return [rows for run in (by_group if name.by == "group" else zip(*by_group, strict=True)) for rows in run]


def _names(stored: Stored, architecture: Architecture, family: Family) -> list[Name]:
    """With their whole names."""
    ours, table, prefix = stored.weight.name, family.ends, ""
    if stored.layer is not None:
        table, prefix = family.layer, f"{family.layer_prefix}{stored.layer}."
        if (predictors := family.predictors) and stored.layer >= len(architecture.blocks):
            if ours.startswith(("merge.", "final_layernorm.")):
                table, prefix = predictors.names, ""
            else:
                prefix = (ours.startswith(FEED_FORWARD) and predictors.feed_forward_prefix) or predictors.prefix
    module, _, ending = ours.rpartition(".")
    ending = family.endings.get(ending, ending)
    names = [name for name in table if name.ours == ours]
    names = names or [replace(name, theirs=name.theirs + ending) for name in table if name.ours == f"{module}."]
    assert names, f"{family.title}'s table of names lacks {ours}"
    return [replace(name, theirs=(prefix + name.theirs).replace("{layer}", str(stored.layer))) for name in names]


def links(model: Model, vocab: int, family: Family) -> Iterator[Link]:
    """Every tensor of the Hugging Face model that equals `model`."""
    architecture = describe(model, vocab)
    for stored in architecture.all_stored():
        weight, mixer = stored.weight, None if stored.layer is None else architecture.layers[stored.layer].attention
        for name in _names(stored, architecture, family):
            is_stack = weight.of_experts and "{}" not in name.theirs
            transposed = (family.transposed or is_stack) and weight.role is Role.MATRIX
            rows, alternates = _rows(name, weight, mixer, model), name.rows == "alternating"
            link = Link(
                name.theirs, stored.key, stored.shape, stored.index, rows, transposed, weight, alternates, is_stack
            )
            if not weight.of_experts or is_stack:
                yield link
            else:
                yield from (
                    replace(link, name=link.name.format(n), index=(*link.index, n)) for n in range(weight.shape[0])
                )


def copies(model: Model, family: Family) -> dict[str, str]:
    """The names under which their layers for multi-token prediction hold a weight of ours again, with its key."""
    keys = {"embedding": describe(model, 0).embedding.key, "output": describe(model, 0).output.key}
    return {
        name.theirs.format(layer=model.num_layers + depth): keys[name.ours]
        for depth in range(model.mtp_num_layers)
        for name in (family.predictors.copies if family.predictors else ())
    }
