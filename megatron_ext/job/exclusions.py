"""The documents that a job leaves out: those that its file names, or else those that its checkpoint remembers."""

import os
from collections.abc import Iterator
from dataclasses import replace

from megatron_ext.checkpoint.start import Start
from megatron_ext.common import text
from megatron_ext.common.notes import Note, warning
from megatron_ext.config.schema import Config
from megatron_ext.config.setting import Parsed
from megatron_ext.data.datasets import Datasets
from megatron_ext.data.excluded import Excluded, read_documents

_MOST_NAMED = 3


def remembered(start: Start) -> Excluded:
    return (
        Excluded(**start.manifest.excluded)
        if start.trains_on and start.manifest and start.manifest.excluded
        else Excluded()
    )


def find(config: Config, parsed: Parsed, start: Start, datasets: Datasets) -> Excluded:
    before, files = remembered(start), [source.file for source in datasets.get("train", ()) if source.file]
    if not (path := config.data.exclude_documents) or config.checkpoint.eval_only:
        return Excluded()
    documents = before.documents if "exclude_documents" in parsed.inherited else list(read_documents(path))
    return replace(before, documents=documents).within(files)


def problems(config: Config, excluded: Excluded) -> Iterator[str]:
    """`excluded` has been searched for in the data of all phases to come."""
    if missing := excluded.missing:
        path = config.data.exclude_documents
        more = f", nor {text.plural(len(missing) - 1, 'more document')}" * (len(missing) > 1)
        line = read_documents(path).get(missing[0]) if os.path.isfile(path) else None
        yield (
            f"{path}{f':{line}' if line else ''}: the training data has no document from {missing[0]}{more}; "
            "spell it as `megatron-ext explain` does, or remove the line"
        )


def notes(config: Config, start: Start, excluded: Excluded, datasets: Datasets) -> Iterator[Note]:
    if config.data.exclude_documents and not config.checkpoint.eval_only:
        spans = [
            count
            for source in datasets.get("train", ())
            for first, count in source.excluded
            if 0 <= first - source.first_token < source.tokens
        ]
        yield Note(
            f"--exclude-documents names {text.plural(len(excluded.documents), 'document')}; this training data has "
            f"{len(spans):,} of them, with {text.plural(sum(spans), 'token')}"
        )
    kept = set(excluded.documents)
    if freed := [name for name in remembered(start).documents if name not in kept]:
        more = f" and {len(freed) - _MOST_NAMED:,} more" * (len(freed) > _MOST_NAMED)
        yield warning(f"no longer excluded, and so learned again: {', '.join(freed[:_MOST_NAMED])}{more}")
