"""What a family of Hugging Face models must tell: its config in both directions, and its tensors' names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.config.schema import Model

Fields = dict[str, Any]
Flags = dict[str, Any]


@dataclass(frozen=True)
class Name:
    """Their module and ours, as the start of a tensor's name. A bias follows its weight, and {} is an expert."""

    theirs: str
    ours: str
    # Which of our rows theirs are: all, "gate" or "up", or some of the letters "qkv".
    rows: str = ""


@dataclass(frozen=True)
class Family:
    model_type: str
    title: str
    class_name: str
    # From a config.json to flags, and back. `write` may leave out what the family lacks: a model is exported only if
    # reading its config gives the same model again.
    read: Callable[[Fields], Flags]
    write: Callable[[Model], Fields]
    # Outside the layers, and inside each.
    ends: tuple[Name, ...]
    layer: tuple[Name, ...]
    layer_prefix: str = "model.layers."
    # What transformers assumes for a field that a config.json lacks.
    defaults: Fields = field(default_factory=dict)
    # Its layers' matrices are [in, out].
    transposed: bool = False
    stores_gain_minus_one: bool = False
    # transformers refuses a hidden size that the heads do not divide, even where the width of a head is given.
    needs_whole_heads: bool = False
    # Some server reads its output layer even where the config ties it, so a tied one is written too.
    stores_tied_head: bool = False
    # Their last word of a tensor's name, where it is not ours.
    endings: dict[str, str] = field(default_factory=dict)

    @property
    def has_experts(self) -> bool:
        return any("{}" in name.theirs for name in self.layer)


def refuse(lacking: dict[str, object]) -> None:
    if found := [feature for feature, is_used in lacking.items() if is_used]:
        raise InputError(f"cannot be imported, as we have no: {'; '.join(found)}")
