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
    """Their module and ours, as the start of a tensor's name, or else two whole names.

    A bias follows its weight. {} is an expert, and a name of experts without it holds them all.
    """

    theirs: str
    ours: str
    # Which of our rows theirs are: all; "gate", "up", or the two "alternating"; or some letters for the runs of a fused
    # matrix: q, k, v, the gates z, and in a recurrent layer the decay's numbers a and the delta rule's step b.
    rows: str = ""
    # Their rows run through those letters once for each "group" or "head". Else they do so once.
    by: str = ""


@dataclass(frozen=True)
class Predictors:
    """Where a family keeps its layers for multi-token prediction. {layer} stands for such a layer's number."""

    # The field of config.json that counts them.
    count: str
    prefix: str
    # Of the parts that no other layer has, in full.
    names: tuple[Name, ...]
    most: int = 1
    # For the second branch, where that counts as a layer of its own.
    feed_forward_prefix: str = ""
    # The model's embedding and output layer, where each such layer has them again.
    copies: tuple[Name, ...] = ()


@dataclass(frozen=True)
class Multimodal:
    """The model that holds a family's beside a vision tower."""

    model_type: str
    class_name: str
    # The start of the language model's tensors' names, and what takes its place there.
    prefix: tuple[str, str]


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

    predictors: Predictors | None = None
    multimodal: Multimodal | None = None
    # Some of its models have experts, and others have none.
    experts_optional: bool = False
    # Other words that its files may have in a tensor's name, each with the word that the names above have.
    synonyms: dict[str, str] = field(default_factory=dict)

    @property
    def has_experts(self) -> bool:
        return any(name.ours.startswith("mlp.experts.") for name in self.layer)

    @property
    def names_each_expert(self) -> bool:
        return any("{}" in name.theirs for name in self.layer)


def refuse(lacking: dict[str, object]) -> None:
    if found := [feature for feature, is_used in lacking.items() if is_used]:
        raise InputError(f"cannot be imported, as we have no: {'; '.join(found)}")
