"""`convert`: turn the token files of other tools into ours, without tokenizing again."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from shlex import quote

import numpy as np

from data_tools import foreign, progress, storage
from data_tools.documents import Documents, origins_of
from data_tools.foreign_files import ENDINGS, Shard, masked_tokens, open_shard, size_of
from data_tools.inputs import some
from data_tools.writer import TokenWriter, info_of, on_disk, prefix_problems
from megatron_ext.common import places, text
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.files import naming
from megatron_ext.common.objects import is_object_url
from megatron_ext.config import schema
from megatron_ext.data.token_file import token_type
from megatron_ext.tokenizer import Tokenizer, load_tokenizer

# The ending of an index, and that of its shard.
_INDEXES = {".ds.index": ".ds", ".csv.gz": ".npy"}
_COMPANIONS = (*_INDEXES, ".ds.metadata", ".ds.loss")
_HELD_OUT = {"val": "validation", "valid": "validation", "validation": "validation", "test": "test"}


@dataclass(frozen=True)
class Task:
    tokenizer: schema.TokenizerFlags
    format: str | None = None
    token_bytes: int | None = None
    append_eod: bool = False
    drop_loss_masks: bool = False
    # Of the shuffle, if there is to be one.
    seed: int | None = None


def _by_number(path: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", path))]


def _under(path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:
        for name in os.listdir(path):
            yield from _under(os.path.join(path, name), (*above, real))


def _find(words: Sequence[str], format: str | None) -> list[str]:
    """It prints the files that it leaves out."""
    endings = (ENDINGS[format],) if format else tuple(dict.fromkeys(ENDINGS.values()))
    files, left_out, problems = dict[str, str](), defaultdict[str, list[str]](list), []
    for word in words:
        if is_object_url(word):
            matches = list(below := storage.objects_named(word))
        else:
            matches = [word] if os.path.lexists(word) else glob.glob(word, recursive=True)
            below = {path: path.removeprefix(match.rstrip(os.sep)) for match in matches for path in _under(match)}
        paths = sorted(below, key=_by_number)
        # Files that are named outright may have any ending.
        choosy = any(below.values()) or any(path.endswith(endings) for path in paths)
        taken = 0
        for path in paths:
            if path.endswith(_COMPANIONS):
                shards = [path.removesuffix(end) + own for end, own in _INDEXES.items() if path.endswith(end)]
                lost = [shard for shard in shards if shard.endswith(endings) and size_of(shard) is None]
                problems += [f"{shard} is missing beside {path}; copy it again, or remove both" for shard in lost]
            elif choosy and not path.endswith(endings):
                left_out["for its ending"].append(path)
            elif f"{os.sep}." in below[path]:
                left_out["as hidden"].append(path)
            elif path.endswith(".bin") and size_of(f"{path[:-4]}.idx") is not None:
                left_out["as a token file that the trainer reads as it is"].append(path)
            else:
                taken += 1
                if files.setdefault(os.path.realpath(path), path) != path:
                    left_out["as another name of a file that is read"].append(path)
        if not taken:
            lack = f"holds nothing to convert; give files that end in {', '.join(endings)}"
            problems.append(f"--input {word}: {lack if matches else 'no such file'}")
    for reason, paths in left_out.items():
        print(text.printable(f"left out, {reason}: {some(paths)}"), flush=True)
    if problems:
        raise InputError(*problems[:10])
    return list(files.values())


def _purposes(paths: Sequence[str]) -> dict[str, str]:
    """The first file for each purpose. The folders that all files share say nothing."""
    root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    firsts: dict[str, str] = {}
    for path in paths:
        words = re.findall("[a-z]+", os.path.relpath(path, root).lower())
        named = [_HELD_OUT.get(word, "training") for word in words if word in (*_HELD_OUT, "train")]
        firsts.setdefault(named[-1] if named else "training", path)
    return firsts


def _mixtures(shards: Sequence[Shard]) -> Iterator[str]:
    if len(purposes := _purposes([shard.path for shard in shards])) > 1:
        mixed = " and ".join(f"{path} for {purpose}" for purpose, path in purposes.items())
        yield f"--input has {mixed}; convert each kind by itself, with a glob such as 'DIR/*train*'"
    kinds = {(shard.format, shard.width if shard.format == "llm.c" else 0): shard for shard in shards}
    if len(kinds) > 1:
        mixed = " and ".join(f"{shard.path} ({shard.format}, {shard.width} bytes)" for shard in kinds.values())
        yield f"--input has several formats: {mixed}; convert each by itself"
    if len(makers := {shard.made_by: shard.path for shard in shards if shard.made_by}) > 1:
        mixed = " and ".join(f"{path} by {name}" for name, path in list(makers.items())[:2])
        yield f"--input was made by several tokenizers: {mixed}; convert each by itself, and merge them if they are one"
    paths = {shard.path for shard in shards}
    for path in sorted(paths):
        original = re.sub(r"(\d{5})_\d{5}(_doc|_chunk)?_shuffled\.ds$", r"\1_unshuffled.ds", path)
        if original != path and original in paths:
            yield f"{path} repeats documents of {original}, as after an unfinished shuffle; give only the unshuffled"


def _open(task: Task, tokenizer: Tokenizer, paths: Sequence[str]) -> list[Shard]:
    shards, problems, masked = [], list[str](), 0
    for path in paths:
        with collect(problems):
            shards.append(shard := open_shard(path, task.format, task.token_bytes))
            # NullTokenizer's own end token comes on top of a full vocabulary of 16 bits.
            if shard.tokens and shard.width == 2 and tokenizer.size > 2**16 + 1:
                stated = shard.format == "nanogpt" or (shard.format != "llm.c" and not shard.index)
                raise InputError(
                    f"{path} is read as tokens of 2 bytes, too few for {tokenizer.describe()}; "
                    f"give the tokenizer that made it{', or --token-bytes 4' * stated}"
                )
            masked += (count := masked_tokens(shard))
            if count and not task.drop_loss_masks:
                raise InputError(
                    f"{path}.loss keeps {text.plural(count, 'token')} out of the loss, and the output has no mask; "
                    "give --drop-loss-masks to train on all tokens"
                )
    if problems:
        raise InputError(*problems[:10])
    if empty := [shard.path for shard in shards if not shard.tokens]:
        print(text.printable(f"left out, as empty: {some(empty)}"))
    if not (shards := [shard for shard in shards if shard.tokens]):
        raise InputError("--input holds no tokens; give other files")
    if problems := list(_mixtures(shards)):
        raise InputError(*problems[:10])
    if masked:
        print(f"note: the loss masks are dropped, so training will include {text.plural(masked, 'masked token')}")
    return shards


def _report(shards: Sequence[Shard]) -> Iterator[str]:
    widths = " and ".join(map(str, sorted({shard.width for shard in shards})))
    tokens = text.plural(sum(shard.tokens for shard in shards), "token")
    made_by = next((f", made by {shard.made_by}" for shard in shards if shard.made_by), "")
    yield f"reading {text.plural(len(shards), 'file')} of {shards[0].format}: {tokens} of {widths} bytes{made_by}"
    if gaps := [later.path for earlier, later in pairwise(shards) if foreign.follows(earlier, later) not in (None, 1)]:
        yield f"note: the shards' numbers skip before {some(gaps)}, so no document is joined there"


def _notes(changes: foreign.Changes, tokenizer: Tokenizer, documents: int) -> Iterator[str]:
    end = quote(tokenizer.spelling(tokenizer.eod))
    if changes.replaced not in (None, tokenizer.eod):
        yield f"{quote(tokenizer.spelling(changes.replaced or 0))} before each document became {end} after it"
    if changes.added_ends:
        yield f"added the end token {end} to {text.plural(changes.added_ends, 'document')} that had none"
    if changes.cuts:
        yield f"made {text.plural(changes.cuts, 'cut')} in documents of over {foreign.LONGEST:,} tokens"
    if changes.empty:
        yield f"skipped {text.plural(changes.empty, 'document')} without any token"
    if documents == 1:
        yield "--split cannot divide one document; to validate, give --train-data-path and --valid-data-path"


class _Batches:
    """The documents as the writer takes them. `names` and `bos` are known once they have all been read."""

    def __init__(self, batches: Iterable[foreign.Documents], tokens: int, bos: int | None) -> None:
        self._batches, self._tokens, self.bos = batches, tokens, bos
        self.names: dict[str, int] = {}

    def __iter__(self) -> Iterator[Documents]:
        with progress.bar(self._tokens, " tokens") as bar:
            for tokens, lengths, origins in self._batches:
                if self.bos is not None and (tokens[lengths.cumsum() - lengths] != self.bos).any():
                    self.bos = None
                files = np.array([self.names.setdefault(name, len(self.names)) for name in origins.names])
                yield Documents(tokens, lengths, origins_of(files[origins.files], origins.lines))
                bar.update(min(len(tokens), self._tokens - bar.n))


def _is_ours(prefix: str) -> bool:
    """A `convert` that was killed as it named its files has left the index under its unfinished name."""
    return storage.is_file(f"{prefix}.idx") or bool(glob.glob(f"{glob.escape(on_disk(prefix))}.idx.*partial"))


def run(task: Task, inputs: Sequence[str], prefix: str) -> None:
    problems: list[str] = []
    with collect(problems):
        paths = _find(inputs, task.format)
    with collect(problems):
        tokenizer = load_tokenizer(task.tokenizer)
    if found := prefix_problems(prefix):
        problems += found
    elif storage.is_file(f"{prefix}.bin") and not _is_ours(prefix):
        problems.append(f"--output-prefix {prefix} would overwrite {prefix}.bin, which is not ours; give another")
    if problems:
        raise InputError(*problems)
    shards = _open(task, tokenizer, paths)
    print(text.printable("\n".join(_report(shards))), flush=True)
    reader = foreign.Reader(tokenizer, task.append_eod)
    batches = _Batches(reader.documents(shards), sum(shard.tokens for shard in shards), tokenizer.own_bos())
    writer = TokenWriter(prefix, token_type(tokenizer.size))
    try:
        with naming(prefix):
            for batch in batches:
                writer.add(batch)
            own = {shard.path for shard in shards}
            names = [places.absolute(name) if name in own else name for name in batches.names]
            writer.finish_in_order(replace(info_of(task.tokenizer, tokenizer), bos=batches.bos, seed=task.seed), names)
    finally:
        writer.discard()
    for note in _notes(reader.changes, tokenizer, writer.sequences):
        print(text.printable(f"note: {note}"))
    print(writer.counts())
