"""When a fine-tune may have a larger vocabulary than its checkpoint. No torch import."""

from collections.abc import Iterator

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.common.notes import Note
from megatron_ext.config.schema import Config
from megatron_ext.tokenizer import Tokenizer


def obstacle(old: Tokenizer, new: Tokenizer) -> str | None:
    """What keeps `new` from being an extension of `old`, in which every old id means what it did."""
    if new.size < old.size:
        return "it has fewer tokens"
    for id, (before, now) in enumerate(zip(old.spellings(), new.spellings(), strict=False)):
        if before and before != now:
            return f"id {id} was {before!r} and is {now!r}"
    return None


def notes(manifest: Manifest | None, config: Config) -> Iterator[Note]:
    if manifest and config.vocab > manifest.vocab:
        yield Note(
            f"the vocabulary grows from {manifest.vocab:,} to {config.vocab:,}; "
            "each new token starts as the mean of the old ones"
        )
