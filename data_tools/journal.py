"""How far an unfinished `preprocess` got, so that the same command goes on from its last finished shard."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from data_tools import storage
from megatron_ext.common import places
from megatron_ext.common.files import write_atomically

VERSION = 1


@dataclass(frozen=True)
class Mark:
    """The counts at the end of a shard. The lists have one entry for each key."""

    shards: int
    documents: list[int]
    tokens: list[int]
    empty: list[int]
    bad_lines: int = 0
    bad_list_bytes: int = 0
    # What the user should know of the chats, and how often each thing was met.
    remarks: dict[str, int] = field(default_factory=dict)
    # A digest of the tokenizer's templates, and of the tokens that they are given.
    rendering: str = ""


class Journal:
    def __init__(self, prefix: str, settings: str, files: Sequence[str]) -> None:
        self.path = Path(f"{prefix}.journal.json")
        # A digest for each count of finished shards: later ones may be mended or added between two tries.
        digest = hashlib.sha256(f"{VERSION} {settings}".encode())
        self._digests = [digest.hexdigest()]
        for file in files:
            digest.update(ascii((places.absolute(file), *storage.status(file))).encode())
            self._digests.append(digest.hexdigest())

    def read(self) -> Mark | None:
        """None unless an earlier try had the same settings and the same first shards."""
        try:
            fields = json.loads(self.path.read_bytes())
            mark = Mark(**fields["mark"])
            return mark if fields["digest"] == self._digests[mark.shards] else None
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None

    def write(self, mark: Mark) -> None:
        fields = {"version": VERSION, "digest": self._digests[mark.shards], "mark": asdict(mark)}
        write_atomically(self.path, json.dumps(fields).encode())
