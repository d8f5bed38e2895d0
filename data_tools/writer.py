"""Writes a token file in constant memory. Nothing has its final name before all is whole."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from data_tools import storage
from data_tools.documents import STRETCH, Documents, in_batches, numbered
from data_tools.shuffle import shuffled
from megatron_ext.common import objects, places, text
from megatron_ext.common.files import naming, sync_file, unwritable, write_atomically
from megatron_ext.config import schema
from megatron_ext.data import origins
from megatron_ext.data.token_file import HEADER, INFO_SUFFIX, MAGIC, MASK_SUFFIX, TOKEN_TYPES, Info
from megatron_ext.tokenizer import Tokenizer

_PARTIAL = (".bin", ".lengths", origins.SUFFIX, MASK_SUFFIX)


def on_disk(prefix: str) -> str:
    """What is bound for an object store is first written in the temporary folder."""
    if not objects.is_object_url(prefix):
        return prefix
    folder, _, name = prefix.rpartition("/")
    return str(places.private_folder() / f"output-{hashlib.sha256(folder.encode()).hexdigest()[:12]}" / name)


def prefix_problems(prefix: str) -> list[str]:
    if objects.is_object_url(prefix):
        if prefix.endswith("/") or prefix.count("/") < 3:
            return [f"--output-prefix {prefix} names a folder; add the beginning of the files' names"]
        storage.stored(f"{prefix}.idx")  # so that a wrong key or bucket shows before the work
    reason = unwritable(f"{on_disk(prefix)}.bin.partial", is_folder=False)
    return [f"--output-prefix {prefix}: {reason}"] if reason else []


def info_of(flags: schema.TokenizerFlags, tokenizer: Tokenizer) -> Info:
    """Of documents that end with its end token. The writer fills in the counts."""
    fields = asdict(replace(flags, chat_template=""))
    paths = {k: os.path.abspath(v) for k, v in fields.items() if schema.FLAGS[k].path and os.path.exists(v)}
    return Info(tokenizer.describe(), tokenizer.fingerprint, fields | paths, True, 0, 0, tokenizer.eod)


class TokenWriter:
    def __init__(
        self, prefix: str, dtype: np.dtype, sequences: int = 0, tokens: int = 0, partial: str = "partial"
    ) -> None:
        """Goes on after the first `sequences` and `tokens` of an unfinished file."""
        self.prefix, self.dtype, self.sequences, self.tokens = prefix, dtype, sequences, tokens
        self._stem, self._partial = on_disk(prefix), partial
        Path(self._stem).parent.mkdir(parents=True, exist_ok=True)
        self._files = [open(f"{self._stem}{ending}.{partial}", "ab") for ending in _PARTIAL]  # noqa: SIM115
        self._bin, self._lengths, self._origins, self._mask = self._files
        self.has_mask = bool(tokens and self._mask.tell())
        # An earlier release kept no origins. The zeros that fill their place mean that they are unknown.
        sizes = (tokens * dtype.itemsize, sequences * 4, sequences * origins.RECORD.itemsize, tokens * self.has_mask)
        for file, size in zip(self._files, sizes, strict=True):
            file.truncate(size)

    @staticmethod
    def holds(prefix: str, sequences: int, token_bytes: int) -> bool:
        """Whether an unfinished file has this much."""
        sizes = {f"{on_disk(prefix)}.bin.partial": token_bytes, f"{on_disk(prefix)}.lengths.partial": 4 * sequences}
        return all(os.path.exists(path) and os.path.getsize(path) >= size for path, size in sizes.items())

    def add(self, documents: Documents) -> None:
        self.add_tokens(documents.tokens)
        self.add_lengths(documents.lengths)
        self._origins.write(documents.origins.tobytes())
        if documents.mask is not None:
            self._mask.write(documents.mask.data)
            self.has_mask = True

    def add_tokens(self, tokens: np.ndarray) -> None:
        self._bin.write(tokens.astype(self.dtype, copy=False).data)
        self.tokens += len(tokens)

    def add_lengths(self, lengths: np.ndarray) -> None:
        self._lengths.write(lengths.astype("<i4", copy=False).data)
        self.sequences += len(lengths)

    @property
    def bytes(self) -> int:
        return self.tokens * (self.dtype.itemsize + self.has_mask) + self.sequences * (4 + origins.RECORD.itemsize)

    def counts(self, documents: int | None = None) -> str:
        whole = text.plural(documents or self.sequences, "chat" if self.has_mask else "document")
        return text.printable(f"{self.prefix}: {whole}, {text.plural(self.tokens, 'token')}")

    def sync(self) -> None:
        for file in self._files:
            sync_file(file)

    def discard(self) -> None:
        for file in self._files:
            file.close()
            Path(file.name).unlink(missing_ok=True)

    def documents(self) -> Iterator[Documents]:
        """What has been added, numbered in that order."""
        self.sync()
        with ExitStack() as stack:
            tokens, _, records, mask = (stack.enter_context(open(file.name, "rb")) for file in self._files)
            for stretch, lengths in enumerate(self._stored_lengths()):
                whence = numbered(np.fromfile(records, origins.RECORD, len(lengths)), stretch * STRETCH)
                for own in in_batches(lengths):
                    count = int(lengths[own].sum(dtype=np.int64))
                    marks = np.fromfile(mask, np.uint8, count) if self.has_mask else None
                    yield Documents(np.fromfile(tokens, self.dtype, count), lengths[own], whence[own], marks)

    def finish(
        self,
        info: Info | None,
        documents: int,
        document_starts: Iterable[np.ndarray] | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        """Without `document_starts`, each sequence is a document. `names` are those of the origins' files."""
        self.sync()
        whole = {".bin": self._bin.name} | ({MASK_SUFFIX: self._mask.name} if self.has_mask else {})
        try:
            if names is not None:
                whole[origins.SUFFIX] = self._write_origins(names, is_shuffled=bool(info and info.seed is not None))
            if info:
                whole[INFO_SUFFIX] = f"{self._stem}{INFO_SUFFIX}.{self._partial}"
                content = replace(info, documents=documents, tokens=self.tokens).dumps().encode()
                write_atomically(Path(whole[INFO_SUFFIX]), content)
            whole[".idx"] = self._write_index(documents, document_starts)
            # Without its index, no reader takes the file for whole. So the old one goes first, and the new one last.
            for ending in (".idx", INFO_SUFFIX, origins.SUFFIX, MASK_SUFFIX):
                places.place(self.prefix + ending).unlink(missing_ok=True)
            for ending, path in whole.items():
                _publish(path, self.prefix + ending)
        finally:
            for path in set(whole.values()) - {file.name for file in self._files}:
                Path(path).unlink(missing_ok=True)
        self.discard()

    def finish_in_order(self, info: Info, names: Sequence[str]) -> None:
        """Shuffled, if `info` has a seed. The unfinished file then stays, for `discard`."""
        if info.seed is None:
            self.finish(info, self.sequences, names=names)
        else:
            write(self.prefix, self.dtype, self.documents(), info, names, (info.seed, self.bytes))

    def _write_origins(self, names: Sequence[str], is_shuffled: bool) -> str:
        with open(f"{self._origins.name}.whole", "wb") as file, open(self._origins.name, "rb") as records:
            file.write(origins.HEADER.pack(origins.MAGIC, origins.VERSION, self.sequences, self.tokens))
            for start in range(0, self.sequences, STRETCH):
                stretch = np.fromfile(records, origins.RECORD, STRETCH)
                file.write((stretch if is_shuffled else numbered(stretch, start)).tobytes())
            file.write(json.dumps(names).encode())
            sync_file(file)
        return file.name

    def _write_index(self, documents: int, document_starts: Iterable[np.ndarray] | None) -> str:
        code = next(code for code, name in TOKEN_TYPES.items() if np.dtype(name) == self.dtype)
        every = (np.arange(i, min(i + STRETCH, documents + 1)) for i in range(0, documents + 1, STRETCH))
        with open(f"{self._stem}.idx.{self._partial}", "wb") as index:
            index.write(HEADER.pack(MAGIC, 1, code, self.sequences, documents + 1))
            index.writelines(lengths.data for lengths in self._stored_lengths())
            offset = 0
            for lengths in self._stored_lengths():
                sizes = lengths.astype("<i8") * self.dtype.itemsize
                index.write((offset + sizes.cumsum() - sizes).data)
                offset += int(sizes.sum())
            index.writelines(starts.astype("<i8").data for starts in document_starts or every)
            sync_file(index)
        return index.name

    def _stored_lengths(self) -> Iterator[np.ndarray]:
        with open(self._lengths.name, "rb") as file:
            while content := file.read(4 * STRETCH):
                yield np.frombuffer(content, "<i4")


def _publish(path: str, target: str) -> None:
    if not objects.is_object_url(target):
        os.replace(path, target)
        return
    with open(path, "rb") as file, objects.Writer(target) as writer:
        shutil.copyfileobj(file, writer, 2**23)


def write(
    prefix: str,
    dtype: np.dtype,
    batches: Iterable[Documents],
    info: Info | None,
    names: Sequence[str] | None,
    shuffle: tuple[int, int] | None = None,
    document_starts: Iterable[np.ndarray] | None = None,
    documents: int | None = None,
) -> TokenWriter:
    """A whole token file. `shuffle` is the seed, and about the bytes of all batches."""
    writer = TokenWriter(prefix, dtype, partial="next.partial")
    if shuffle:
        batches = shuffled(batches, shuffle[1], shuffle[0], Path(f"{on_disk(prefix)}.piles.partial"))
    try:
        with naming(prefix):
            for batch in batches:
                writer.add(batch)
            writer.finish(info, documents or writer.sequences, document_starts, names)
    finally:
        writer.discard()
    return writer
