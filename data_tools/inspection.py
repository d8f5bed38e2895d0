"""`inspect`: what a token file holds."""

import numpy as np

from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.data.token_file import TokenFile
from megatron_ext.tokenizer import Tokenizer, load_tokenizer
from megatron_ext.tokenizer.display import Display

_MEASURED_DOCUMENTS = 5000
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
        return (
            _tokenizer(file, schema.TokenizerFlags(**file.info.tokenizer_flags))
            if file.info and file.info.tokenizer_flags
            else None
        )
    except (InputError, TypeError):
        return None


def _spread(file: TokenFile, most: int) -> list[tuple[int, int, int]]:
    """The number, first token and length of documents from all over the file."""
    numbers = np.linspace(0, file.documents - 1, min(most, file.documents)).round().astype(int).tolist()
    starts = [file.document_offset(number) for number in numbers]
    return [(n, start, max(0, file.document_offset(n + 1) - start)) for n, start in zip(numbers, starts, strict=True)]


def show(prefix: str, flags: schema.TokenizerFlags, samples: int) -> None:
    file = TokenFile(prefix)
    tokenizer = _tokenizer(file, flags)
    rows = [
        ("documents", f"{file.documents:,}"),
        ("tokens", f"{file.tokens:,} ({file.dtype.name})"),
        ("tokenizer", file.info.tokenizer if file.info else "not recorded"),
        ("end tokens", "not recorded" if not file.info else "appended" if file.info.append_eod else "none"),
    ]
    if file.info and file.info.eod is not None:
        bos = "not prepended" if file.info.bos is None else f"{file.info.bos}, prepended"
        rows.append(("token ids", f"end {file.info.eod}; start {bos}"))
    if lengths := [length for _, _, length in _spread(file, _MEASURED_DOCUMENTS)]:
        least, median, high, most = np.percentile(lengths, [0, 50, 99, 100]).round().astype(int)
        basis = f" (over {len(lengths):,} documents)" * (len(lengths) < file.documents)
        rows.append(("lengths", f"least {least:,}, median {median:,}, 99th percentile {high:,}, most {most:,}{basis}"))
    print(text.printable(text.table(rows, "")))
    display = Display(tokenizer) if tokenizer else None
    for number, start, length in _spread(file, samples):
        spans = [(start, length)]
        if length > _FIRST_TOKENS + _LAST_TOKENS:
            spans = [(start, _FIRST_TOKENS), (start + length - _LAST_TOKENS, _LAST_TOKENS)]
        pieces = [file.read([span]).tolist() for span in spans]
        shown = " ... ".join(repr(display(ids)) if display else " ".join(map(str, ids)) for ids in pieces)
        print(f"\ndocument {number:,}, {text.plural(length, 'token')}:\n  {shown}")
    if not tokenizer:
        print("\nGive the tokenizer's flags to see text in place of ids.")
