"""The flags in a `--config` file.

Values stay text until their flag parses them: YAML's own typing reads 3e-4 as a string and 010 as 8.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from megatron_ext.common import paths
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import read_small
from megatron_ext.common.notes import Note
from megatron_ext.common.versions import is_readable
from megatron_ext.config import megatron_flags
from megatron_ext.config.flag import Flag, truth
from megatron_ext.config.schema import FLAGS
from megatron_ext.config.setting import Parsed, Setting, field_name

CONFIG_VERSION = 1
MOST_PHASES = 100


@dataclass(frozen=True)
class ConfigFile:
    settings: list[Setting]
    # By name. None if the file says nothing of phases.
    phases: dict[str, list[Setting]] | None


def read_config(words: Sequence[str], parsed: Parsed) -> ConfigFile:
    if len(words) != 1:
        raise InputError("--config takes one YAML file")
    path = os.path.expanduser(words[0])
    content = read_small("--config", path, 1, "put a long blend in a file for --data-args-path")
    try:
        root = yaml.compose(content, Loader=yaml.SafeLoader)
        for phase in _entries(root):
            yaml.SafeLoader("").flatten_mapping(phase)  # `<<: *earlier`
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"--config {path} is not YAML text; save it as UTF-8") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}:1: expected lines such as `num-layers: 12`")
    pairs, phases = root.value if root else [], None
    for key, value in pairs:
        if key.value == "phases":
            if phases is not None:
                raise InputError(f"{_origin(path, key)}`phases` stands here a second time; list all under the first")
            phases = _phases(path, value, parsed)
    return ConfigFile(_settings(path, [pair for pair in pairs if pair[0].value != "phases"], parsed), phases)


def _entries(root: yaml.Node | None) -> list[yaml.MappingNode]:
    """Of `phases`, as far as it is well formed."""
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    lists = [value.value for key, value in pairs if key.value == "phases" and isinstance(value, yaml.SequenceNode)]
    return [entry for entries in lists for entry in entries if isinstance(entry, yaml.MappingNode)]


def _origin(path: str, node: yaml.Node) -> str:
    return f"{path}:{node.start_mark.line + 1}: "


def _phases(path: str, node: yaml.Node, parsed: Parsed) -> dict[str, list[Setting]]:
    form = "`phases` needs a list, in which each entry begins with a line such as `- name: pretrain`"
    if not (isinstance(node, yaml.SequenceNode) and node.value):
        raise InputError(_origin(path, node) + form)
    if len(node.value) > MOST_PHASES:
        raise InputError(f"{_origin(path, node)}a recipe can have {MOST_PHASES} phases; go on in a branch after them")
    phases = {}
    for entry in node.value:
        origin = _origin(path, entry)
        names = [value for key, value in entry.value if key.value == "name"] if entry.id == "mapping" else []
        if not names or not isinstance(names[-1], yaml.ScalarNode):
            raise InputError(f"{origin}this phase has no name; begin it with a line such as `- name: pretrain`")
        if len(own := [one for one in names if one.start_mark.index >= entry.start_mark.index]) > 1:
            raise InputError(f"{_origin(path, own[1])}a phase has one name; put a dash before it to begin another")
        if not re.fullmatch(r"[^\x00-\x1f]{1,64}", name := names[-1].value.strip()):
            raise InputError(f"{origin}a phase needs a name of 1 to 64 characters, on one line")
        if name in phases:
            raise InputError(f"{origin}an earlier phase is named {name!r} too; give each a name of its own")
        phases[name] = _settings(path, [pair for pair in entry.value if pair[0].value != "name"], parsed)
    return phases


def _settings(path: str, pairs: list[tuple[yaml.Node, yaml.Node]], parsed: Parsed) -> list[Setting]:
    settings = []
    for key, value in pairs:
        try:
            settings += _setting(key, value, _origin(path, key), parsed.notes)
        except InputError as error:
            parsed.problems += error.problems
            parsed.failed.add(field_name(str(key.value)))
    return settings


def _setting(key: yaml.Node, value: yaml.Node, origin: str, notes: list[Note]) -> list[Setting]:
    items = value.value if isinstance(value, yaml.SequenceNode) else [value]
    if not all(isinstance(node, yaml.ScalarNode) for node in [key, *items]):
        raise InputError(f"{origin}keys cannot be nested; write each flag at the start of its own line")
    name, words = field_name(key.value), tuple(item.value.strip() for item in items)
    if name == "config":
        raise InputError(f"{origin}a file cannot include another; give --config twice")
    if name == "config_version":
        if not is_readable(" ".join(words), CONFIG_VERSION):
            raise InputError(f"{origin}this release reads config-version {CONFIG_VERSION}; upgrade megatron-ext")
        return []
    if not words or (value.tag.endswith(":null") and not value.value):
        raise InputError(f"{origin}{key.value} has no value; give one, or remove the line")
    flag = FLAGS.get(field_name(megatron_flags.RENAMED.get(name.replace("_", "-"), name)))
    if _says_not_given(value, flag):
        if flag and "none" in flag.choices:
            return [Setting(name, ("none",), origin)]
        is_false = value.tag.endswith(":bool")
        if is_false and flag and flag.default and flag.kind is float and flag.least is None:
            return [Setting(name, ("0",), origin)]  # as for a dropout, whose default would leave it on
        is_off = bool(is_false and flag and not flag.default)
        return [Setting(name, ("none",), origin, unset=not is_off, off=is_off)]
    if flag and flag.path and value.tag.endswith(":bool"):
        raise InputError(f"{origin}{key.value} needs a path, not {value.value}; quote it if that is the name")
    if not megatron_flags.is_ignored(name, words):
        words = tuple(_expanded(word, flag, origin, notes) for word in words)
    return [Setting(name, (",".join(words),) if name == "split" else words, origin)]


def _says_not_given(value: yaml.Node, flag: Flag | None) -> bool:
    """An unquoted null or None, and false for a flag that is no switch."""
    if not isinstance(value, yaml.ScalarNode) or value.style:
        return False
    if value.tag.endswith(":null") or value.value == "None":
        return True
    return value.tag.endswith(":bool") and not truth([value.value]) and flag is not None and flag.kind is not bool


def _expanded(word: str, flag: Flag | None, origin: str, notes: list[Note]) -> str:
    """`word` with its environment variables filled in, unless it names a path as it stands."""
    if flag and flag.path and (literal := paths.literal_part(word)):
        notes.append(Note(f"{origin}{literal} exists under that very name, so its variable is not expanded"))
        return word
    try:
        return paths.with_variables(word, keeps_unset=bool(flag and flag.is_free_text))
    except InputError as error:
        raise InputError(f"{origin}{error}") from None
