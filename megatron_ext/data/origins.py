"""`P.origins`: for each document of a token file, the raw file and the line that it came from."""

import json
import struct
from functools import cached_property

import numpy as np

from megatron_ext.common.errors import InputError
from megatron_ext.common.versions import is_readable
from megatron_ext.data import files
from megatron_ext.data.token_file import TokenFile

SUFFIX, MAGIC, VERSION = ".origins", b"ORIGINS\0", 1
# Magic, version, and the token file's sequences and tokens. Then a record for each sequence, and the names in JSON.
HEADER = struct.Struct("<8sQQQ")
# The raw file's place among the names. A line of 0 is unknown. The number is the document's before any shuffle.
RECORD = np.dtype([("file", "<u4"), ("line", "<u8"), ("number", "<u8")])


class Origins:
    """Where a token file has none, every origin is unknown."""

    def __init__(self, tokens: TokenFile) -> None:
        self._file, self._count = files.find(tokens.prefix + SUFFIX), tokens.sequences
        if not self._file:
            return
        magic, version, *counts = HEADER.unpack(self._read(0, HEADER.size).ljust(HEADER.size))
        if magic == MAGIC and not is_readable(version, VERSION):
            raise InputError(f"{self._file.path} was written by a later release; upgrade megatron-ext")
        if magic != MAGIC or counts != [tokens.sequences, tokens.tokens] or self._file.size <= self._end:
            raise self._damaged()

    def __bool__(self) -> bool:
        return bool(self._file)

    @property
    def _end(self) -> int:
        return HEADER.size + self._count * RECORD.itemsize

    def _read(self, start: int, count: int) -> bytes:
        assert self._file
        return self._file.read([(start, min(count, self._file.size - start))])[0]

    def _damaged(self) -> InputError:
        assert self._file
        return InputError(f"{self._file.path} is damaged, or belongs to other tokens; copy it again, or remove it")

    @cached_property
    def names(self) -> list[str]:
        try:
            return json.loads(self._read(self._end, self._file.size)) if self._file else []
        except ValueError:
            raise self._damaged() from None

    def records(self, start: int, count: int) -> np.ndarray:
        count = min(count, self._count - start)
        if self._file:
            return np.frombuffer(self._read(HEADER.size + start * RECORD.itemsize, count * RECORD.itemsize), RECORD)
        records = np.zeros(count, RECORD)
        records["number"] = np.arange(start, start + count)
        return records

    def of(self, sequence: int) -> str | None:
        """As `FILE:LINE`."""
        file, line, _ = self.records(sequence, 1)[0].tolist()
        if line and file >= len(self.names):
            raise self._damaged()
        return f"{self.names[file]}:{line}" if line else None
