"""From the command line and a YAML file to flag values.

argparse stops at the first error, and cannot step over the values of a flag that it does not know.
"""

import difflib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from megatron_ext.config import fates
from megatron_ext.config.flag import spell
from megatron_ext.config.schema import FLAGS
from megatron_ext.errors import InputError, collect

CONFIG_VERSION = 1
_MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class Setting:
    """A flag as the user wrote it. `origin` is empty for the command line, else `file:line: `."""

    name: str
    words: tuple[str, ...]
    origin: str = ""


@dataclass
class Parsed:
    values: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Flags that were given with a bad value. They are not reported a second time, as missing.
    failed: set[str] = field(default_factory=set)


def parse(argv: Sequence[str]) -> Parsed:
    parsed = Parsed()
    typed = _split(argv, parsed.problems)
    stored: list[Setting] = []
    for setting in typed:
        if setting.name == "config":
            try:
                stored += _read_yaml(setting.words, parsed.problems)
            except InputError as error:
                parsed.problems += error.problems
                parsed.failed.update(FLAGS)
    last = {s.name: s for setting in stored + typed if setting.name != "config" for s in _canonical(setting)}
    if (old := last.pop("no_position_embedding", None)) and fates.is_on(old.words):
        # Old scripts give it beside RoPE, to drop the learned table.
        last.setdefault("position_embedding_type", Setting("position_embedding_type", ("none",)))
    ignored = []
    refused: dict[str, list[str]] = {}
    for name, setting in last.items():
        if name in FLAGS:
            try:
                parsed.values[name] = FLAGS[name].parse(setting.words)
            except InputError as error:
                parsed.problems.append(setting.origin + str(error))
                parsed.failed.add(name)
        elif fates.is_ignored(name, setting.words):
            ignored.append(spell(name))
        elif feature := fates.missing_feature(name):
            refused.setdefault(feature, []).append(spell(name))
        else:
            parsed.problems.append(setting.origin + _unknown(name))
    if refused:
        features = "".join(f"\n      {' '.join(names)}: {feature}" for feature, names in refused.items())
        parsed.problems.append(f"these flags ask for what is not built here; remove them to train without:{features}")
    if ignored:
        parsed.notes.append(f"ignored, as they cannot change the result: {' '.join(ignored)}")
    return parsed


def to_argv(values: dict[str, Any]) -> list[str]:
    """The inverse of `parse`."""
    argv = []
    for name, value in values.items():
        if isinstance(value, bool):
            argv.append(spell(name) if value else f"{spell(name)}=false")
        else:
            argv += [spell(name), *map(str, value if isinstance(value, tuple | list) else [value])]
    return argv


def _field_name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _split(argv: Sequence[str], problems: list[str]) -> list[Setting]:
    found: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            key, equals, value = word.partition("=")
            found.append((_field_name(key), [value] if equals else []))
        elif found:
            found[-1][1].append(word)
        else:
            problems.append(f"{word!r} is not a flag; flags start with two dashes, and a YAML file follows --config")
    return [Setting(name, tuple(words)) for name, words in found]


def _canonical(setting: Setting) -> Iterator[Setting]:
    """Translate old names, and `--no-X` for a switch X."""
    name, words = setting.name, setting.words
    plain = name.removeprefix("no_")
    if name not in FLAGS and plain in FLAGS and FLAGS[plain].kind is bool and fates.is_on(words):
        yield Setting(plain, ("false",), setting.origin)
        return
    for name, words in fates.translate(setting.name, setting.words):
        yield Setting(name, words, setting.origin)


def _unknown(name: str) -> str:
    close = difflib.get_close_matches(name, [*FLAGS, "config"], n=1)
    hint = f"did you mean {spell(close[0])}?" if close else "--help lists the flags"
    return f"unknown flag {spell(name)}; {hint}"


def _read_yaml(words: Sequence[str], problems: list[str]) -> list[Setting]:
    """Values stay text until their flag parses them: YAML's own typing reads 3e-4 as a string and 010 as 8."""
    if len(words) != 1:
        raise InputError("--config takes one YAML file")
    path = os.path.expanduser(words[0])
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_CONFIG_BYTES + 1)
        if len(content) > _MAX_CONFIG_BYTES:
            raise InputError(f"--config {path} is over 1 MiB; put a long blend in a file for --data-args-path")
        root = yaml.compose(content, Loader=yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"--config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"--config {path} is not YAML text; save it as UTF-8") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}:1: expected lines such as `num-layers: 12`")
    settings = []
    for key, value in root.value if root else []:
        with collect(problems):
            settings += _yaml_setting(key, value, f"{path}:{key.start_mark.line + 1}: ")
    return settings


def _yaml_setting(key: yaml.Node, value: yaml.Node, origin: str) -> list[Setting]:
    items = value.value if isinstance(value, yaml.SequenceNode) else [value]
    if not all(isinstance(node, yaml.ScalarNode) for node in [key, *items]):
        raise InputError(f"{origin}keys cannot be nested; write each flag at the start of its own line")
    name, words = _field_name(key.value), tuple(item.value.strip() for item in items)
    if name == "config":
        raise InputError(f"{origin}a file cannot include another; give --config twice")
    if name == "config_version":
        if words != (str(CONFIG_VERSION),):
            raise InputError(f"{origin}this release reads config-version {CONFIG_VERSION}; upgrade megatron-ext")
        return []
    if value.tag.endswith(":null"):
        raise InputError(f"{origin}{key.value} has no value; give one, or remove the line")
    return [Setting(name, (",".join(words),) if name == "split" else words, origin)]
