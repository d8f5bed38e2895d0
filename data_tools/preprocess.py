"""`preprocess`: tokenize a corpus in parallel, into the same bytes for any number of workers."""

import hashlib
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data_tools import corpus
from data_tools.copies import distinct_shards
from data_tools.inputs import find_files
from data_tools.journal import Journal, Mark
from data_tools.workers import pool_of
from data_tools.writer import TokenWriter
from megatron_ext.common import text
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.files import naming, sync_file, try_lock, unwritable
from megatron_ext.config import schema
from megatron_ext.data.token_file import Info, token_type
from megatron_ext.tokenizer import Tokenizer, load_tokenizer

_LISTED = 10
_tokenizer = cache(load_tokenizer)


@dataclass(frozen=True)
class Task:
    reading: corpus.Reading
    tokenizer: schema.TokenizerFlags
    append_eod: bool
    prepend_bos: bool
    # Its spelling, where it is not the tokenizer's own.
    bos_token: str

    @property
    def text_unit(self) -> str:
        """As journals and parts record it. It is left out only where no file is plain text."""
        return self.reading.text_unit or "line"


@dataclass(frozen=True)
class Encoded:
    # For each key: the tokens, the documents' lengths, and the number of empty texts.
    columns: list[tuple[np.ndarray, np.ndarray, int]]
    bad_lines: list[str]
    bytes_read: int


@cache
def _bos(task: Task) -> int | None:
    tokenizer = _tokenizer(task.tokenizer)
    if not task.prepend_bos:
        return None
    bos = tokenizer.id_of("--bos-token", task.bos_token) if task.bos_token else tokenizer.own_bos()
    if bos is None:
        raise InputError(f"--prepend-bos: {tokenizer.describe()} has no start token; name one with --bos-token")
    return bos


@cache
def _frame(task: Task) -> tuple[list[int], list[int]]:
    """The tokens to put before and after a document. A start token that the tokenizer adds by itself is not doubled."""
    tokenizer, bos = _tokenizer(task.tokenizer), _bos(task)
    (own,) = tokenizer.encode([""])
    (sample,) = tokenizer.encode(["0"]) if own else [[]]
    return [bos] if bos is not None and sample[:1] != [bos] else [], [tokenizer.eod] if task.append_eod else []


def encode(task: Task, batch: corpus.RawBatch) -> Encoded:
    tokenizer = _tokenizer(task.tokenizer)
    # The one kind that can refuse a text.
    rows, bad_lines = corpus.rows(batch, task.reading, tokenizer.encode if tokenizer.kind == "NullTokenizer" else None)
    columns, (first, last) = [], _frame(task)
    for key in range(len(task.reading.keys)):
        encoded = tokenizer.encode([row[key] for row in rows if row[key]])
        documents = [first + ids + last * (ids[-1] != tokenizer.eod) for ids in encoded if ids]
        lengths = np.fromiter(map(len, documents), "<i4", len(documents))
        tokens = np.fromiter(chain.from_iterable(documents), token_type(tokenizer.size), int(lengths.sum()))
        columns.append((tokens, lengths, len(rows) - len(documents)))
    return Encoded(columns, bad_lines, batch.bytes_read)


def _encode_files(task: Task, files: Sequence[str], workers: int) -> Iterator[Encoded | None]:
    """In order, with None at the end of each file. Few batches are under way at once, so memory stays flat."""
    with pool_of(workers) as pool:
        ahead: deque[Future[Encoded] | None] = deque()

        def oldest(keep: int) -> Iterator[Encoded | None]:
            while len(ahead) > keep:
                future = ahead.popleft()
                yield future.result() if future else None

        for file in files:
            reader = corpus.batches(file, task.reading)
            while True:
                try:
                    batch = next(reader, None)
                except InputError:
                    yield from oldest(0)  # so that the files before the damaged one count as finished
                    raise
                ahead.append(pool.submit(encode, task, batch) if batch else None)
                yield from oldest(4 * workers)
                if batch is None:
                    break
        yield from oldest(0)


class _Output:
    """One token file for each key, the list of bad lines, and the journal that ties them together."""

    def __init__(self, task: Task, tokenizer: Tokenizer, prefix: str, files: Sequence[str]) -> None:
        self.task, self.tokenizer = task, tokenizer
        # Adding --skip-bad-lines or raising the limit is how a stopped run is mended, so neither starts it afresh.
        settings = (task.reading.keys, task.text_unit, tokenizer.kind, tokenizer.fingerprint, task.append_eod)
        self.journal = Journal(prefix, ascii(settings if _bos(task) is None else (*settings, _bos(task))), files)
        self.bad_list = open(f"{prefix}.skipped.txt", "ab")  # noqa: SIM115
        if try_lock(self.bad_list) is False:
            raise InputError(f"another preprocess is writing --output-prefix {prefix}; wait, or give another prefix")
        prefixes = [f"{prefix}_{key}_document" for key in task.reading.keys]
        dtype, zeros = token_type(tokenizer.size), [0] * len(prefixes)
        mark = self.journal.read()
        if mark and not all(map(_holds, prefixes, mark.documents, (n * dtype.itemsize for n in mark.tokens))):
            mark = None
        self.mark = mark or Mark(0, zeros, zeros, zeros)
        self.journal.write(self.mark)
        self.writers = list(map(TokenWriter, prefixes, [dtype] * len(zeros), self.mark.documents, self.mark.tokens))
        self.empty, self.bad_lines = list(self.mark.empty), self.mark.bad_lines
        self.bad_list.truncate(self.mark.bad_list_bytes)
        self.bad_list.seek(0, os.SEEK_END)
        self._committed = 0.0

    def add(self, encoded: Encoded) -> None:
        for key, (tokens, lengths, empty) in enumerate(encoded.columns):
            self.writers[key].add_tokens(tokens)
            self.writers[key].add_lengths(lengths)
            self.empty[key] += empty
        self.bad_lines += len(encoded.bad_lines)
        self.bad_list.writelines(f"{text.printable(line)}\n".encode() for line in encoded.bad_lines)

    def end_shard(self) -> None:
        documents, tokens = [w.sequences for w in self.writers], [w.tokens for w in self.writers]
        self.mark = Mark(
            self.mark.shards + 1, documents, tokens, list(self.empty), self.bad_lines, self.bad_list.tell()
        )
        # Syncing after each of a million small files would take longer than tokenizing them.
        if time.monotonic() - self._committed > 0.5:
            self.commit()

    def commit(self) -> None:
        for writer in self.writers:
            writer.sync()
        sync_file(self.bad_list)
        self.journal.write(self.mark)
        self._committed = time.monotonic()

    def abandon(self) -> None:
        """Keep the finished shards for the next try. With none, leave nothing behind."""
        if self.mark.shards:
            self.commit()
            return
        for writer in self.writers:
            writer.discard()
        self.bad_lines = 0
        self._tidy()

    def finish(self, part: tuple[int, int, str] | None) -> None:
        flags = self.task.tokenizer
        paths = {k: os.path.abspath(v) for k, v in asdict(flags).items() if schema.FLAGS[k].path and os.path.exists(v)}
        made_by = (self.tokenizer.describe(), self.tokenizer.fingerprint, asdict(replace(flags, **paths)))  # type: ignore[arg-type]
        for writer, empty in zip(self.writers, self.empty, strict=True):
            info = Info(*made_by, self.task.append_eod, writer.sequences, writer.tokens)
            writer.finish(replace(info, eod=self.tokenizer.eod, bos=_bos(self.task), part=part), writer.sequences)
            counts = f"{text.plural(writer.sequences, 'document')}, {text.plural(writer.tokens, 'token')}"
            print(text.printable(f"{writer.prefix}: {counts}" + (f"; skipped {empty:,} empty" if empty else "")))
        self._tidy()
        if self.bad_lines:
            print(text.printable(f"skipped {text.plural(self.bad_lines, 'bad line')}, listed in {self.bad_list.name}:"))
            with open(self.bad_list.name, encoding="utf-8") as listed:
                print("".join(f"  {line}" for line in islice(listed, _LISTED)), end="")

    def _tidy(self) -> None:
        self.journal.path.unlink()
        if not self.bad_lines:
            os.unlink(self.bad_list.name)
        self.bad_list.close()


def _holds(prefix: str, documents: int, token_bytes: int) -> bool:
    sizes = zip(TokenWriter.partial_files(prefix), (token_bytes, 4 * documents), strict=True)
    return all(os.path.exists(path) and os.path.getsize(path) >= size for path, size in sizes)


def run(task: Task, inputs: Sequence[str], prefix: str, workers: int, part: tuple[int, int] | None) -> None:
    problems: list[str] = []
    with collect(problems):
        found = find_files(inputs)
    with collect(problems):
        _frame(task)
    if task.bos_token and not task.prepend_bos:
        problems.append("--bos-token needs --prepend-bos")
    if reason := unwritable(f"{prefix}.journal.json", is_folder=False):
        problems.append(f"--output-prefix {prefix}: {reason}")
    problems += [f"--json-keys {key!r} cannot be part of a file's name" for key in task.reading.keys if "/" in key]
    if problems:
        raise InputError(*problems)
    print(found.report(), flush=True)
    (index, count), files = part or (0, 1), found.files
    own = range(len(files) * index // count, len(files) * (index + 1) // count)
    if part:
        print(f"part {index} of {count} takes {len(own):,} of them", flush=True)
    shards = distinct_shards(files, own, task.reading, workers)
    with naming(prefix):
        _write(task, shards, prefix, workers, (index, count, _deal(task, files)) if part else None)


def _deal(task: Task, files: Sequence[str]) -> str:
    """Equal for the parts of one array, even if the corpus has moved between two of them, or a shard was mended."""
    root = os.path.commonpath([Path(file).absolute().parent for file in files])
    names = [os.path.relpath(file, root) for file in files]
    return hashlib.sha256(ascii((names, task.text_unit)).encode()).hexdigest()[:16]


def _write(task: Task, files: Sequence[str], prefix: str, workers: int, part: tuple[int, int, str] | None) -> None:
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    output = _Output(task, _tokenizer(task.tokenizer), prefix, files)
    try:
        _fill(output, files, workers)
        if not part and not any(writer.sequences for writer in output.writers):
            output.mark = replace(output.mark, shards=0)
            raise InputError(
                f"--input holds no text under --json-keys {' '.join(task.reading.keys)}: "
                f"{sum(output.empty):,} texts are empty, and {output.bad_lines:,} lines are bad"
            )
    except BaseException:
        with suppress(OSError):
            output.abandon()
        raise
    output.finish(part)


def _fill(output: _Output, files: Sequence[str], workers: int) -> None:
    done, sizes = output.mark.shards, [os.path.getsize(file) for file in files]
    if done:
        print(f"going on after {done} of {text.plural(len(files), 'file')}, which an earlier try finished")
    before = sum(sizes[:done])
    # In a log file, one line a minute.
    pace: dict[str, Any] = (
        {} if sys.stderr.isatty() else {"mininterval": 60, "maxinterval": 60, "delay": 60, "ncols": 0}
    )
    tqdm.monitor_interval = 0
    with (
        tqdm(total=sum(sizes), initial=before, unit="B", unit_scale=True, **pace) as bar,
        closing(_encode_files(output.task, files[done:], workers)) as results,  # type: ignore[type-var]
    ):
        for encoded in results:
            if encoded is None:
                before += sizes[output.mark.shards]
                output.end_shard()
            else:
                output.add(encoded)
                bar.update(before + encoded.bytes_read - bar.n)
