"""Inputs that may lie on a disk or in an object store: their names, their sizes and their bytes."""

import io
import os
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from megatron_ext.common import objects
from megatron_ext.common.objects import Stored, is_object_url

# What `objects_named` has found, so that a million shards need no request each.
_listed: dict[str, Stored] = {}


class Status(NamedTuple):
    size: int
    # It changes with the content: a time, or an ETag.
    version: int | str


def stored(url: str) -> Stored | None:
    return _listed.get(url) or objects.find(url)


def is_file(path: str) -> bool:
    """A pipe is none."""
    return bool(stored(path)) if is_object_url(path) else os.path.isfile(path)


def status(path: str) -> Status:
    if is_object_url(path):
        found = _listed.get(path) or objects.head(path)
        return Status(found.size, found.etag)
    local = os.stat(path)
    return Status(local.st_size, local.st_mtime_ns)


def open_input(path: str) -> io.BufferedReader:
    return objects.open_reader(_listed.get(path, path)) if is_object_url(path) else open(path, "rb")


def objects_named(word: str) -> dict[str, str]:
    """Those that an object's, a folder's or a glob's URL names, each with its path below the folder that was named."""
    if (
        not (wildcard := re.search(r"[*?[]", word))
        and word.count("/") > 2
        and word[-1] != "/"
        and (one := stored(word))
    ):
        _listed[word] = one
        return {word: ""}
    root = word[: wildcard.start()].rpartition("/")[0] if wildcard else word.removesuffix("/")
    pattern, found = [name for name in word[len(root) :].split("/") if name], {}
    for one in objects.listing(root, recursive=True).objects:
        if (below := _below(one.url[len(root) + 1 :].split("/"), pattern)) is not None:
            _listed[one.url], found[one.url] = one, "".join(f"/{name}" for name in below)
    return found


def _below(names: list[str], pattern: list[str]) -> list[str] | None:
    """What is left of a path after the pattern. None if it does not match."""
    if not pattern or pattern == ["**"]:
        return names
    if pattern[0] == "**":
        rests = (_below(names[skipped:], pattern[1:]) for skipped in range(len(names)))
        return next((rest for rest in rests if rest is not None), None)
    return _below(names[1:], pattern[1:]) if names and fnmatchcase(names[0], pattern[0]) else None
