"""`merge`: join token files, keeping their documents' boundaries."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from data_tools.writer import STRETCH, TokenWriter
from megatron_ext import text
from megatron_ext.data.token_file import TokenFile
from megatron_ext.errors import InputError, collect


def _open(inputs: Sequence[str], output: str) -> list[TokenFile]:
    files, problems = {}, list[str]()
    for word in inputs:
        pattern = os.path.join(glob.escape(word), "*.idx") if os.path.isdir(word) else word
        for path in sorted(glob.glob(pattern)) or [word]:
            with collect(problems):
                file = TokenFile(path)
                files[os.path.realpath(file.idx)] = file
    if os.path.realpath(f"{output}.idx") in files:
        problems.append(f"--output-prefix {output} is one of the inputs; give another")
    problems += _absent_parts([file.prefix for file in files.values()])
    known = [file for file in files.values() if file.info]
    for file in known[1:]:
        first, info = known[0].info, file.info
        if (
            first
            and info
            and (first.tokenizer_fingerprint, first.append_eod) != (info.tokenizer_fingerprint, info.append_eod)
        ):
            problems.append(
                f"{known[0].prefix} was made by {first.tokenizer}, --append-eod {first.append_eod}; {file.prefix} by "
                f"{info.tokenizer}, --append-eod {info.append_eod}. Preprocess them alike"
            )
    if problems:
        raise InputError(*problems[:10])
    return list(files.values())


def _absent_parts(prefixes: list[str]) -> list[str]:
    """slurm/preprocess.sbatch numbers its parts, so a task that failed shows as a gap."""
    parts = [match for prefix in prefixes if (match := re.search(r"part-(\d{5})-of-(\d{5})_(.*)_document$", prefix))]
    if len({match.group(2, 3) for match in parts}) > 1:
        return ["--input has parts of several arrays or keys; give one, as in 'DIR/part-*-of-00064_text_document.idx'"]
    count = int(parts[0][2]) if parts else 0
    absent = sorted(set(range(count)) - {int(match[1]) for match in parts})
    return [f"--input lacks part {text.ranges(absent)} of {count}; run those tasks again, with PARTS={count}"] * bool(
        absent
    )


def _document_starts(files: list[TokenFile]) -> Iterator[np.ndarray]:
    sequences = 0
    yield np.zeros(1, np.int64)
    for file in files:
        yield from (file.document_starts(start, STRETCH) + sequences for start in range(1, file.documents + 1, STRETCH))
        sequences += file.sequences


def merge(inputs: Sequence[str], output: str) -> None:
    files = _open(inputs, output)
    writer = TokenWriter(output, np.result_type(*{file.dtype for file in files}))
    documents, info = sum(file.documents for file in files), files[0].info
    try:
        for file in files:
            for start in range(0, file.tokens, 16 * STRETCH):
                writer.add_tokens(file.read([(start, min(16 * STRETCH, file.tokens - start))]))
            for start in range(0, file.sequences, STRETCH):
                writer.add_lengths(file.lengths(start, STRETCH))
        known = info and all(file.info for file in files)
        merged = replace(info, documents=documents, tokens=writer.tokens) if info and known else None
        writer.finish(merged, documents, _document_starts(files))
    finally:
        writer.discard()
    print(text.printable(f"{output}: {text.plural(documents, 'document')}, {text.plural(writer.tokens, 'token')}"))
