"""What is wrong with training data that opens well."""

from collections.abc import Container, Iterator, Sequence

from megatron_ext.common.notes import Note
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile
from megatron_ext.tokenizer import Tokenizer

_MOST_NAMED, _PROBED_FILES, _PROBED_DOCUMENTS = 5, 20, 8


def repeats(sources: Sequence[Source], known: Container[str]) -> list[str]:
    """A file that a blend has twice. A run that already reads it so, by the `known` identities, goes on as it did."""
    firsts: dict[str, Source] = {}
    problems = []
    for source in sources:
        first = firsts.setdefault(source.identity.rpartition("/")[0], source)
        if first is not source and source.identity not in known:
            what = "is given twice" if source.name == first.name else f"holds the same tokens as {first.name}"
            problems.append(
                f"the training file {source.name} {what}, so each epoch would read them twice; "
                "give it once, with a larger weight if it is to count for more"
            )
    return problems[:_MOST_NAMED]


def unseparated(sources: Sequence[Source], tokenizer: Tokenizer) -> Iterator[Note]:
    """A note on files whose documents have no token between them."""
    files = [source.file for source in sources if source.file and not source.is_packed]
    files = [file for file in files if file.documents > 1 and not file.chats]
    names = [file.prefix for file in files if file.info and not file.info.append_eod and file.info.bos is None]
    if tokenizer.kind != "NullTokenizer":  # which cannot know the end token of a file that does not record it
        marks = {tokenizer.eod, tokenizer.own_bos()}
        names += [file.prefix for file in files[:_PROBED_FILES] if not file.info and marks.isdisjoint(_edges(file))]
    if names:
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        yield Note(
            f"no end token separates the documents of {', '.join(names[:_MOST_NAMED])}{more}; "
            "preprocess their text again to add one"
        )


def _edges(file: TokenFile) -> list[int]:
    """The tokens on both sides of the first few boundaries between documents."""
    starts = (file.document_offset(number) for number in range(1, min(file.documents, _PROBED_DOCUMENTS + 1)))
    return file.read([(start - 1, 2) for start in starts if 0 < start < file.tokens]).tolist()
