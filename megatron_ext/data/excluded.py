"""The documents that a run must not learn: from the lines that name them to their places in the token files."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from megatron_ext.common import places
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import read_small
from megatron_ext.data.blocks import Span
from megatron_ext.data.origins import Origins
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile

_FLAG = "--exclude-documents"
_MOST_MEBIBYTES, _RECORDS_AT_ONCE = 8, 2**20


@dataclass(frozen=True)
class Excluded:
    """A checkpoint keeps it, so a later start needs neither the file of lines nor another search."""

    # Each as `FILE:LINE`.
    documents: list[str] = field(default_factory=list)
    # By a token file's fingerprint, where it has each document that it has been searched for.
    found: dict[str, dict[str, list[Span]]] = field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        there = {name for found in self.found.values() for name, spans in found.items() if spans}
        return [name for name in self.documents if name not in there]

    def within(self, files: Iterable[TokenFile]) -> "Excluded":
        """After a search of these files too."""
        wanted = set(self.documents)
        found = {key: {n: spans for n, spans in one.items() if n in wanted} for key, one in self.found.items()}
        distinct = list({file.fingerprint(): file for file in files}.values()) if wanted else []

        def search(file: TokenFile) -> dict[str, list[Span]]:
            known = found.get(file.fingerprint(), {})
            return known | _search(file, [name for name in self.documents if name not in known])

        results = places.each(search, distinct, any(file.is_remote for file in distinct))
        found |= {file.fingerprint(): result for file, result in zip(distinct, results, strict=True)}
        return Excluded(self.documents, {key: one for key, one in found.items() if one})

    def applied_to(self, source: Source) -> Source:
        found = self.found.get(source.file.fingerprint(), {}) if source.file else {}
        spans = sorted({(start, count) for spans in found.values() for start, count in spans if count})
        return replace(source, excluded=tuple(spans)) if spans else source


def read_documents(path: str) -> dict[str, int]:
    """Each `FILE:LINE`, with its line in this file."""
    content = read_small(_FLAG, path, _MOST_MEBIBYTES, "filter the corpus, and preprocess it again")
    documents: dict[str, int] = {}
    try:
        lines = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").readlines()
    except UnicodeError:
        raise InputError(f"{_FLAG} {path} is not UTF-8 text; save it as that") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if match := re.fullmatch(r"([^#\0][^\0]*?)\s*:\s*0*([1-9][0-9]{0,17})", line):
            documents.setdefault(f"{match[1]}:{match[2]}", number)
        elif line and not line.startswith("#"):
            raise InputError(
                f"{path}:{number}: {_FLAG} needs a raw file and a line from 1 on, such as shard-07.jsonl:1234, not "
                f"{line[:60]!r}"
            )
    return documents


def _named(word: str, names: Sequence[str]) -> list[int]:
    """The places of the names that `word` means: as it is spelled, as another path to it, or as the end of its path."""
    for matches in (
        lambda name: name == word,
        lambda name: os.path.abspath(name) == os.path.abspath(os.path.expanduser(word)),
        lambda name: name.endswith(f"/{word}") or word.endswith(f"/{os.path.normpath(name)}"),
    ):
        if found := [place for place, name in enumerate(names) if matches(name)]:
            return found
    return []


def require_one_meaning(documents: Iterable[str], files: Iterable[TokenFile]) -> None:
    """The end of a path may fit several raw files."""
    names = sorted({name for file in files for name in Origins(file).names})
    for word in {document.rpartition(":")[0] for document in documents}:
        if len(meant := {os.path.abspath(names[place]) for place in _named(word, names)}) > 1:
            raise InputError(f"{_FLAG}: {word} could be {' or '.join(sorted(meant)[:2])}; give more of its path")


def _search(file: TokenFile, documents: list[str]) -> dict[str, list[Span]]:
    """Only those are listed that name one of its raw files, or the token file itself."""
    by_file: dict[str, list[int]] = {}
    for name, _, number in (document.rpartition(":") for document in documents):
        by_file.setdefault(name, []).append(int(number))
    origins = Origins(file) if documents else None
    found, wanted = dict[str, list[Span]](), dict[tuple[int, int], list[str]]()
    for name, lines in by_file.items():
        if _named(name, [file.bin]):
            found |= {f"{name}:{n}": [file.document_span(n - 1)] if n <= file.documents else [] for n in lines}
        for place in _named(name, origins.names if origins else []):
            for line in lines:
                found[f"{name}:{line}"] = []
                wanted.setdefault((place, line), []).append(f"{name}:{line}")
    if origins and wanted:
        lines_wanted = np.array([line for _, line in wanted], np.uint64)
        for start in range(0, file.sequences, _RECORDS_AT_ONCE):
            records = origins.records(start, _RECORDS_AT_ONCE)
            for at in np.flatnonzero(np.isin(records["line"], lines_wanted)).tolist():
                for document in wanted.get(records[at].tolist()[:2], ()):
                    found[document] += file.sequence_spans([range(start + at, start + at + 1)])
    return found
