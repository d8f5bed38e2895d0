"""Between a family's tensors and ours. It yields views, so it serves both directions."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megatron_ext.architecture import Role, Stored, Weight, describe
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
    # GPT-2 stores its layers' matrices as [in, out].
    transposed: bool
    weight: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(map(len, self.rows)), *self.global_shape[len(self.index) + 1 :])
        return shape[::-1] if self.transposed else shape

    def pieces(self, theirs: Tensor) -> Iterator[Piece]:
        parts = (theirs.T if self.transposed else theirs).split([len(rows) for rows in self.rows])
        for rows, part in zip(self.rows, parts, strict=True):
            offset = (*self.index, rows.start, *[0] * (part.dim() - 1))
            yield Piece(self.key, self.global_shape, offset, part[(None,) * len(self.index)])


def _rows(part: str, model: Model, total: int) -> list[range]:
    if part in ("", "gate", "up"):
        return [{"": range(total), "gate": range(total // 2), "up": range(total // 2, total)}[part]]
    # Ours run group by group: the group's queries, its key, its value.
    stride, head = total // model.num_query_groups, model.kv_channels
    within = {"q": (0, stride - 2 * head), "k": (stride - 2 * head, stride - head), "v": (stride - head, stride)}
    return [range(start + within[x][0], start + within[x][1]) for x in part for start in range(0, total, stride)]


def links(model: Model, vocab: int, family: Family) -> Iterator[Link]:
    """Every tensor of the Hugging Face model that equals `model`."""
    for stored in describe(model, vocab).all_stored():
        prefix = "" if stored.layer is None else f"{family.layer_prefix}{stored.layer}."
        module, _, ending = stored.weight.name.rpartition(".")
        names = [name for name in (family.layer if prefix else family.ends) if name.ours == f"{module}."]
        assert names, f"{family.title}'s table of names lacks {stored.weight.name}"
        for name in names:
            yield from _links(prefix + name.theirs + family.endings.get(ending, ending), name, stored, model, family)


def _links(full_name: str, name: Name, stored: Stored, model: Model, family: Family) -> Iterator[Link]:
    """Their files hold each expert apart."""
    weight = stored.weight
    rows = _rows(name.rows, model, weight.shape[1 if weight.of_experts else 0])
    transposed = family.transposed and weight.role is Role.MATRIX
    for expert in [(n,) for n in range(weight.shape[0])] if weight.of_experts else [()]:
        index = stored.index + expert
        yield Link(full_name.format(*expert), stored.key, stored.shape, index, rows, transposed, weight)
