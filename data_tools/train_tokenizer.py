"""`train-tokenizer`: a SentencePiece BPE model that gives back any text exactly, whitespace included."""

import io
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import sentencepiece

from data_tools import corpus
from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import unwritable, write_atomically

# The trainer holds its whole input in memory, so a large corpus is sampled: up to 200 million characters.
_PASSAGES, _PASSAGE_CHARACTERS = 200_000, 1000
# 256 bytes, three special tokens, and room for an alphabet.
_LEAST_VOCABULARY = 270


def _passages(files: Sequence[str], reading: corpus.Reading, bad_lines: list[str]) -> Iterator[str]:
    """Without --text-unit, plain text is taken as it runs, with its newlines."""
    by_unit = replace(reading, text_unit=reading.text_unit or "line")
    for batch in (batch for file in files for batch in corpus.batches(file, by_unit)):
        rows, skipped = corpus.rows(batch, by_unit)
        bad_lines += skipped
        documents = [one if isinstance(one, str) else one.words() for row in rows.values() for one in row]
        for document in ["\n".join(documents)] if batch.kind == "text" and not reading.text_unit else documents:
            yield from (document[i : i + _PASSAGE_CHARACTERS] for i in range(0, len(document), _PASSAGE_CHARACTERS))


def _sample(passages: Iterator[str]) -> list[str]:
    kept: list[str] = []
    chance = random.Random(0)
    for seen, passage in enumerate(passages):
        if seen < _PASSAGES:
            kept.append(passage)
        elif (slot := chance.randrange(seen + 1)) < _PASSAGES:
            kept[slot] = passage
    return kept


def train(files: Sequence[str], reading: corpus.Reading, vocab_size: int, output: Path) -> None:
    if not _LEAST_VOCABULARY <= vocab_size <= 10**6:
        raise InputError(f"--vocab-size must be from {_LEAST_VOCABULARY}, which covers all bytes, to 1,000,000")
    if reason := unwritable(output, is_folder=False):
        raise InputError(f"--output {output}: {reason}")
    bad_lines: list[str] = []
    passages, model = _sample(_passages(files, reading, bad_lines)), io.BytesIO()
    if not passages:
        raise InputError("--input holds no text; check the files and --json-keys")
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(passages),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            # Together, these four make it lossless.
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"<= (\d+)", str(error)):
            raise InputError(f"--vocab-size {vocab_size} is more than this text fills; use {most[1]} or less") from None
        if least := re.search(r"\d+ vs (\d+)", str(error)):
            raise InputError(
                f"--vocab-size {vocab_size} is below this text's alphabet; use {least[1]} or more"
            ) from None
        raise InputError(f"SentencePiece could not train on --input: {error}") from None
    output.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output, model.getvalue())
    print(text.printable(f"{output}: {vocab_size:,} tokens, from {text.count(sum(map(len, passages)))} characters"))
    if bad_lines:
        print(text.printable("\n  ".join([f"skipped {text.plural(len(bad_lines), 'bad line')}:", *bad_lines[:10]])))
