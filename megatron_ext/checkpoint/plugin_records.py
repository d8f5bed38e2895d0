"""What a checkpoint knows of its plugins, and whether those of a later start are the same. No torch import."""

import ast
import importlib.util
import inspect
import shlex
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_ext.architecture import architecture_of
from megatron_ext.architecture.plugin_rule import plugin_rule
from megatron_ext.architecture.terms import loss_terms
from megatron_ext.architecture.update import is_updated_whole
from megatron_ext.common.errors import InputError
from megatron_ext.common.places import Place
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.plugins import Plugins, module_of
from megatron_ext.config.schema import Config

# By each plugin's name. A record has:
#   source    what --plugin was
#   flags     the values of its flags
#   needed    whether the model is made with it
# and from version 3:
#   trains    whether it is needed, or has a term in the loss or the run's update rule
#   defining  those of its flags that define weights
#   text      a digest of its files
#   code      the same without comments and layout, which another Python may spell in another way
# and from version 5, if the run's update rule is its own:
#   state     a digest of the names and shapes of that rule's state
Records = dict[str, dict[str, Any]]

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def _digest(*parts: str) -> str:
    return f"{derive_seed(*parts):016x}"[-12:]


def _imported_by(module: ModuleType, content: bytes) -> Iterator[ModuleType | None]:
    yield from map(inspect.getmodule, list(vars(module).values()))
    # A constant does not know the module that it came from.
    for node in ast.parse(content).body:
        if isinstance(node, ast.ImportFrom):
            yield sys.modules.get(
                importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
            )


def _own_files(root: ModuleType) -> list[bytes]:
    """Of the plugin, and of all that it imports from its own package or from files that are not installed."""
    modules, files, package = [root], [], root.__name__.partition(".")[0]
    for module in modules:
        file, top = getattr(module, "__file__", None) or "", module.__name__.partition(".")[0]
        is_installed = top == "megatron_ext" or file.startswith(_LIBRARIES) or "-packages/" in file
        if file.endswith(".py") and (top == package or not is_installed):
            files.append(Path(file).read_bytes())
            modules += [
                other for other in dict.fromkeys(_imported_by(module, files[-1])) if other and other not in modules
            ]
    return files


def records_of(config: Config) -> Records:
    values, weighted = dict(config.plugins.values), {term.name for term in loss_terms(config) if term.weight}
    records = {}
    for source, plugin in config.plugins.loaded().items():
        files = _own_files(module_of(source))
        needed = bool(plugin.block_changes) or config.model.activation in plugin.activations
        updates = config.optimizer.optimizer in plugin.update_rules
        records[plugin.name] = {
            "source": source,
            "flags": {name: values[name] for name in plugin.flags},
            "needed": needed,
            "trains": needed or updates or not weighted.isdisjoint(plugin.terms),
            "defining": [name for name, flag in plugin.flags.items() if flag.defines_weights],
            "text": _digest(*(content.hex() for content in files)),
            "code": _digest(*(ast.unparse(ast.parse(content)) for content in files)),
        } | ({"state": _state_digest(config)} if updates else {})
    return records


def _state_digest(config: Config) -> str:
    rule, weights = plugin_rule(config), (weight for weight, _ in architecture_of(config).counted_weights())
    assert rule
    shapes = (one for w in weights if is_updated_whole(w, config.optimizer) for one in rule.state_shapes(w))
    return _digest(*(repr(sorted(one.items())) for one in shapes))


def has_other_state(stored: Records, config: Config) -> bool:
    """Whether the update rule, which has the stored run's name, would not fit that run's state."""
    return any(record["state"] != _state_digest(config) for record in stored.values() if "state" in record)


def require_update_rule(stored: Records, name: str, plugins: Plugins, path: Place) -> None:
    """For a start that inherits --optimizer. A checkpoint never has code imported by itself."""
    for record in stored.values():
        if "state" in record and not any(name in plugin.update_rules for plugin in plugins.loaded().values()):
            raise InputError(
                f"the run in {path} has --optimizer {name}, which no plugin here adds; give the one that it had, "
                f"with --plugin {shlex.quote(record['source'])}"
            )


def is_edited(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Records from before version 3 cannot tell."""
    return all(key in before and key in now and before[key] != now[key] for key in ("text", "code"))


def problems(stored: Records, config: Config, path: Place, trains_on: bool) -> Iterator[str]:
    """The terms of the loss, and an update rule, matter only to a run that trains on."""
    records, changes = records_of(config), []
    for name, before in stored.items():
        matters = before.get("trains", True) if trains_on else before["needed"]
        if matters and name not in records:
            changes.append(f"the plugin {name!r} is left out; give it with --plugin {shlex.quote(before['source'])}")
        elif matters and is_edited(before, records[name]):
            changes.append(f"--plugin {records[name]['source']} has been edited; put the old code back")
    for name, now in records.items():
        if now["needed"] and not stored.get(name, {}).get("needed"):
            changes.append(f"--plugin {now['source']} now changes the model, which it did not; leave that out")
    # It names these very plugins, so that the flag, left in a script, accepts no later edit.
    word = _digest(*(record["text"] for record in records.values()))
    if config.extensions.accept_plugins != word:
        yield from (f"since {path} was saved, {change}, or give --accept-plugins {word}" for change in changes)
