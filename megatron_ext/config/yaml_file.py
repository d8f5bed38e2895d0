"""The flags in a `--config` file.

Values stay text until their flag parses them: YAML's own typing reads 3e-4 as a string and 010 as 8.
"""

import os
from collections.abc import Sequence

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


def read_settings(words: Sequence[str], parsed: Parsed) -> list[Setting]:
    if len(words) != 1:
        raise InputError("--config takes one YAML file")
    path = os.path.expanduser(words[0])
    content = read_small("--config", path, 1, "put a long blend in a file for --data-args-path")
    try:
        root = yaml.compose(content, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"--config {path} is not YAML text; save it as UTF-8") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}:1: expected lines such as `num-layers: 12`")
    settings = []
    for key, value in root.value if root else []:
        try:
            settings += _setting(key, value, f"{path}:{key.start_mark.line + 1}: ", parsed.notes)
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
