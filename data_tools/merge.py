"""`merge`: join token files, keeping their documents' boundaries."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_tools.copies import distinct_token_files
from data_tools.writer import STRETCH, TokenWriter
from megatron_ext.common import text
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.files import naming
from megatron_ext.data.token_file import Info, TokenFile


class PartOutput(NamedTuple):
    """The output of one `preprocess --part`."""

    prefix: str
    number: int
    parts: int
    # A digest of the files that were dealt out. Empty if it is not known.
    deal: str
    key: str


def _open(inputs: Sequence[str], output: str) -> list[TokenFile]:
    files, problems = {}, list[str]()
    for word in inputs:
        pattern = os.path.join(glob.escape(word), "*.idx") if os.path.isdir(word) else word
        if os.path.isdir(word):
            problems += _unfinished(word)
        for path in sorted(glob.glob(pattern)) or [word]:
            with collect(problems):
                file = TokenFile(path)
                files[os.path.realpath(file.idx)] = file
    if os.path.realpath(f"{output}.idx") in files:
        problems.append(f"--output-prefix {output} is one of the inputs; give another")
    problems += _part_problems(list(files.values()))
    known = [(file.prefix, file.info) for file in files.values() if file.info]
    for (first, made), (prefix, info) in product(known[:1], known[1:]):
        if _making(info) != _making(made):
            problems.append(
                f"{first} was made by {_describe(made)}; {prefix} by {_describe(info)}. Preprocess them alike"
            )
    if problems:
        raise InputError(*problems[:10])
    return list(files.values())


def _unfinished(folder: str) -> list[str]:
    """Tokens without an index, which the folder's `*.idx` would pass over."""
    paths = sorted(Path(folder).glob("*.bin")) + sorted(Path(folder).glob("*.bin.partial"))
    lone = [path for path in paths if not os.path.exists(str(path).removesuffix(".partial")[:-3] + "idx")]
    return [f"{path} has no index; finish its preprocess, or remove it" for path in lone]


def _making(info: Info) -> tuple[object, ...]:
    return info.tokenizer_fingerprint, info.append_eod, info.bos


def _describe(info: Info) -> str:
    return f"{info.tokenizer}, --append-eod {info.append_eod}, --prepend-bos {info.bos is not None}"


def _part_of(file: TokenFile) -> PartOutput | None:
    """Version 1 of the metadata does not say, but slurm/preprocess.sbatch puts it in the name."""
    named = re.search(r"part-(\d{5})-of-(\d{5})_(.*)_document$", file.prefix)
    key = named[3] if named else ""
    if file.info and file.info.part:
        return PartOutput(file.prefix, *file.info.part, key)
    return PartOutput(file.prefix, int(named[1]), int(named[2]), "", key) if named else None


def _part_problems(files: list[TokenFile]) -> Iterator[str]:
    """Parts hold each input file once only if all of them are there, once each, and were dealt from one list."""
    if not (parts := [part for file in files if (part := _part_of(file))]):
        return
    if len({(part.parts, part.key) for part in parts}) > 1:
        yield "--input has parts of several arrays or keys; give one, as in 'DIR/part-*-of-00064_text_document.idx'"
        return
    count, deals = parts[0].parts, Counter(part.deal for part in parts if part.deal)
    usual = max(deals, key=deals.__getitem__, default="")
    if odd := [part.prefix for part in parts if part.deal not in ("", usual)]:
        other = next(part.prefix for part in parts if part.deal == usual)
        yield (
            f"{', '.join(odd[:5])} came from another list of input files, or another --text-unit, than {other}, so "
            "files would be lost or doubled; run all parts again on one --input"
        )
    indices = Counter(part.number for part in parts)
    if twice := [part.prefix for part in parts if indices[part.number] > 1]:
        yield f"--input has a part twice: {', '.join(twice[:6])}; give each once"
    if absent := sorted(set(range(count)) - set(indices)):
        yield f"--input lacks part {text.ranges(absent)} of {count}; run those tasks again, with PARTS={count}"


def _document_starts(files: list[TokenFile]) -> Iterator[np.ndarray]:
    sequences = 0
    yield np.zeros(1, np.int64)
    for file in files:
        yield from (file.document_starts(start, STRETCH) + sequences for start in range(1, file.documents + 1, STRETCH))
        sequences += file.sequences


def merge(inputs: Sequence[str], output: str) -> None:
    files = distinct_token_files(_open(inputs, output))
    with naming(output):
        _join(files, output)


def _join(files: list[TokenFile], output: str) -> None:
    writer = TokenWriter(output, np.result_type(*{file.dtype for file in files}))
    documents, info = sum(file.documents for file in files), files[0].info
    try:
        for file in files:
            for start in range(0, file.tokens, 16 * STRETCH):
                writer.add_tokens(file.read([(start, min(16 * STRETCH, file.tokens - start))]))
            for start in range(0, file.sequences, STRETCH):
                writer.add_lengths(file.lengths(start, STRETCH))
        known = info and all(file.info for file in files)
        merged = replace(info, documents=documents, tokens=writer.tokens, part=None) if info and known else None
        writer.finish(merged, documents, _document_starts(files))
    finally:
        writer.discard()
    print(text.printable(f"{output}: {text.plural(documents, 'document')}, {text.plural(writer.tokens, 'token')}"))
