"""A flag as the user wrote it, and what parsing makes of all of them."""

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


def field_name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")
