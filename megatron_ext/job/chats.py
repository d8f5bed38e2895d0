"""A job's chats and packed documents: what is wrong with them, and what an export must know of them."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_ext.checkpoint.start import Start
from megatron_ext.common import text
from megatron_ext.common.notes import Note
from megatron_ext.config.schema import Config
from megatron_ext.config.setting import Parsed
from megatron_ext.data.datasets import Datasets
from megatron_ext.data.sampler import Position
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import Chats
from megatron_ext.tokenizer import Tokenizer
from megatron_ext.tokenizer.templates import DEFAULT

_MOST_NAMED = 10


def _chats(datasets: Datasets) -> dict[str, Chats]:
    return {s.name: s.file.chats for s in datasets.get("train", ()) if s.file and s.file.chats}


def problems(config: Config, parsed: Parsed, start: Start, tokenizer: Tokenizer, datasets: Datasets) -> Iterator[str]:
    data, chats, sources = config.data, _chats(datasets), datasets.get("train", [])
    position = Position.from_json(start.progress["position"]) if start.progress and start.trains_on else None
    if data.sft and sources and not (chats or data.mock_data):
        yield "--sft needs chats, and the data has none; make them with `data_tools preprocess --json-keys messages`"
    is_chosen = "sft" in parsed.values or "sft" in parsed.turned_off
    is_known = position and all(source.identity in position.weights for source in sources)
    if chats and len(chats) == len(sources) and not (is_chosen or is_known):
        yield (
            f"{sources[0].name} holds chats; give --sft to learn the assistant's turns, or --no-sft to learn all of "
            "them as plain text"
        )
    templates = {one.template: name for name, one in chats.items()}
    if config.tokenizer.chat_template and templates:
        templates.setdefault(tokenizer.chat_templates[DEFAULT], f"--chat-template {config.tokenizer.chat_template}")
    if data.sft and len(templates) > 1:
        first, second, *_ = templates.values()
        yield f"{first} and {second} have different chat templates, and a model has one; preprocess all with that one"
    if position:
        yield from _changes_of_order(config, position, sources)
    for split, source in _with_too_long(datasets):
        if source.fit.too_long == source.fit.documents:
            other = ", or give that split a larger share in --split" if split != "train" and data.data_path else ""
            yield (
                f"no chat in the {split} split of {source.name} fits in --seq-length {source.seq_length}; "
                f"raise it{other}"
            )


def _changes_of_order(config: Config, position: Position, sources: list[Source]) -> Iterator[str]:
    if position.order != config.data.data_order:
        yield f"this run has --data-order {position.order}, and another would read its text again; leave the flag out"
    for source in sources:
        was_cut = position.taken.get(source.identity) or source.identity in position.earlier
        is_changed = was_cut if source.is_packed else source.identity in position.packed
        if is_changed and source.file and not source.holds_chats:
            yield (
                f"this run has read {source.name} {'without' if source.is_packed else 'with'} --pack-documents, and "
                "the other order would read its text again; keep it so, or begin a new run with --finetune"
            )
            return


def _with_too_long(datasets: Datasets) -> list[tuple[str, Source]]:
    """The sources that have chats which do not fit, each with its split."""
    pairs = [(split, source) for split, sources in datasets.items() for source in sources if source.holds_chats]
    return [(split, source) for split, source in pairs if source.fit.too_long]


def notes(config: Config, start: Start, datasets: Datasets) -> Iterator[Note]:
    if (chats := _chats(datasets)) and not config.data.sft:
        yield Note(f"without --sft, all of the chats in {', '.join([*chats][:_MOST_NAMED])} is learned, as plain text")
    before, now = start.manifest.chats if start.manifest else None, learned(config, start, datasets)
    if before and now and before["template"] != now.template and start.trains_on:
        yield Note(
            f"this run has learned chats in another template than {next(iter(chats))} has; an export gets the new"
        )
    found = _with_too_long(datasets)
    for split, source in found[:_MOST_NAMED]:
        count, too_long, longest = source.fit
        among = f"{'the first ' * (count < len(source.sequences))}{text.plural(count, 'chat')}"
        yield Note(
            f"{too_long:,} of {among} in the {split} split of {source.name} are left out, as too "
            f"long for --seq-length {source.seq_length}; the longest needs {longest - 1}"
        )
    if found[_MOST_NAMED:]:
        yield Note(f"so are {sum(source.fit.too_long for _, source in found[_MOST_NAMED:]):,} chats of further sources")


def learned(config: Config, start: Start, datasets: Datasets) -> Chats | None:
    """The form of the chats that the model will have learned, now or at an earlier start."""
    own = list(_chats(datasets).values())
    if own and config.data.sft:
        return replace(own[0], turn_ends=list(dict.fromkeys(id for one in own for id in one.turn_ends)))
    stored = start.manifest.chats if start.manifest and not config.tokenizer.chat_template else None
    return Chats(**stored) if stored else None
