"""The documents in other tools' token files, whole, and each with our end token after it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from shlex import quote
from typing import BinaryIO, NamedTuple

import numpy as np

from data_tools.foreign_files import Origins, Shard, document_ends
from data_tools.storage import open_input
from megatron_ext.common.errors import InputError
from megatron_ext.data.token_file import token_type
from megatron_ext.tokenizer import Tokenizer

BATCH = 2**21
# A longer document is cut, since a batch holds its documents whole, and an index holds each length in 31 bits.
LONGEST = 2**24
# GPT-2's <|endoftext|> and Llama 3's <|begin_of_text|>. The ids of all text lie below them.
_USUAL_MARKS = {2: 50_256, 4: 128_000}
_ENOUGH_PAIRS = 32


class Documents(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    origins: Origins


@dataclass
class Changes:
    """How the documents differ from the files."""

    added_ends: int = 0
    cuts: int = 0
    empty: int = 0
    # The token that stood before each document, where it is not our end token.
    replaced: int | None = None


def follows(earlier: Shard, later: Shard) -> int | None:
    """By how much the later one's number is higher, if both are of a series that is cut without regard to documents."""
    first, second = (re.fullmatch(r"(.*?)(\d+)(\.\w+)?", shard.path) for shard in (earlier, later))
    if first and second and first[1] == second[1] and earlier.format in ("llm.c", "nanogpt"):
        return int(second[2]) - int(first[2])
    return None


def _series(shards: Sequence[Shard]) -> list[list[Shard]]:
    series: list[list[Shard]] = []
    for shard in shards:
        if series and follows(series[-1][-1], shard) == 1:
            series[-1].append(shard)
        else:
            series.append([shard])
    return series


class Reader:
    def __init__(self, tokenizer: Tokenizer, append_eod: bool) -> None:
        """`append_eod` is the user's word that the files have no end token, whatever they seem to have."""
        self.tokenizer, self.append_eod, self.changes = tokenizer, append_eod, Changes()

    def documents(self, shards: Sequence[Shard]) -> Iterator[Documents]:
        unindexed = [shard for shard in shards if not shard.index]
        mark = self._mark(unindexed) if unindexed else self.tokenizer.eod
        for series in _series(shards):
            index = series[0].index
            yield from self._indexed(series[0], index) if index else self._marked(series, mark)

    def _read(self, shard: Shard, file: BinaryIO, start: int, count: int) -> np.ndarray:
        content, size = file.read(count * shard.width), self.tokenizer.size
        if len(content) != count * shard.width:
            raise InputError(f"{shard.path} has changed while it was being read; convert it when it is finished")
        tokens = np.frombuffer(content, f"<u{shard.width}")
        # Read as two, a wide token gives a valid id and then a 0 or a 1, so no check of the ids would notice.
        if (
            shard.width == 2
            and not start
            and count >= 2 * _ENOUGH_PAIRS
            and tokens[1::2].max() <= size >> 16 < np.median(tokens[::2]) - 1
        ):
            fix = "it is cut short, so copy it again" if shard.index else "give --token-bytes 4"
            raise InputError(f"{shard.path} seems to have tokens of 4 bytes, not 2; {fix}")
        if count and tokens.max() >= size:
            place = int((tokens >= size).argmax())
            stated = shard.width == 4 and not shard.index and shard.format != "llm.c"
            raise InputError(
                f"{shard.path} has the id {tokens[place]} as token {start + place + 1:,}, which is beyond "
                f"{self.tokenizer.describe()}; give the tokenizer that made it{', and check --token-bytes' * stated}"
            )
        return tokens.astype(token_type(size))

    def _ended(self, tokens: np.ndarray, lengths: np.ndarray, origins: Origins) -> Documents:
        ends = lengths.cumsum()
        if (lacking := tokens[ends - 1] != self.tokenizer.eod).any():
            self.changes.added_ends += int(lacking.sum())
            tokens = np.insert(tokens, ends[lacking], self.tokenizer.eod)
        return Documents(tokens, (lengths + lacking).astype("<i4"), origins)

    def _one(self, tokens: np.ndarray, origin: Origins) -> Documents:
        return self._ended(tokens, np.array([len(tokens)]), origin)

    def _other_end(self, path: str, token: int) -> InputError:
        theirs, ours = (quote(self.tokenizer.spelling(id)) for id in (token, self.tokenizer.eod))
        return InputError(
            f"{path} seems to end its documents with {theirs}, not {ours}; give the tokenizer that made it and "
            f"--eod-token {theirs}, or --append-eod if that token is part of the text"
        )

    def _indexed(self, shard: Shard, index: str) -> Iterator[Documents]:
        place = 0
        with open_input(shard.path) as file:
            for all_ends, all_origins in document_ends(shard.format, shard.path, index):
                filled = np.diff(all_ends, prepend=place) > 0
                self.changes.empty += int((~filled).sum())
                ends, origins, first = all_ends[filled], all_origins.take(filled), 0
                while first < len(ends):
                    if ends[first] - place > LONGEST:
                        self.changes.cuts += 1
                        yield self._one(self._read(shard, file, place, LONGEST), origins.take(slice(first, first + 1)))
                        place += LONGEST
                        continue
                    stop = max(first + 1, int(np.searchsorted(ends, place + BATCH, "right")))
                    own = ends[first:stop] - place
                    tokens = self._read(shard, file, place, int(own[-1]))
                    if not place:
                        self._check_last_tokens(shard, tokens[own - 1])
                    yield self._ended(tokens, np.diff(own, prepend=0), origins.take(slice(first, stop)))
                    place, first = place + len(tokens), stop

    def _check_last_tokens(self, shard: Shard, lasts: np.ndarray) -> None:
        """Not all need have the end token: datatrove also ends a document where it cuts a chunk to shuffle."""
        ids, counts = np.unique(lasts, return_counts=True)
        usual = int(ids[counts.argmax()])
        special = usual in self.tokenizer.added_tokens() or usual == _USUAL_MARKS[2]
        if not self.append_eod and self.tokenizer.eod not in ids and (special or counts.max() > 0.9 * len(lasts) > 1):
            raise self._other_end(shard.path, usual)

    def _first_tokens(self, shards: Sequence[Shard]) -> np.ndarray:
        stretches, room = [], BATCH
        for shard in shards:
            with open_input(shard.path) as file:
                file.read(shard.offset)
                stretches.append(self._read(shard, file, 0, min(room, shard.tokens)))
            if not (room := room - len(stretches[-1])):
                break
        return np.concatenate(stretches)

    def _mark(self, shards: Sequence[Shard]) -> int:
        """The token between the documents of files without an index."""
        tokenizer, shard, seen = self.tokenizer, shards[0], self._first_tokens(shards)
        eod, bos, usual = tokenizer.eod, tokenizer.own_bos(), _USUAL_MARKS[shard.width]
        # In another vocabulary of exactly that size, the last id may be a word.
        has_usual = seen.max() == usual and not (eod in seen and tokenizer.size == usual + 1)
        if self.append_eod or (eod in seen and (eod == usual or not has_usual)):
            return eod
        if shard.format == "llm.c" and (has_usual or (bos is not None and bos in seen)):
            mark = usual if has_usual or bos is None else bos
            if tokenizer.kind != "NullTokenizer" and mark not in (eod, bos, *tokenizer.added_tokens()):
                raise InputError(
                    f"{shard.path} has the id {mark} before each document, which is plain text to "
                    f"{tokenizer.describe()}; give the tokenizer that made it"
                )
            self.changes.replaced = mark
            return mark
        if has_usual:
            raise self._other_end(shard.path, usual)
        # Only nanoGPT has scripts that write one long text.
        if shard.format != "nanogpt":
            raise InputError(
                f"{shard.path} has no {quote(tokenizer.spelling(eod))} in its first {len(seen):,} tokens; give the "
                "--eod-token that is between its documents, or --append-eod if it is one long text"
            )
        return eod

    def _marked(self, series: Sequence[Shard], mark: int) -> Iterator[Documents]:
        """A mark before each document also ends the one before it, so only the very first has to move."""
        held, moved = np.zeros(0, token_type(self.tokenizer.size)), False
        # That of the document under way. A document belongs to the file in which it begins.
        origin: Origins | None = None
        for shard in series:
            place = begun = 0
            with open_input(shard.path) as file:
                file.read(shard.offset)
                while place < shard.tokens:
                    if origin and len(held) == LONGEST:
                        self.changes.cuts += 1
                        yield self._one(held, origin)
                        held = held[:0]
                    tokens = self._read(shard, file, place, min(BATCH, LONGEST - len(held), shard.tokens - place))
                    is_first, place = shard is series[0] and not place, place + len(tokens)
                    if is_first and shard.format == "llm.c" and tokens[0] == mark:
                        moved, tokens = True, tokens[1:]
                    if not len(tokens):
                        continue
                    if not origin:
                        origin, begun = Origins.counted(shard.path, begun, 1), begun + 1
                    marks = np.flatnonzero(tokens == mark)
                    tokens[marks] = self.tokenizer.eod
                    ends, held = len(held) + marks + 1, np.concatenate([held, tokens])
                    if len(ends):
                        later = Origins.counted(shard.path, begun, len(ends) - 1)
                        yield self._ended(held[: ends[-1]], np.diff(ends, prepend=0), _joined(origin, later))
                        held, begun, origin = held[ends[-1] :], begun + len(ends) - 1, None
                        if len(held):
                            origin, begun = Origins.counted(shard.path, begun, 1), begun + 1
        if origin:
            yield self._one(np.insert(held, len(held), self.tokenizer.eod) if moved else held, origin)


def _joined(first: Origins, later: Origins) -> Origins:
    """Each names one file."""
    names = list(dict.fromkeys(first.names + later.names))
    return Origins(names, np.append(first.files, later.files + len(names) - 1), np.append(first.lines, later.lines))
