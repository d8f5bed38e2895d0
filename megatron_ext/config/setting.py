"""A flag as the user wrote it, and what parsing makes of all of them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.common.notes import Note


@dataclass(frozen=True)
class Setting:
    """`origin` is empty for the command line, else `file:line: `."""

    name: str
    words: tuple[str, ...]
    origin: str = ""
    # A config file's way to say that the flag is not given.
    unset: bool = False
    # `--no-X`, for a flag that takes a value.
    off: bool = False


@dataclass(frozen=True)
class Choices:
    """Flags with their values, and those that take a value and are turned off."""

    values: dict[str, Any] = field(default_factory=dict)
    turned_off: frozenset[str] = frozenset()

    def only(self, names: Collection[str]) -> "Choices":
        values = {name: value for name, value in self.values.items() if name in names}
        return Choices(values, self.turned_off.intersection(names))

    def __contains__(self, name: str) -> bool:
        return name in self.values or name in self.turned_off


@dataclass(frozen=True)
class Phase:
    name: str
    own: Choices


@dataclass
class Parsed:
    values: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # Flags that were given with a bad value. They are not reported a second time, as missing.
    failed: set[str] = field(default_factory=set)
    # Those of the values that come from a checkpoint.
    inherited: dict[str, Any] = field(default_factory=dict)
    # Flags that take a value and were turned off. They have their default, and are not inherited.
    turned_off: set[str] = field(default_factory=set)
    # Of a recipe. `values` are then the flags that its phases share, until `with_checkpoint` puts in one phase's own.
    phases: list[Phase] = field(default_factory=list)
    # The values as they are given, the phase's own among them, whatever a checkpoint then makes of them.
    given: dict[str, Any] = field(default_factory=dict)
    # The flags on the command line.
    typed: set[str] = field(default_factory=set)

    @property
    def choices(self) -> Choices:
        return Choices(self.values, frozenset(self.turned_off))


def field_name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")
