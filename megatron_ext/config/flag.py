"""One flag: how it is declared, and how its text becomes a value."""

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import path_problem
from megatron_ext.config.patterns import read_pattern

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# Every number ends up in an int64 or in an fp32 kernel.
_LIMITS = {int: 2**63, float: 3e38}
_SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def truth(words: Sequence[str]) -> bool | None:
    """What these words say of a switch: on, if there are none. None if they are no truth value."""
    if len(words) > 1:
        return None
    return _TRUTH.get(words[0].lower()) if words else True


def parse_switch(name: str, words: Sequence[str]) -> bool:
    if (value := truth(words)) is None:
        raise InputError(f"{spell(name)} is a switch: give it alone, or with true or false, not {' '.join(words)!r}")
    return value


class Scope(Enum):
    """What a flag belongs to, which says how long its value holds once a checkpoint has it."""

    # Whatever loads the weights inherits it, a fine-tune too.
    MODEL = "model"
    # A resume or a branch inherits it.
    RUN = "run"
    # It is never inherited: where to start, the layout, the outputs and when to exit.
    START = "start"


def _declare(scope: Scope, default: Any, help: str, **traits: Any) -> Any:
    """Declare a dataclass field as a flag. `traits` are the optional fields of `Flag`."""
    return dataclasses.field(default=default, metadata={"help": help, "scope": scope, **traits})


of_model, of_run, of_start = (partial(_declare, scope) for scope in Scope)


def spell(name: str) -> str:
    """A field's name as users type it."""
    return "--" + name.replace("_", "-").replace("opt-param", "opt_param")


def shown(value: object) -> str:
    """A flag's value, in a sentence."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        value = " ".join(map(str, value))
    return "not set" if value in (None, "") else str(value)


@dataclass(frozen=True)
class Flag:
    name: str
    kind: type
    many: bool
    default: Any
    help: str
    scope: Scope
    choices: tuple[Any, ...] = ()
    # Inclusive and exclusive bounds. Whole numbers start at 1 unless stated, which leaves 0 to mean "not given".
    least: float | None = None
    below: float | None = None
    path: bool = False
    # The path may also be the URL of objects.
    remote: bool = False
    # The flag fixes the weights' shape or function, so it must agree with a checkpoint.
    defines_weights: bool = False
    # Its text is a pattern of layers.
    pattern: bool = False
    # Other values with which Megatron-LM's scripts ask for nothing. They mean what `--no-X` does.
    off_values: tuple[str, ...] = ()
    negative_is_zero: bool = False
    # Its number may end in K, M, B or T.
    suffixes: bool = False
    # Flags that say the same thing in another way. A start that gives this one does not inherit those.
    replaces: tuple[str, ...] = ()

    @property
    def is_free_text(self) -> bool:
        return self.kind is str and not (self.path or self.choices or self.pattern)

    @staticmethod
    def of(field: dataclasses.Field[Any]) -> "Flag":
        kind: Any = field.type
        many = typing.get_origin(kind) is tuple
        if many or isinstance(kind, types.UnionType):
            kind = typing.get_args(kind)[0]
        return Flag(field.name, kind, many, field.default, **field.metadata)

    def means_off(self, words: Sequence[str]) -> bool:
        """A flag that is off by default, and has no use for a 0, takes that for off too."""
        is_zero = re.fullmatch(r"0+\.?0*", " ".join(words)) and (self.pattern or self.kind in (int, float))
        if is_zero and not self.default and not self.choices and (self.pattern or self._least > 0):
            return True
        return ",".join(re.findall(r"[^\s,()\[\]]+", " ".join(words))) in self.off_values

    @property
    def _least(self) -> float:
        return self.least if self.least is not None else 1 if self.kind is int else 0

    def parse(self, words: Sequence[str]) -> Any:
        if self.kind is bool:
            return parse_switch(self.name, words)
        if not words:
            raise InputError(f"{spell(self.name)} needs a value")
        if self.many:
            if self.kind is int:
                words = re.findall(r"[^\s,()\[\]]+", " ".join(words))
            return tuple(map(self._parse_one, words))
        if self.pattern:
            return self._parse_pattern(words)
        if len(words) > 1:
            raise InputError(
                f"{spell(self.name)} takes one value, not {len(words)}: {list(words)}; quote a value that has spaces"
            )
        return self._parse_one(words[0])

    def _parse_pattern(self, words: Sequence[str]) -> str:
        """A YAML list arrives as one word for each item."""
        text = f"[{','.join(words)}]" if len(words) > 1 and all(map(str.isdigit, words)) else " ".join(words)
        try:
            if text:
                read_pattern(text)
        except ValueError:
            raise InputError(
                f"{spell(self.name)} needs a number, or a list of a 0 or 1 for each layer such as '([0]*3+[1])*8', "
                f"not {text[:60]!r}"
            ) from None
        return text

    def _parse_one(self, word: str) -> Any:
        if "\0" in word:
            raise InputError(f"{spell(self.name)} holds a NUL character; remove it")
        value = word if self.kind is str else self._parse_number(word)
        if self.choices and value not in self.choices:
            choices = ", ".join(map(str, self.choices))
            raise InputError(f"{spell(self.name)} {word!r} is not supported; choose from {choices}")
        if self.path and (problem := path_problem(word, self.remote)):
            raise InputError(f"{spell(self.name)} {problem}")
        return os.path.expanduser(word) if self.path else value

    def _parse_number(self, word: str) -> float:
        try:
            unit = _SUFFIXES.get(word[-1:].upper()) if self.suffixes else None
            exact = Decimal(word[:-1]) * unit if unit else Decimal(word)
            if not math.isfinite(exact) or (self.kind is int and exact != int(exact)):
                raise ValueError(word)
        except (ArithmeticError, ValueError):
            wanted = "a whole number, such as 1024" if self.kind is int else "a number, such as 0.1 or 3e-4"
            wanted += ", 30B or 1.5T" * self.suffixes
            raise InputError(f"{spell(self.name)} needs {wanted}, not {word!r}") from None
        value = self.kind(exact)
        value = max(value, 0.0) if self.negative_is_zero else value
        below = self.below if self.below is not None else _LIMITS[self.kind]
        if value < self._least:
            raise InputError(f"{spell(self.name)} {word} is too small; it must be at least {self._least:g}")
        if value >= below:
            raise InputError(f"{spell(self.name)} {word} is too large; it must be below {below:,.10g}")
        return value
