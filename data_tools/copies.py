"""Inputs that repeat one another. `--split` would take its validation documents from the copy."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple

import xxhash

from data_tools import corpus, storage
from data_tools.documents import BATCH_TOKENS
from data_tools.inputs import some
from data_tools.workers import pool_of
from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import StoreError
from megatron_ext.data.token_file import TokenFile

# Inputs are read further only if this much of their beginnings is the same.
_FIRST_DOCUMENTS, _FIRST_TOKENS = 16, 4096


class Content(NamedTuple):
    # In documents or in tokens. 0 for an input that is empty, or that cannot be compared.
    length: int = 0
    digest: str = ""


# The content of each of the named inputs, up to a length or else whole.
Measure = Callable[[Sequence[str], int | None], Iterable[Content]]


def distinct_shards(files: Sequence[str], own: range, reading: corpus.Reading, workers: int) -> list[str]:
    """The `own` files, less those whose documents an earlier one of `files` has, in any format or compression."""
    if len(files) < 2 or not own:
        return [files[index] for index in own]
    with pool_of(workers) as pool:

        def measure(paths: Sequence[str], most: int | None) -> Iterator[Content]:
            chunk = min(64, 1 + len(paths) // (4 * workers))
            return pool.map(partial(_documents, reading), paths, repeat(most), chunksize=chunk)

        return _distinct(files[: own.stop], files[own.start : own.stop], measure, _FIRST_DOCUMENTS)


def distinct_token_files(files: Sequence[TokenFile]) -> list[TokenFile]:
    named = {file.prefix: file for file in files}

    def measure(prefixes: Sequence[str], most: int | None) -> Iterator[Content]:
        return (_tokens(named[prefix], most) for prefix in prefixes)

    return [named[prefix] for prefix in _distinct([*named], [*named], measure, _FIRST_TOKENS)]


def _distinct(names: Sequence[str], own: Sequence[str], measure: Measure, beginning: int) -> list[str]:
    """It prints the copies that it leaves out."""
    by_beginning, wanted = defaultdict(list), set(own)
    for name, content in zip(names, measure(names, beginning), strict=True):
        if content.length:
            by_beginning[content].append(name)
    groups = [group for group in by_beginning.values() if len(group) > 1 and not wanted.isdisjoint(group)]
    suspects = [name for group in groups for name in group]
    whole = dict(zip(suspects, measure(suspects, None), strict=True))
    originals: dict[str, str] = {}
    for group in groups:
        firsts: dict[Content, str] = {}
        for name in group:
            if whole[name].length and firsts.setdefault(whole[name], name) != name and name in wanted:
                originals[name] = firsts[whole[name]]
        if len(firsts) > 1:
            _refuse_overlap(firsts, measure)
    if originals:
        pairs = [f"{copy} (of {original})" for copy, original in originals.items()]
        print(text.printable(f"left out, as a copy: {some(pairs)}"), flush=True)
    return [name for name in own if name not in originals]


def _refuse_overlap(names: dict[Content, str], measure: Measure) -> None:
    """As when shards lie beside the file that they were cut from, or were joined into."""
    shortest = min(names)
    longer = [name for content, name in names.items() if content != shortest]
    for name, beginning in zip(longer, measure(longer, shortest.length), strict=True):
        if beginning == shortest:
            raise InputError(
                f"--input {name} begins with all of {names[shortest]}, which would be taken twice; "
                "give either the whole or its pieces"
            )


def _documents(reading: corpus.Reading, path: str, most: int | None) -> Content:
    if not storage.is_file(path):  # a pipe can be read only once
        return Content()
    rows = (
        row for batch in corpus.batches(path, reading) for row in corpus.rows(batch, reading)[0].values() if any(row)
    )
    digest, length = xxhash.xxh3_128(), 0
    try:
        for row in islice(rows, most):
            length += 1
            for document in map(str, row):
                digest.update(f"{len(document)} {document}".encode())
    except (corpus.NoTextUnit, StoreError):
        raise
    except (InputError, OSError):  # it is reported in its turn, once the files before it are finished
        return Content()
    return Content(length, digest.hexdigest())


def _tokens(file: TokenFile, most: int | None) -> Content:
    digest, length = xxhash.xxh3_128(), min(file.tokens, most or file.tokens)
    for start in range(0, length, BATCH_TOKENS):
        span = [(start, min(BATCH_TOKENS, length - start))]
        digest.update(file.read(span).astype("<i8").tobytes() + (file.read_mask(span).tobytes() if file.chats else b""))
    return Content(length, digest.hexdigest())
