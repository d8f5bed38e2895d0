"""Paths as users write them: with `~`, and in a file also with environment variables."""

import os
import re

from megatron_ext.common.errors import InputError

_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


def with_variables(word: str, keeps_unset: bool = False) -> str:
    """`word` with each `$NAME` and `${NAME}` filled in."""

    def value_of(variable: re.Match[str]) -> str:
        name = variable[1] or variable[2]
        if not (os.environ.get(name) or keeps_unset):
            raise InputError(f"the variable {name} is not set, or is empty; export it, or write its value")
        return os.environ.get(name) or variable[0]

    return _VARIABLE.sub(value_of, word)


def literal_part(word: str) -> str | None:
    """The path up to the name that holds the last variable, if it exists under that very name."""
    if not (variables := list(_VARIABLE.finditer(word))):
        return None
    literal = word[: variables[-1].end()] + word[variables[-1].end() :].partition("/")[0]
    return literal if any(os.path.exists(os.path.expanduser(literal) + ending) for ending in ("", ".idx")) else None


def expanded(word: str) -> str:
    """The path that a word of a file names. Every kind of file follows this one rule."""
    return os.path.expanduser(word if literal_part(word) else with_variables(word))
