"""The documents that a run must not learn: from the lines that name them to their places in the token files."""

import io
import os
import re
from collections.abc import Collection, Iterable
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
    # By the spelling of a file in `documents`, the names that it has been found to mean.
    meanings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        there = {name for found in self.found.values() for name, spans in found.items() if spans}
        return [name for name in self.documents if name not in there]

    def within(self, files: Iterable[TokenFile]) -> "Excluded":
        """After a search of these files too."""
        wanted = set(self.documents)
        found = {key: {n: spans for n, spans in one.items() if n in wanted} for key, one in self.found.items()}
        distinct = list({file.fingerprint(): file for file in files}.values()) if wanted else []
        is_remote = any(file.is_remote for file in distinct)
        names = places.each(lambda file: [*Origins(file).names, file.bin], distinct, is_remote)
        meanings = self._meanings(name for own in names for name in own)
        by_name: dict[str, list[str]] = {}
        for document in self.documents:
            for name in meanings.get(document.rpartition(":")[0], ()):
                by_name.setdefault(name, []).append(document)

        def search(number: int) -> dict[str, list[Span]]:
            known = found.get(distinct[number].fingerprint(), {})
            unknown = [[one for one in by_name.get(name, ()) if one not in known] for name in names[number]]
            return known | _search(distinct[number], unknown)

        results = places.each(search, range(len(distinct)), is_remote)
        _require_one_text(distinct, results)
        found |= {file.fingerprint(): result for file, result in zip(distinct, results, strict=True)}
        return Excluded(self.documents, {key: one for key, one in found.items() if one}, meanings)

    def _meanings(self, names: Iterable[str]) -> dict[str, list[str]]:
        by_ending: dict[str, set[str]] = {}
        for name in names:
            by_ending.setdefault(os.path.basename(name), set()).add(name)
        meanings = {}
        for word in {document.rpartition(":")[0] for document in self.documents}:
            before = self.meanings.get(word, [])
            meant = sorted({*before, *_named(word, {*before, *by_ending.get(os.path.basename(word), ())})})
            if meant != before and len(set(map(os.path.abspath, meant))) > 1:
                raise InputError(f"{_FLAG}: {word} could be {' or '.join(meant[:2])}; give more of its path")
            meanings[word] = meant
        return meanings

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
        if match := re.fullmatch(r"([^#\0][^\0]*?)\s*:\s*0*([1-9][0-9]{0,17})(\s+#.*)?", line):
            documents.setdefault(f"{match[1]}:{match[2]}", number)
        elif line and not line.startswith("#"):
            raise InputError(
                f"{path}:{number}: {_FLAG} needs a raw file and a line from 1 on, such as shard-07.jsonl:1234, not "
                f"{line[:60]!r}"
            )
    return documents


def _named(word: str, names: Collection[str]) -> list[str]:
    """Those that `word` means: as it is spelled, as another path to it, or as the end of its path."""
    for matches in (
        lambda name: name == word,
        lambda name: os.path.abspath(name) == os.path.abspath(os.path.expanduser(word)),
        lambda name: name.endswith(f"/{word}") or word.endswith(f"/{os.path.normpath(name)}"),
    ):
        if found := list(filter(matches, names)):
            return found
    return []


def _search(file: TokenFile, documents: list[list[str]]) -> dict[str, list[Span]]:
    """`documents` has a list for each of its raw files, and a last one of those that name the token file itself."""
    found: dict[str, list[Span]] = {document: [] for own in documents for document in own}
    wanted: dict[tuple[int, int], list[str]] = {}
    for place, own in enumerate(documents):
        for document in own:
            number = int(document.rpartition(":")[2])
            if place < len(documents) - 1:
                wanted.setdefault((place, number), []).append(document)
            elif number <= file.documents:
                found[document].append(file.document_span(number - 1))
    if wanted:
        origins, lines = Origins(file), np.array([line for _, line in wanted], np.uint64)
        for start in range(0, file.sequences, _RECORDS_AT_ONCE):
            records = origins.records(start, _RECORDS_AT_ONCE)
            for at in np.flatnonzero(np.isin(records["line"], lines)).tolist():
                for document in wanted.get(records[at].tolist()[:2], ()):
                    found[document] += file.sequence_spans([range(start + at, start + at + 1)])
    return found


def _require_one_text(files: list[TokenFile], results: list[dict[str, list[Span]]]) -> None:
    """One path may have held one raw file after another."""
    seen: dict[str, tuple[TokenFile, list[Span]]] = {}
    for file, found in zip(files, results, strict=True):
        for document, spans in found.items():
            other, theirs = seen.setdefault(document, (file, spans)) if spans else (file, spans)
            if other is not file and not np.array_equal(file.read(spans), other.read(theirs)):
                ways = (f"{one.bin}:{one.document_at(own[0][0]) + 1}" for one, own in ((other, theirs), (file, spans)))
                raise InputError(
                    f"{_FLAG}: {document} is another text in each of two sources; write {' or '.join(ways)}"
                )
