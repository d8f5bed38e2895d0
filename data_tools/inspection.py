"""`inspect`: what a token file holds."""

from collections.abc import Iterator

import numpy as np

from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.data.origins import Origins
from megatron_ext.data.token_file import LEARNED, TokenFile
from megatron_ext.tokenizer import Tokenizer, load_tokenizer
from megatron_ext.tokenizer.display import Display

_MEASURED_DOCUMENTS, _MEASURED_TOKENS = 2**16, 2**24
# Of a longer document, the beginning and the end are shown.
_FIRST_TOKENS, _LAST_TOKENS = 50, 10


def _tokenizer(file: TokenFile, flags: schema.TokenizerFlags) -> Tokenizer | None:
    """The one that the flags name, or else the one that made the file, if it is still where it was."""
    if flags != schema.TokenizerFlags():
        tokenizer = load_tokenizer(flags)
        if file.info and tokenizer.fingerprint != file.info.tokenizer_fingerprint:
            raise InputError(f"{file.prefix} was made by {file.info.tokenizer}, not {tokenizer.describe()}; give that")
        return tokenizer
    try:
        return _tokenizer(file, file.info.flags()) if file.info and file.info.tokenizer_flags else None
    except (InputError, TypeError):
        return None


def _lengths(file: TokenFile) -> np.ndarray:
    if file.sequences == file.documents:
        return file.some_lengths(_MEASURED_DOCUMENTS)
    return np.array([length for _, _, length in _spread(file, _MEASURED_DOCUMENTS // 16)])


def _spread(file: TokenFile, most: int) -> list[tuple[int, int, int]]:
    """The number, first token and length of documents from all over the file."""
    numbers = np.linspace(0, file.documents - 1, min(most, file.documents)).round().astype(int).tolist()
    starts = [file.document_offset(number) for number in numbers]
    return [(n, start, max(0, file.document_offset(n + 1) - start)) for n, start in zip(numbers, starts, strict=True)]


def _rows(file: TokenFile, has_origins: bool) -> Iterator[tuple[str, str]]:
    info = file.info
    yield "chats" if file.chats else "documents", f"{file.documents:,}"
    yield "tokens", f"{file.tokens:,} ({file.dtype.name})"
    yield "tokenizer", info.tokenizer if info else "not recorded"
    if file.chats:
        yield "learned", f"{file.learned_share(_MEASURED_TOKENS):.1%} of the tokens"
        yield "turns end with", " or ".join(f"token {id}" for id in file.chats.turn_ends)
    else:
        yield "end tokens", "not recorded" if not info else "appended" if info.append_eod else "none"
        if info and info.eod is not None:
            yield (
                "token ids",
                f"end {info.eod}; start {'not prepended' if info.bos is None else f'{info.bos}, prepended'}",
            )
    yield (
        "order",
        "not recorded" if not info else "as given" if info.seed is None else f"shuffled by --seed {info.seed}",
    )
    yield "origins", "recorded" if has_origins else "not recorded"
    if len(lengths := _lengths(file)):
        least, median, high, most = np.percentile(lengths, [0, 50, 99, 100]).round().astype(int)
        basis = f" (over {len(lengths):,} documents)" * (len(lengths) < file.documents)
        yield "lengths", f"least {least:,}, median {median:,}, 99th percentile {high:,}, most {most:,}{basis}"


def _shortened(ids: list[int], display: Display | None) -> str:
    pieces = [ids[:_FIRST_TOKENS], ids[-_LAST_TOKENS:]] if len(ids) > _FIRST_TOKENS + _LAST_TOKENS else [ids]
    return " ... ".join(repr(display(piece)) if display else " ".join(map(str, piece)) for piece in pieces)


def _lines(file: TokenFile, start: int, length: int, display: Display | None) -> Iterator[str]:
    """A chat has one for each stretch that is learned, and for each that is not."""
    if not file.chats:
        ends = [(start, _FIRST_TOKENS + 1), (start + length - _LAST_TOKENS, _LAST_TOKENS)]
        yield _shortened(
            file.read(ends if length > _FIRST_TOKENS + _LAST_TOKENS else [(start, length)]).tolist(), display
        )
        return
    ids, is_learned = file.read([(start, length)]), file.read_mask([(start, length)]) & LEARNED > 0
    for own in np.split(np.arange(length), np.flatnonzero(np.diff(is_learned)) + 1):
        yield f"{'learned' if is_learned[own[0]] else 'given':9}{_shortened(ids[own].tolist(), display)}"


def show(prefix: str, flags: schema.TokenizerFlags, samples: int) -> None:
    file = TokenFile(prefix)
    tokenizer, origins = _tokenizer(file, flags), Origins(file)
    print(text.printable(text.table(list(_rows(file, bool(origins))), "")))
    display = Display(tokenizer) if tokenizer else None
    for number, start, length in _spread(file, samples):
        origin = origins.of(int(file.document_starts(number, 1)[0])) if length else None
        title = f"{'chat' if file.chats else 'document'} {number:,}, {text.plural(length, 'token')}"
        print(text.printable(f"\n{title}{f', from {origin}' if origin else ''}:"))
        for line in _lines(file, start, length, display):
            print(f"  {line}")
    if not tokenizer:
        print("\nGive the tokenizer's flags to see text in place of ids.")
