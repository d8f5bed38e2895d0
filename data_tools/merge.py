"""`merge` and `shuffle`: join token files, keeping their documents' boundaries and origins."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from data_tools import storage
from data_tools.copies import distinct_token_files
from data_tools.documents import STRETCH, Joined
from data_tools.writer import prefix_problems, write
from megatron_ext.common import text
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.objects import is_object_url
from megatron_ext.common.seeds import derive_seed
from megatron_ext.data.token_file import Info, TokenFile


class PartOutput(NamedTuple):
    """The output of one `preprocess --part`."""

    prefix: str
    number: int
    parts: int
    # A digest of the files that were dealt out. Empty if it is not known.
    deal: str
    key: str


def _named(word: str) -> tuple[list[str], bool]:
    """The files that match a glob, or that lie in a folder; and whether it is a folder."""
    if is_object_url(word):
        below = storage.objects_named(word)
        return [url for url, rest in below.items() if rest.count("/") < 2], any(below.values())
    is_folder = os.path.isdir(word)
    return sorted(glob.glob(os.path.join(glob.escape(word), "*") if is_folder else word)), is_folder


def _open(inputs: Sequence[str], output: str) -> list[TokenFile]:
    files, problems = {}, list[str]()
    for word in inputs:
        paths, is_folder = _named(word)
        if is_folder or any(path.endswith(".idx") for path in paths):
            problems += _unfinished(paths)
            paths = [path for path in paths if path.endswith(".idx")]
        for path in paths or [word]:
            with collect(problems):
                file = TokenFile(path)
                files[os.path.realpath(file.idx)] = file
    if os.path.realpath(f"{output}.idx") in files:
        problems.append(f"--output-prefix {output} is one of the inputs; give another")
    problems += prefix_problems(output)
    problems += _part_problems(list(files.values()))
    filled = [file for file in files.values() if file.documents]
    if len(kinds := {bool(file.chats): file.prefix for file in filled}) > 1:
        raise InputError(f"{kinds[True]} holds chats, and {kinds[False]} plain text; blend them with --data-path")
    known = [(file.prefix, file.info) for file in filled if file.info]
    for (first, made), (prefix, info) in product(known[:1], known[1:]):
        if _making(info) != _making(made) or (info.part and made.part and info.seed != made.seed):
            problems.append(
                f"{first} was made by {_describe(made)}; {prefix} by {_describe(info)}. Preprocess them alike"
            )
    if problems:
        raise InputError(*problems[:10])
    parts = {file.prefix: part.number for file in files.values() if (part := _part_of(file))}
    # Parts go in the order of their numbers, whatever their names are.
    return sorted(files.values(), key=lambda file: parts[file.prefix] if len(parts) == len(files) else 0)


def _unfinished(paths: list[str]) -> list[str]:
    """Tokens without an index, which the folder's `*.idx` would pass over."""
    tokens, present = [path for path in paths if path.endswith((".bin", ".bin.partial"))], set(paths)
    lone = [path for path in tokens if path.removesuffix(".partial")[:-3] + "idx" not in present]
    return [f"{path} has no index; finish its preprocess, or remove it" for path in lone]


def _making(info: Info) -> tuple[object, ...]:
    return info.tokenizer_fingerprint, info.append_eod, info.bos, info.chats


def _describe(info: Info) -> str:
    ends = f"--append-eod {info.append_eod}, --prepend-bos {info.bos is not None}"
    how = f"the chat template {derive_seed(info.chats.template) % 2**32:08x}" if info.chats else ends
    order = ", --no-shuffle" if info.seed is None else f", --seed {info.seed}"
    return f"{info.tokenizer}, {how}{order if info.part else ''}"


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
            f"{', '.join(odd[:5])} came from another list of input files than {other}, or with another --text-unit, "
            "--chat-template-kwargs or --parse-special-tokens; run all parts again on one --input, with the same flags"
        )
    indices = Counter(part.number for part in parts)
    if twice := [part.prefix for part in parts if indices[part.number] > 1]:
        yield f"--input has a part twice: {', '.join(twice[:6])}; give each once"
    if absent := sorted(set(range(count)) - set(indices)):
        fix = f"run each again with its --part, or under SLURM with PARTS={count}"
        yield f"--input lacks part {text.ranges(absent)} of {count}; {fix}"


def _document_starts(files: list[TokenFile]) -> Iterator[np.ndarray]:
    sequences = 0
    yield np.zeros(1, np.int64)
    for file in files:
        yield from (file.document_starts(start, STRETCH) + sequences for start in range(1, file.documents + 1, STRETCH))
        sequences += file.sequences


def merge(inputs: Sequence[str], output: str, seed: int | None = None) -> None:
    """With a `seed` it shuffles. So it does without one, if the inputs are the parts of a shuffled whole."""
    files = distinct_token_files(_open(inputs, output))
    info = next((file.info for file in files if file.documents), files[0].info)
    info = info if all(file.info for file in files) else None
    if seed is None and info and all(map(_part_of, files)):
        seed = info.seed
    joined, documents = Joined(files), sum(file.documents for file in files)
    dtype, names = np.result_type(*{file.dtype for file in files}), joined.names or None
    info = replace(info, part=None, seed=seed) if info else None
    if seed is None:
        batches, starts = joined.batches(joins_sentences=False), _document_starts(files)
        print(write(output, dtype, batches, info, names, None, starts, documents).counts(documents))
    else:
        print(write(output, dtype, joined.batches(joins_sentences=True), info, names, (seed, joined.bytes)).counts())
