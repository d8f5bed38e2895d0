"""What a user's file adds to the trainer, and how `--plugin` loads it."""

import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeVar

from megatron_ext.common.errors import InputError
from megatron_ext.config.flag import Flag, Scope

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class UpdateRule:
    update: Callable[..., Any]
    # The names of tensors of the matrix's shape, or a function of (rows, columns, flags) that gives each one's shape.
    state: tuple[str, ...] | Callable[..., dict[str, tuple[int, ...]]]
    reads_weights: bool
    # Under muP, the rate is divided by the growth of the matrix's inputs to this power.
    mup_power: float | None
    flops: Callable[[int, int], float] | None


class Plugin:
    """Make one at the top of a file. Checkpoints know it by `name`, so the file may move."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.flags: dict[str, Flag] = {}
        # Each function, and whether the activation is gated.
        self.activations: dict[str, tuple[Callable[..., Any], bool]] = {}
        self.block_changes: list[Callable[..., Any]] = []
        # Each function, and its weight in the loss: a number, or the name of a flag.
        self.terms: dict[str, tuple[Callable[..., Any], float | str]] = {}
        self.update_rules: dict[str, UpdateRule] = {}

    def flag(self, name: str, default: bool | int | float | str, help: str, defines_weights: bool = False) -> None:
        """Its type is that of its default. One that `defines_weights` must agree with a checkpoint."""
        if type(default) not in (bool, int, float, str):
            raise TypeError(f"the default of {name} must be a bool, an int, a float or a str")
        name, scope = _field(name), Scope.MODEL if defines_weights else Scope.RUN
        self.flags[name] = Flag(
            name, type(default), False, default, help, scope, least=0, defines_weights=defines_weights
        )

    def activation(self, name: str, gated: bool = False) -> Callable[[Function], Function]:
        """Decorates a function of one tensor, for `--activation NAME`."""
        return _then(lambda function: self.activations.update({name: (function, gated)}))

    def block(self, change: Function) -> Function:
        """Decorates `change(block, layer, flags)`, which returns the `Block` for that layer, counted from 0."""
        self.block_changes.append(change)
        return change

    def loss_term(self, name: str, weight: float | str) -> Callable[[Function], Function]:
        """Decorates `term(log_sum, picked)`: a value for each token, from its log-sum-exp and its label's logit."""
        return _then(lambda function: self.terms.update({_field(name): (function, weight)}))

    def metric(self, name: str) -> Callable[[Function], Function]:
        """The same, for a value that is only recorded."""
        return self.loss_term(name, 0.0)

    def update_rule(
        self,
        name: str,
        state: Sequence[str] | Callable[..., dict[str, tuple[int, ...]]] = (),
        reads_weights: bool = False,
        mup_power: float | None = None,
        flops: Callable[[int, int], float] | None = None,
    ) -> Callable[[Function], Function]:
        """Decorates `update(gradient, state, matrix)`, which returns a matrix's update, for `--optimizer NAME`."""
        if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_-]*", name)):
            raise ValueError(f"an update rule needs a name of lower-case letters, digits and dashes, not {name!r}")
        if not (mup_power is None or (isinstance(mup_power, int | float) and abs(mup_power) <= 4)):
            raise ValueError(f"the mup_power of {name} must be a small number, such as 0, 0.5 or 1")
        kept = state if callable(state) else (state,) if isinstance(state, str) else tuple(state)
        return _then(
            lambda update: self.update_rules.update({name: UpdateRule(update, kept, reads_weights, mup_power, flops)})
        )


def _then(register: Callable[[Any], None]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        register(function)
        return function

    return decorate


def _field(name: str) -> str:
    if not re.fullmatch(r"(--)?[a-z][a-z0-9_-]*", name):
        raise ValueError(f"{name!r} must be made of lower-case letters, digits and dashes")
    return name.removeprefix("--").replace("-", "_")


@contextmanager
def users_code(source: str) -> Iterator[None]:
    """Tells of an exception in one line, with its place in the user's own file."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if os.path.basename(source) in f.filename]
        where = f", line {frames[-1].lineno}" if frames else ""
        raise InputError(f"--plugin {source}{where}: {type(error).__name__}: {error}") from None


def module_of(source: str) -> ModuleType:
    """From a file, or from the name of a module."""
    if source.endswith(".py") or os.sep in source:
        if not os.path.isfile(source):
            raise InputError(f"--plugin {source}: no such file")
        return _run_file(source, os.path.realpath(source), os.stat(source).st_mtime_ns)
    with users_code(source):
        return importlib.import_module(source)


def load(source: str) -> Plugin:
    found = [value for value in vars(module_of(source)).values() if isinstance(value, Plugin)]
    if len(found) != 1:
        raise InputError(f'--plugin {source} has {len(found)} plugins; make one, with `plugin = Plugin("name")`')
    return found[0]


def with_update_rules(optimizer: Flag, source: str) -> Flag:
    """--optimizer, with that plugin's rules among its choices."""
    names = tuple(load(source).update_rules)
    if taken := [name for name in names if name in optimizer.choices]:
        raise InputError(f"--plugin {source} adds the update rule {taken[0]!r}, which exists already; rename it")
    return replace(optimizer, choices=optimizer.choices + names)


@functools.cache
def _run_file(source: str, real_path: str, changed: int) -> ModuleType:
    name = f"megatron_ext_plugin_{hashlib.sha256(os.fsencode(real_path)).hexdigest()[:8]}"
    if not (spec := importlib.util.spec_from_file_location(name, real_path)) or not spec.loader:
        raise InputError(f"--plugin {source} is not a Python file; its name must end in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with users_code(source):
        spec.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class Plugins:
    """A run's plugins and the values of their flags. It holds only their names, so that it can go to other ranks."""

    sources: tuple[str, ...] = ()
    values: tuple[tuple[str, Any], ...] = ()
    # False leaves the blocks as our own flags make them.
    changes_blocks: bool = True

    def loaded(self) -> dict[str, Plugin]:
        return {source: load(source) for source in self.sources}

    def without_blocks(self) -> "Plugins":
        return replace(self, changes_blocks=False)

    def flags(self) -> dict[str, Flag]:
        return {name: flag for plugin in self.loaded().values() for name, flag in plugin.flags.items()}


NO_PLUGINS = Plugins()
