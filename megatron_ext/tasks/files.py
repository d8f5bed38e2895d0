"""A user's own task files: where they are, and what they hold once their includes and paths are resolved."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import is_url
from megatron_ext.common.paths import expanded
from megatron_ext.tasks.errors import blaming

Content = dict[str, Any]
_DATASET_PATHS = ("data_files", "data_dir", "cache_dir")


class OwnFiles:
    """The user's files: those that --eval-tasks names, and those beside or below a group that the group asks for."""

    def __init__(self, words: tuple[str, ...]) -> None:
        self.contents: dict[Path, Content] = {}
        self._included: set[Path] = set()
        # The words that are no files, and so are the names of the harness's own tasks.
        self.names = [word for word in dict.fromkeys(words) if not self._add(word)]
        self.unused = [path for path, content in self.contents.items() if self._is_unused(path, content)]
        self.contents = {path: content for path, content in self.contents.items() if name_of(content)}
        self.given = [*self.contents]
        # The members that are none of these files', each with the file that asks for it.
        self.foreign: dict[str, Path] = {}
        self._required: set[str] = set()
        self._find_members()

    def _is_unused(self, path: Path, content: Content) -> bool:
        return not name_of(content) and path.resolve() not in self._included

    def _add(self, word: str) -> bool:
        path = Path(word)
        found = _under(path) if path.is_dir() else [path] if _is_yaml(path) else []
        known, defines = {one.resolve() for one in self.contents}, False
        for file in found:
            with blaming(str(file), "mend the file, or check the path"):
                content = _read(file, included=self._included)
            defines |= bool(name_of(content))
            if file.resolve() not in known:
                self.contents[file] = content
        if not defines and (found or (path.is_dir() and "/" in word)):
            raise InputError(f"--eval-tasks {word} defines no task; a task file has the key `task`")
        return defines

    def _nearby(self) -> dict[Path, Content]:
        """What lies beside or below a group's file. A file that was given hides another of its name."""
        nearby, known = {}, {path.resolve() for path in self.given}
        given_names = {str(name_of(content)) for content in self.contents.values()}
        for folder in sorted({path.parent for path, content in self.contents.items() if "group" in content}):
            for path in (path for path in _under(folder) if path.resolve() not in known):
                known.add(path.resolve())
                with suppress(Exception):  # as in the harness, since nothing says that it is a task file
                    if name_of(content := _read(path)) and name_of(content) not in given_names:
                        nearby[path] = content
        return nearby

    def _find_members(self) -> None:
        nearby, by_name = self.contents | self._nearby(), defaultdict(list)
        for path, content in nearby.items():
            for name in _names_of(content):
                by_name[name].append(path)
        waiting = [*self.contents]
        while waiting:
            asker = waiting.pop()
            for name, is_required in _members(nearby[asker]):
                if name not in by_name:
                    self.foreign[name] = asker
                    self._required |= {name} if is_required else set()
                for path in by_name.get(name, ()):
                    if path not in self.contents:
                        self.contents[path] = nearby[path]
                        waiting.append(path)

    def register(self, manager: TaskManager) -> None:
        """Ours take the place of the harness's own of the same name."""
        index: dict[str, Any] = {}
        defined_in: dict[str, Path] = {}
        for path, content in self.contents.items():
            name = name_of(content)
            if not isinstance(name, str) or ("group" in content and not any(_members(content))):
                raise InputError(
                    f"--eval-tasks {path}: a task has its name under `task`, and a group has its name under `group` "
                    "and a list under `task`; to label a task, use `tag`"
                )
            if (first := defined_in.setdefault(name, path)) != path:
                raise InputError(f"--eval-tasks: {first} and {path} both define {name}; rename one")
            with blaming(str(path)):
                TaskIndex.process_cfg(_with_paths(_read(path, with_functions=True)), None, index)
        manager.task_index.update(index)
        if absent := sorted(self._required - manager.task_index.keys()):
            raise InputError(
                f"--eval-tasks {self.foreign[absent[0]]}: its member {absent[0]} is none of the harness's tasks, and "
                "no sound file beside or below the group's defines it; give its file to --eval-tasks too"
            )

    def roots(self) -> dict[str, Path]:
        """Of the given files, those that no group takes in."""
        taken = {name for content in self.contents.values() for name, _ in _members(content)}
        return {
            name_of(self.contents[path]): path
            for path in self.given
            if taken.isdisjoint(_names_of(self.contents[path]))
        }


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _under(folder: Path) -> list[Path]:
    """The YAML files in a folder and its subfolders, each under one name. Hidden ones are editors' copies."""
    names = sorted(glob.glob(os.path.join(glob.escape(str(folder)), "**"), recursive=True), reverse=True)
    return sorted({path.resolve(): path for path in map(Path, names) if _is_yaml(path) and path.is_file()}.values())


def _read(path: Path, with_functions: bool = False, included: set[Path] | None = None, depth: int = 0) -> Content:
    """With its own keys over those that it includes. The files that it includes are added to `included`."""
    content = load_yaml(path, resolve_func=with_functions, recursive=False)
    inherited: Content = {}
    for name in _listed(content.pop("include", None)):
        if depth > 50:
            raise ValueError(f"{path} includes itself")
        other = path.resolve().parent / expanded(name)
        if included is not None:
            included.add(other.resolve())
        inherited |= _read(other, with_functions, included, depth + 1)
    return inherited | content


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def name_of(content: Content) -> Any:
    """Of the task or the group. None for a file that is only there to be included."""
    return content.get("group" if "group" in content and "class" not in content else "task")


def _names_of(content: Content) -> list[str]:
    """Those by which a group may ask for it: its own, and its tags."""
    return [name for name in (name_of(content), *_listed(content.get("tag"))) if isinstance(name, str)]


def _members(content: Content) -> Iterator[tuple[str, bool]]:
    """The names in a group and in the groups that it defines, and whether each must be defined elsewhere."""
    for member in content["task"] if isinstance(content.get("task"), list) else ():
        if isinstance(member, dict):
            yield str(name_of(member)), False
            yield from _members(member)
        else:
            yield str(member), True


def _with_paths(content: Content) -> Content:
    """The variables and the `~` in its data's paths are filled in, as in every other file."""
    content = dict(content)
    if "dataset_path" in content:
        content["dataset_path"] = _paths(content["dataset_path"])
    if isinstance(options := content.get("dataset_kwargs"), dict):
        content["dataset_kwargs"] = options | {key: _paths(options[key]) for key in _DATASET_PATHS if key in options}
    if isinstance(content.get("task"), list):
        content["task"] = [_with_paths(one) if isinstance(one, dict) else one for one in content["task"]]
    return content


def _paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _paths(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_paths(part) for part in value]
    return expanded(value) if isinstance(value, str) and not is_url(value) else value
