"""From the data flags to checked sources for training, validation and test."""

import io
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

from megatron_ext.common import places
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.files import read_small
from megatron_ext.common.objects import StoreError, is_object_url
from megatron_ext.common.paths import expanded
from megatron_ext.config.data_flags import Data
from megatron_ext.config.schema import Config
from megatron_ext.data.cache import Cache
from megatron_ext.data.packing import estimated_epoch
from megatron_ext.data.source import MOCK_TOKENS, Source, check_ids
from megatron_ext.data.token_file import Info, TokenFile
from megatron_ext.tokenizer import Tokenizer

SPLITS = ("train", "valid", "test")
# Tokens compared with the vocabulary before the start, over all files. The loader checks each batch as well.
_PROBED_TOKENS = 2**23
# What an error may offer in place of a --split that leaves too little.
_OTHER_SPLITS = ((98, 1, 1), (90, 5, 5), (8, 1, 1), (2, 1, 1), (1, 1, 1))

# What a shell takes for one quoted stretch, or else for a comment: a # at the start of a word.
_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)#.*""")

Datasets = dict[str, list[Source]]
# With their weights, if those are given.
_Files = list[tuple[TokenFile, Fraction | None]]


@dataclass(frozen=True)
class _Part:
    file: TokenFile
    weight: Fraction | None
    first_token: int
    tokens: int


def open_datasets(config: Config, tokenizer: Tokenizer | None, wanted: Sequence[str]) -> Datasets:
    """The `wanted` splits. One that the flags leave out has no sources. With no tokenizer, only check the files."""
    data, eod = config.data, tokenizer.eod if tokenizer else 0
    separate = {split: getattr(data, f"{split}_data_path") for split in SPLITS}
    ways = {"--data-path": data.data_path, "--data-args-path": data.data_args_path, "--mock-data": data.mock_data}
    if given := [split for split, paths in separate.items() if paths]:
        ways[f"--{given[0]}-data-path"] = True
    if len(chosen := [flag for flag, value in ways.items() if value]) != 1:
        raise InputError(
            f"{' and '.join(chosen)} each name the data; give one"
            if chosen
            else "no data: give --data-path, --train-data-path or --mock-data"
        )
    if data.mock_data:
        mock = (None, 0, MOCK_TOKENS, 1, config.model.seq_length, config.vocab, eod, data.sft, data.pack_documents)
        return {split: [Source(f"mock/{split}", *mock)] for split in wanted}
    problems: list[str] = []
    parts: dict[str, list[_Part]] = {split: [] for split in wanted}
    if any(separate.values()):
        for split in wanted:
            flag = f"--{split}-data-path"
            for file, weight in _open_files(flag, separate[split], config, tokenizer, problems):
                parts[split].append(_Part(file, weight, 0, file.tokens))
        if "train" in wanted and not separate["train"]:
            problems.append("--valid-data-path and --test-data-path need --train-data-path")
    else:
        files = _open_files(chosen[0], data.data_path or _read_args(data), config, tokenizer, problems)
        with collect(problems):
            shares = _shares(data.split)
            if "train" in wanted and not shares[0]:
                raise InputError(f"--split {data.split} leaves nothing to train on; raise its first share")
            parts = _split_files(files, shares, wanted)
            problems += _too_short(files, shares, parts, config)
    if problems:
        raise InputError(*problems)
    return {split: _sources(parts[split], config, eod) for split in wanted}


def _read_args(data: Data) -> list[str]:
    content = read_small("--data-args-path", data.data_args_path, 16)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
        words = [word for word in shlex.split(_QUOTED_OR_COMMENT.sub(lambda m: m[1] or "", text)) if word.strip()]
    except ValueError as error:
        raise InputError(f"--data-args-path {data.data_args_path}: {error}; save it as UTF-8, quotes paired") from None
    if not words:
        raise InputError(f"--data-args-path {data.data_args_path} is empty; list the token files in it")
    for index, word in enumerate(words):
        try:
            words[index] = expanded(word)
        except InputError as error:
            raise InputError(f"--data-args-path {data.data_args_path}, at {word}: {error}") from None
    return words


def _number(word: str) -> Fraction | None:
    return Fraction(word) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", word, re.ASCII) else None


def weighted_paths(flag: str, words: Sequence[str]) -> list[tuple[str, Fraction | None]]:
    if len(words) == 1 and " " in words[0] and _number(words[0].split(" ")[0]) is not None:
        words = [os.path.expanduser(word) for word in words[0].split()]
    weights = [_number(word) for word in words[::2]]
    if len(words) < 2 or all(_number(word) is None or os.path.exists(f"{word}.idx") for word in words):
        return [(word, None) for word in words]
    if len(words) % 2 or None in weights:
        raise InputError(f"{flag}: give a weight before every path (0.7 P1 0.3 P2), or before none")
    if any(weight < 0 for weight in weights if weight) or not any(weights):
        raise InputError(f"{flag}: no weight may be negative, and one must be above 0")
    return [(path, weight) for path, weight in zip(words[1::2], weights, strict=True) if weight]


def _open_files(
    flag: str, words: Sequence[str], config: Config, tokenizer: Tokenizer | None, problems: list[str]
) -> _Files:
    paths = []
    with collect(problems):
        paths = weighted_paths(flag, words)
    cache = Cache.of(config.data, max(1, sum(is_object_url(path) for path, _ in paths)))

    def checked(path: str) -> TokenFile | InputError | OSError:
        try:
            file = TokenFile(path, cache)
            _check_length(file, config, len(paths) > 1)
            if config.data.pack_documents and file.sequences != file.documents:
                raise InputError(
                    f"{file.prefix} stores its documents as sentences, which --pack-documents would take apart; "
                    "`python -m data_tools shuffle` joins them"
                )
            if tokenizer:
                _check_tokens(file, config, tokenizer, max(1024, _PROBED_TOKENS // len(paths)))
        except (InputError, OSError) as error:
            return error
        return file

    results = places.each(checked, [path for path, _ in paths], any(is_object_url(path) for path, _ in paths))
    files = [(one, weight) for one, (_, weight) in zip(results, paths, strict=True) if isinstance(one, TokenFile)]
    found: list[str] = []
    for error in (one for one in results if not isinstance(one, TokenFile)):
        if isinstance(error, StoreError):  # it is the same for all files
            raise error
        with collect(found):
            raise error
    problems += [f"{flag}: {problem}" for problem in found[:10]]
    if len(found) > 10:
        problems.append(f"{flag}: and {len(found) - 10} more files with problems")
    return files


def _too_few(file: TokenFile, config: Config) -> int:
    """The most tokens that give no sample. One of whole documents may be padded."""
    is_packed = config.data.pack_documents or (config.data.sft and file.chats)
    return 1 if is_packed else config.model.seq_length


def _check_length(file: TokenFile, config: Config, has_others: bool) -> None:
    seq_length = config.model.seq_length
    if file.tokens > _too_few(file, config):
        return
    fix = "leave it out, or join the files with `python -m data_tools merge`" if has_others else "give more text"
    if not file.tokens:
        raise InputError(f"{file.prefix} is empty; {fix}")
    raise InputError(
        f"{file.prefix} has {file.tokens:,} tokens, and a sample takes --seq-length + 1 = {seq_length + 1:,}; {fix}"
    )


@lru_cache(4)
def _fingerprint(tokenizer: Tokenizer, eod: int, size: int) -> str:
    return tokenizer.fingerprint_with(eod, size)


def _same_vocabulary(info: Info, tokenizer: Tokenizer) -> bool:
    """Tokens that were added since change nothing of a text, unless it spells one."""
    if info.tokenizer_fingerprint == tokenizer.fingerprint:
        return True
    stated = re.search(r"with ([0-9,]+) tokens", info.tokenizer)
    size = min(int(stated[1].replace(",", "")), tokenizer.size) if stated else 0
    return info.tokenizer_fingerprint == _fingerprint(tokenizer, tokenizer.eod if info.eod is None else info.eod, size)


def _check_tokens(file: TokenFile, config: Config, tokenizer: Tokenizer, budget: int) -> None:
    info, data = file.info, config.data
    finds_ends = data.reset_position_ids or data.reset_attention_mask or data.eod_mask_loss
    finds_ends &= not (file.chats or data.pack_documents)
    # NullTokenizer takes ids as they are, whatever made them.
    if info and tokenizer.kind != "NullTokenizer" and not _same_vocabulary(info, tokenizer):
        added = info.tokenizer_flags.get("tokenizer_special_tokens")
        raise InputError(
            f"{file.prefix} was made by {info.tokenizer}, and this run has {tokenizer.describe()}; give that tokenizer"
            f"{f' with --tokenizer-special-tokens {shlex.join(added)}' if added else ''}, "
            "or preprocess again with this one"
        )
    needs_same_end = finds_ends or tokenizer.kind != "NullTokenizer"
    if info and info.append_eod and info.eod is not None and info.eod != tokenizer.eod and needs_same_end:
        theirs, ours = (shlex.quote(tokenizer.spelling(id)) for id in (info.eod, tokenizer.eod))
        raise InputError(
            f"{file.prefix} ends its documents with {theirs}, and this run with {ours}; give --eod-token {theirs}"
        )
    if info and finds_ends and not info.append_eod and tokenizer.kind != "NullTokenizer":
        raise InputError(
            f"{file.prefix} has no end-of-document tokens for --reset-position-ids, --reset-attention-mask, "
            "--eod-mask-loss and --sft to find; preprocess its text again, without --no-append-eod"
        )
    check_ids(file, file.probe(budget), config.vocab)


def _shares(split: str) -> list[Fraction]:
    words = [word for word in re.split(r"[,/\s'\"]+", split) if word]
    shares = [share for word in words if (share := _number(word)) is not None and share >= 0]
    if len(shares) != len(words) or len(shares) > 3 or not any(shares):
        raise InputError(f"--split {split!r} must be up to three shares, such as 969,30,1 or 100,0,0")
    return shares


def _split_files(files: _Files, shares: list[Fraction], wanted: Sequence[str]) -> dict[str, list[_Part]]:
    parts: dict[str, list[_Part]] = {split: [] for split in wanted}
    bounds = [0, *accumulate(share / sum(shares) for share in shares)]

    def cut(file: TokenFile) -> list[int]:
        return [file.document_offset(round(bound * file.documents)) for bound in bounds]

    cuts = places.each(cut, [file for file, _ in files], any(file.is_remote for file, _ in files))
    for (file, weight), offsets in zip(files, cuts, strict=True):
        for index, name in enumerate(SPLITS[: len(shares)]):
            if shares[index] and name in parts:
                parts[name].append(_Part(file, weight, offsets[index], offsets[index + 1] - offsets[index]))
    return parts


def _too_short(files: _Files, shares: list[Fraction], parts: dict[str, list[_Part]], config: Config) -> list[str]:
    seq_length = config.model.seq_length

    def short(parts: dict[str, list[_Part]]) -> list[tuple[str, _Part]]:
        return [
            (split, part) for split, own in parts.items() for part in own if part.tokens <= _too_few(part.file, config)
        ]

    if not seq_length or not (found := short(parts)):
        return []
    # The splits that have no share keep none.
    others = [[Fraction(n if share else 0) for n, share in zip(other, shares, strict=False)] for other in _OTHER_SPLITS]
    working = next((other for other in others if not short(_split_files(files, other, [*parts]))), None)
    ways = [f"use --split {','.join(map(str, working))}"] if working else []
    if len(files) > 1:
        ways.append("join the files with `python -m data_tools merge`")
    if "train" in parts:
        ways.append("give up validation with --split 100,0,0")
    else:
        ways.append("evaluate on whole files with --valid-data-path")
    return [
        f"--split {config.data.split} leaves {part.tokens} tokens of {part.file.prefix} ({part.file.documents:,} "
        f"documents) for the {split} split, and a sample takes --seq-length + 1 = {seq_length + 1}; "
        + ", or ".join(ways)
        for split, part in found[:3]
    ]


def _sources(parts: list[_Part], config: Config, eod: int) -> list[Source]:
    reading = (max(1, config.model.seq_length), config.vocab, eod, config.data.sft, config.data.pack_documents)
    sources, seen = [], Counter[str]()
    for part in parts:
        content = f"{part.file.fingerprint()}/{part.first_token}+{part.tokens}"
        seen[content] += 1
        sources.append(Source(f"{content}/{seen[content]}", part.file, part.first_token, part.tokens, 1, *reading))
    weights = [part.weight or Fraction(_size(source)) for part, source in zip(parts, sources, strict=True)]
    scale = math.lcm(*(weight.denominator for weight in weights))
    divisor = math.gcd(*(int(weight * scale) for weight in weights)) or 1
    return [replace(one, weight=int(weight * scale) // divisor) for one, weight in zip(sources, weights, strict=True)]


def _size(source: Source) -> int:
    """In samples. Many of a file's chats may be too long to count."""
    return estimated_epoch(source)[0] if source.holds_chats else max(1, source.samples_per_epoch)
