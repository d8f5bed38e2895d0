"""argparse for the small commands, with the trainer's kind of errors."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import path_problem


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")

    def parse_with_flags(
        self, argv: Sequence[str], more_help: str = "", usage: str = "FLAGS"
    ) -> tuple[argparse.Namespace, list[str]]:
        """This command's own options, and the rest, which are the trainer's flags."""
        self.usage = f"{self.prog} {usage} [options]"
        self.epilog = f"FLAGS are those of `megatron-ext train --help`. {more_help}"
        return self.parse_known_args(argv)


def positive(word: str) -> int:
    try:
        if (value := int(word)) > 0:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {word!r}")


def local(word: str) -> str:
    """A path, a prefix or a glob. A shell leaves `~` as it is after `=` and in quotes."""
    if problem := path_problem(word, remote=False):
        raise argparse.ArgumentTypeError(problem)
    return os.path.expanduser(word)


def local_or_remote(word: str) -> str:
    """As `local`, or the URL of objects."""
    if problem := path_problem(word, remote=True):
        raise argparse.ArgumentTypeError(problem)
    return os.path.expanduser(word)


def run_path(word: str) -> str:
    """A folder of checkpoints, or a metrics file, which is never in a store."""
    return local(word) if word.endswith((".jsonl", ".json")) else local_or_remote(word)


def local_path(word: str) -> Path:
    return Path(local(word))
