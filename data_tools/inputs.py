"""Which files `--input` names. Each file that it reaches is either read or named as left out."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from data_tools import storage
from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import is_object_url

KINDS = {".jsonl": "json", ".json": "json", ".ndjson": "json", ".txt": "text", ".text": "text", ".parquet": "parquet"}
_TITLES = {"json": "JSON Lines", "text": "plain text", "parquet": "Parquet", None: "told by content"}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_UNREAD = (".csv", ".tsv", ".zip", ".tar", ".tgz", ".arrow", ".pdf", ".docx", ".xlsx", ".bin", ".idx", ".lz4", ".7z")
_OUR_FILES = (".meta.json", ".skipped.txt", ".journal.json")
_NAMED = 10


def _uncompressed(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in _COMPRESSED else path


def ending(path: str) -> str:
    """In lower case, and without that of the compression."""
    return Path(_uncompressed(path)).suffix.lower()


@dataclass
class Inputs:
    # In the order given, and by name within a glob or a folder. No file is taken twice.
    files: list[str] = field(default_factory=list)
    # For each reason, the paths that it keeps out.
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def report(self) -> str:
        kinds = Counter(KINDS.get(ending(path)) for path in self.files)
        formats = ", ".join(f"{count:,} {_TITLES[kind]}" for kind, count in kinds.most_common())
        lines = [f"reading {text.plural(len(self.files), 'file')}: {formats}"]
        for kind, _ in kinds.most_common()[1:]:
            odd = [path for path in self.files if KINDS.get(ending(path)) == kind]
            lines.append(f"{_TITLES[kind]}: {some(odd)}")
        lines += [f"left out, {reason}: {some(paths)}" for reason, paths in self.left_out.items()]
        return text.printable("\n".join(lines))


def some(names: Sequence[str]) -> str:
    """One of each ending comes first, so that a thousand checksums cannot hide one shard."""
    firsts = {Path(name).suffix: name for name in reversed(names)}
    shown = list(dict.fromkeys([*sorted(firsts.values()), *names[:_NAMED]]))[:_NAMED]
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return ", ".join(sorted(shown)) + more


def find_files(words: Sequence[str]) -> Inputs:
    inputs, problems = Inputs(), []
    first_names: dict[str, str] = {}
    for word in words:
        found: list[str] = []
        if is_object_url(word):
            below = storage.objects_named(word)
            found = [url for url, rest in below.items() if not rest or _is_read(url, "/." in rest, inputs.left_out)]
            is_folder = bool(below)
        else:
            for path in [word] if os.path.exists(word) else sorted(glob.glob(word, recursive=True)):
                found += sorted(_walk(path, inputs.left_out, ())) if os.path.isdir(path) else [path]
            is_folder = os.path.isdir(word)
        if not found:
            lack = f"holds no file that ends in {', '.join(KINDS)}" if is_folder else "no such file"
            problems.append(f"--input {word}: {lack}")
        for path in found:
            if first_names.setdefault(os.path.realpath(path), path) != path:
                inputs.left_out["as another name of a file that is read"].append(path)
            if ending(path) in _UNREAD:
                problems.append(f"--input {path}: {ending(path)} is not read; give JSON Lines, plain text or Parquet")
    if problems:
        raise InputError(*problems[:10])
    inputs.files = list(first_names.values())
    # A path may also be named outright, or be met again through a `**`.
    for reason, paths in list(inputs.left_out.items()):
        inputs.left_out[reason] = [
            path for path in dict.fromkeys(paths) if first_names.get(os.path.realpath(path)) != path
        ]
        if not inputs.left_out[reason]:
            del inputs.left_out[reason]
    return inputs


def _walk(folder: str, left_out: dict[str, list[str]], above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        left_out["as a link to a folder that it lies in"].append(folder)
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        is_hidden = entry.name.startswith(".")
        if entry.is_dir() and not is_hidden:
            yield from _walk(entry.path, left_out, (*above, real))
        elif _is_read(entry.path, is_hidden, left_out):
            yield entry.path


def _is_read(path: str, is_hidden: bool, left_out: dict[str, list[str]]) -> bool:
    """Of a file in a folder."""
    if is_hidden:
        reason = "as hidden"
    elif path.endswith(_OUR_FILES):
        reason = "as the output of preprocess"
    elif ending(path) not in KINDS:
        reason = "for its ending (name it in --input to read it)"
    elif not storage.is_file(path):
        reason = "as a broken link, or no regular file"
    else:
        return True
    left_out[reason].append(path)
    return False
