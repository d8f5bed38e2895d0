"""`preprocess`: tokenize a corpus in parallel, into the same bytes for any number of workers."""

import hashlib
import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from data_tools import corpus, progress, storage
from data_tools.copies import distinct_shards
from data_tools.encoding import (
    Encoded,
    Task,
    bos_of,
    chat_encoder,
    encode,
    frame_of,
    mixture,
    text_encoder,
    tokenizer_of,
)
from data_tools.inputs import find_files
from data_tools.journal import Journal, Mark
from data_tools.workers import pool_of
from data_tools.writer import TokenWriter, info_of, on_disk, prefix_problems
from megatron_ext.common import places, text
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.files import naming, sync_file, try_lock
from megatron_ext.data.token_file import token_type
from megatron_ext.tokenizer import Tokenizer
from megatron_ext.tokenizer.hugging_face import HuggingFace

_LISTED = 10


def _encode_files(task: Task, files: Sequence[str], done: int, workers: int) -> Iterator[Encoded | None]:
    """After the first `done`, in order, with None at the end of each file. Few batches are under way at once."""
    with pool_of(workers) as pool:
        ahead: deque[Future[Encoded] | None] = deque()

        def oldest(keep: int) -> Iterator[Encoded | None]:
            while len(ahead) > keep:
                future = ahead.popleft()
                yield future.result() if future else None

        for number, file in enumerate(files[done:], done):
            reader = corpus.batches(file, task.reading)
            while True:
                try:
                    batch = next(reader, None)
                except InputError:
                    yield from oldest(0)  # so that the files before the damaged one count as finished
                    raise
                ahead.append(pool.submit(encode, task, number, batch) if batch else None)
                yield from oldest(4 * workers)
                if batch is None:
                    break
        yield from oldest(0)


def _settings(task: Task, tokenizer: Tokenizer) -> str:
    """Adding --skip-bad-lines or raising the limit is how a stopped run is mended, so neither starts it afresh."""
    usual = (task.reading.keys, task.text_unit, tokenizer.kind, tokenizer.fingerprint, task.append_eod)
    return ascii((*usual, *[bos_of(task)] * task.prepend_bos, *_options(task)))


def _options(task: Task) -> list[object]:
    """Those that are given, so that a journal or a part from before they existed is still known."""
    return list(filter(None, (task.template_options, task.parse_special_tokens)))


def _rendering(tokenizer: Tokenizer) -> str:
    """What chats depend on beyond the vocabulary."""
    tokens = (tokenizer.named_tokens(), tokenizer.special_tokens()) if isinstance(tokenizer, HuggingFace) else ()
    return hashlib.sha256(ascii((dict(tokenizer.chat_templates), *tokens)).encode()).hexdigest()


class _Output:
    """One token file for each key, the list of bad lines, and the journal that ties them together."""

    def __init__(self, task: Task, tokenizer: Tokenizer, prefix: str, files: Sequence[str]) -> None:
        self.task, self.tokenizer, self._names = task, tokenizer, list(map(places.absolute, files))
        self.journal = Journal(on_disk(prefix), _settings(task, tokenizer), files)
        self.bad_list = open(f"{on_disk(prefix)}.skipped.txt", "ab")  # noqa: SIM115
        if try_lock(self.bad_list) is False:
            raise InputError(f"another preprocess is writing --output-prefix {prefix}; wait, or give another prefix")
        prefixes = [f"{prefix}_{key}_document" for key in task.reading.keys]
        dtype, zeros = token_type(tokenizer.size), [0] * len(prefixes)
        mark = self.journal.read()
        if mark and not all(
            map(TokenWriter.holds, prefixes, mark.documents, (n * dtype.itemsize for n in mark.tokens))
        ):
            mark = None
        rendering = _rendering(tokenizer)
        mark = mark if mark and mark.rendering in ("", rendering) else None
        self.mark = replace(mark or Mark(0, zeros, zeros, zeros), rendering=rendering)
        self.journal.write(self.mark)
        self.writers = list(map(TokenWriter, prefixes, [dtype] * len(zeros), self.mark.documents, self.mark.tokens))
        self.empty, self.bad_lines = list(self.mark.empty), self.mark.bad_lines
        self.remarks, self.first_bad_line = Counter(self.mark.remarks), ""
        self.bad_list.truncate(self.mark.bad_list_bytes)
        self.bad_list.seek(0, os.SEEK_END)
        self._committed = 0.0

    def add(self, encoded: Encoded) -> None:
        for key, (writer, (documents, empty)) in enumerate(zip(self.writers, encoded.columns, strict=True)):
            if len(documents.lengths) and writer.sequences and writer.has_mask != (documents.mask is not None):
                raise mixture(f"{encoded.path}:{documents.origins['line'][0]}", self.task.reading.keys[key])
            writer.add(documents)
            self.empty[key] += empty
        self.remarks += encoded.remarks
        self.first_bad_line = self.first_bad_line or "".join(f", as {line}" for line in encoded.bad_lines[:1])
        self.bad_lines += len(encoded.bad_lines)
        self.bad_list.writelines(f"{text.printable(line)}\n".encode() for line in encoded.bad_lines)

    def end_shard(self) -> None:
        documents, tokens = [w.sequences for w in self.writers], [w.tokens for w in self.writers]
        bad = self.bad_lines, self.bad_list.tell()
        chats = dict(self.remarks), self.mark.rendering
        self.mark = Mark(self.mark.shards + 1, documents, tokens, list(self.empty), *bad, *chats)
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
        task, plain = self.task, info_of(self.task.tokenizer, self.tokenizer)
        plain = replace(plain, append_eod=task.append_eod, bos=bos_of(task), part=part, seed=task.seed)
        self.commit()  # a shuffle that is cut short then needs no tokenizing again
        for writer, empty in zip(self.writers, self.empty, strict=True):
            info = replace(plain, append_eod=False, chats=chat_encoder(task).stored) if writer.has_mask else plain
            writer.finish_in_order(info, self._names)
            print(writer.counts() + (f"; skipped {empty:,} empty" if empty else ""))
        for writer in self.writers:
            writer.discard()
        for remark, count in self.remarks.items():
            print(f"note: {remark}: {count:,}")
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


def run(task: Task, inputs: Sequence[str], prefix: str, workers: int, part: tuple[int, int] | None) -> None:
    problems: list[str] = []
    with collect(problems):
        found = find_files(inputs)
    with collect(problems):
        frame_of(task)
        text_encoder(task)
        if task.tokenizer.chat_template:
            chat_encoder(task)
    if task.bos_token and not task.prepend_bos:
        problems.append("--bos-token needs --prepend-bos")
    with collect(problems):
        problems += prefix_problems(prefix)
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
    return hashlib.sha256(ascii((names, task.text_unit, *_options(task))).encode()).hexdigest()[:16]


def _write(task: Task, files: Sequence[str], prefix: str, workers: int, part: tuple[int, int, str] | None) -> None:
    Path(on_disk(prefix)).parent.mkdir(parents=True, exist_ok=True)
    output = _Output(task, tokenizer_of(task.tokenizer), prefix, files)
    try:
        _fill(output, files, workers)
        if not part and not any(writer.sequences for writer in output.writers):
            output.mark = replace(output.mark, shards=0)
            raise InputError(
                f"--input holds no text under --json-keys {' '.join(task.reading.keys)}: "
                f"{sum(output.empty):,} texts are empty, and {output.bad_lines:,} lines are bad{output.first_bad_line}"
            )
    except BaseException:
        with suppress(OSError):
            output.abandon()
        raise
    output.finish(part)


def _fill(output: _Output, files: Sequence[str], workers: int) -> None:
    done, sizes = output.mark.shards, [storage.status(file).size for file in files]
    if done:
        print(f"going on after {done} of {text.plural(len(files), 'file')}, which an earlier try finished")
    before = sum(sizes[:done])
    with (
        progress.bar(sum(sizes), "B", before) as bar,
        closing(_encode_files(output.task, files, done, workers)) as results,  # type: ignore[type-var]
    ):
        for encoded in results:
            if encoded is None:
                before += sizes[output.mark.shards]
                output.end_shard()
            else:
                output.add(encoded)
                bar.update(before + encoded.bytes_read - bar.n)
