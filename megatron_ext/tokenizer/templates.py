"""A tokenizer's chat templates, from each of the places where `transformers` has saved them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import read_small
from megatron_ext.tokenizer.base import HUGGING_FACE_CONFIG, MOST_MEBIBYTES
from megatron_ext.tokenizer.hub import read_json_object

DEFAULT = "default"
TEMPLATE_FILE, _MORE_FOLDER, _OLDER_FILE = "chat_template.jinja", "additional_chat_templates", "chat_template.json"
TEMPLATE_PATTERNS = (TEMPLATE_FILE, f"{_MORE_FOLDER}/*.jinja", _OLDER_FILE)


def read_templates(folder: Path) -> dict[str, str]:
    """By name. As in `transformers`, files of their own come before a setting."""
    paths = {DEFAULT: folder / TEMPLATE_FILE} | {path.stem: path for path in sorted(folder.glob(TEMPLATE_PATTERNS[1]))}
    if templates := {name: read_template(path) for name, path in paths.items() if path.is_file()}:
        return templates
    for path in (folder / HUGGING_FACE_CONFIG, folder / _OLDER_FILE):
        if path.is_file() and (setting := read_json_object(path).get("chat_template")):
            return _by_name(setting, path)
    return {}


def read_template(path: Path | str, flag: str = "") -> str:
    try:
        return read_small(flag, path, MOST_MEBIBYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{flag} {path} is not UTF-8; save it as that".strip()) from None


def _by_name(setting: Any, path: Path) -> dict[str, str]:
    if isinstance(setting, list) and all(isinstance(entry, dict) for entry in setting):
        setting = {str(entry.get("name", "")): entry.get("template") for entry in setting}
    named = setting if isinstance(setting, dict) else {DEFAULT: setting}
    if not all(re.fullmatch(r"\w[\w. -]*", name) and isinstance(text, str) for name, text in named.items()):
        raise InputError(f"{path}: chat_template must be a text, or a list of objects with a plain name and a template")
    return named


def template_files(templates: Mapping[str, str]) -> dict[str, bytes]:
    return {
        TEMPLATE_FILE if name == DEFAULT else f"{_MORE_FOLDER}/{name}.jinja": text.encode()
        for name, text in templates.items()
    }
