"""One flag: how it is declared, and how its text becomes a value."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from megatron_ext.errors import InputError

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def flag(default: Any, help: str, **traits: Any) -> Any:
    """Declare a dataclass field as a flag. `traits` are the optional fields of `Flag`."""
    return dataclasses.field(default=default, metadata={"help": help, **traits})


def spell(name: str) -> str:
    """A field's name as users type it."""
    return "--" + name.replace("_", "-").replace("opt-param", "opt_param")


@dataclass(frozen=True)
class Flag:
    name: str
    kind: type
    many: bool
    default: Any
    help: str
    choices: tuple[Any, ...] = ()
    # Inclusive and exclusive bounds. Whole numbers start at 1 unless stated, which leaves 0 to mean "not given".
    least: float | None = None
    below: float | None = None
    path: bool = False
    # The flag fixes the weights' shape or function, so it must agree with a checkpoint.
    defines_weights: bool = False

    @staticmethod
    def of(field: dataclasses.Field[Any]) -> "Flag":
        kind: Any = field.type
        many = typing.get_origin(kind) is tuple
        if many or isinstance(kind, types.UnionType):
            kind = typing.get_args(kind)[0]
        return Flag(field.name, kind, many, field.default, **field.metadata)

    def parse(self, words: Sequence[str]) -> Any:
        if self.kind is bool and not words:
            return True
        if not words:
            raise InputError(f"{spell(self.name)} needs a value")
        if self.many:
            if self.kind is int:
                words = " ".join(words).split()
            return tuple(map(self._parse_one, words))
        if len(words) > 1:
            raise InputError(
                f"{spell(self.name)} takes one value, not {len(words)}: {list(words)}; quote a value that has spaces"
            )
        return self._parse_one(words[0])

    def _parse_one(self, word: str) -> Any:
        if self.kind is bool:
            if word.lower() not in _TRUTH:
                raise InputError(f"{spell(self.name)} is a switch: give it alone, or with true or false, not {word!r}")
            return _TRUTH[word.lower()]
        if "\0" in word:
            raise InputError(f"{spell(self.name)} holds a NUL character; remove it")
        value = word if self.kind is str else self._parse_number(word)
        if self.choices and value not in self.choices:
            choices = ", ".join(map(str, self.choices))
            raise InputError(f"{spell(self.name)} {word!r} is not supported; choose from {choices}")
        return os.path.expanduser(word) if self.path else value

    def _parse_number(self, word: str) -> float:
        try:
            exact = Decimal(word)
            if not math.isfinite(exact) or (self.kind is int and exact != int(exact)):
                raise ValueError(word)
        except (ArithmeticError, ValueError):
            wanted = "a whole number, such as 1024" if self.kind is int else "a number, such as 0.1 or 3e-4"
            raise InputError(f"{spell(self.name)} needs {wanted}, not {word!r}") from None
        value = self.kind(exact)
        least = self.least if self.least is not None else 1 if self.kind is int else 0
        below = self.below if self.below is not None else 2**63 if self.kind is int else math.inf
        if value < least:
            raise InputError(f"{spell(self.name)} {word} is too small; it must be at least {least:g}")
        if value >= below:
            raise InputError(f"{spell(self.name)} {word} is too large; it must be below {below:g}")
        return value
