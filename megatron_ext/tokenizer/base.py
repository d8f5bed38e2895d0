"""What every tokenizer offers, and the one whose text is the ids."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType

from megatron_ext.common.errors import InputError

# The largest published tokenizer.json has about 35 MiB.
MOST_MEBIBYTES = 256
HUGGING_FACE_CONFIG = "tokenizer_config.json"


class Tokenizer(ABC):
    kind: str
    size: int
    eod: int
    # By name.
    chat_templates: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _pieces(self) -> list[str]:
        """The text of each id."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What to put in a folder, for `stored_flags` to open."""

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever their files' names or formats."""
        return self.fingerprint_with(self.eod)

    def fingerprint_with(self, eod: int, size: int = 0) -> str:
        """What the fingerprint would be, if this id ended a document, and if there were only `size` tokens."""
        pieces = self._pieces()
        pieces = pieces[: len(pieces) - self.size + size] if size else pieces
        return hashlib.sha256(json.dumps([size or self.size, eod, pieces]).encode()).hexdigest()[:16]

    def spelling(self, id: int) -> str:
        return self._pieces()[id]

    def spellings(self) -> list[str]:
        """By id."""
        return self._pieces()

    def find(self, spelling: str) -> int | None:
        pieces = self._pieces()
        return pieces.index(spelling) if spelling in pieces else None

    def id_of(self, flag: str, spelling: str) -> int:
        if (id := self.find(spelling)) is None:
            example = self.spelling(self.eod)
            raise InputError(f"{flag} {spelling!r} is not one token of {self.describe()}; spell it like {example!r}")
        return id

    def own_bos(self) -> int | None:
        """The token that this tokenizer has for the start of a text, whether or not it adds it."""
        return None

    def added_tokens(self) -> set[int]:
        """The ids that were added to its model's own vocabulary, or that stand in for some of it."""
        return set()

    def describe(self) -> str:
        return f"{self.kind} with {self.size:,} tokens ({self.fingerprint[:8]})"


class NullTokenizer(Tokenizer):
    """The text is the ids."""

    kind = "NullTokenizer"

    def __init__(self, vocab_size: int, eod: int | None = None) -> None:
        self.size, self.eod = vocab_size + 1, vocab_size if eod is None else eod

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._id(word) for word in text.split()] for text in texts]

    def _id(self, word: str) -> int:
        if (id := self.find(word)) is None:
            raise ValueError(f"NullTokenizer reads ids from 0 to {self.size - 1} (--vocab-size), not {word[:20]!r}")
        return id

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def _pieces(self) -> list[str]:
        return []

    def spelling(self, id: int) -> str:
        return str(id)

    def find(self, spelling: str) -> int | None:
        is_number = spelling.isascii() and spelling.isdigit() and len(spelling) < 12
        return int(spelling) if is_number and int(spelling) < self.size else None

    def files(self) -> dict[str, bytes]:
        return {}
