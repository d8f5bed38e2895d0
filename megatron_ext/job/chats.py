"""A job's chats and packed documents: what is wrong with them, and what an export must know of them."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_ext.checkpoint.start import Start
from megatron_ext.common import places, text
from megatron_ext.common.notes import Note
from megatron_ext.config.schema import Config
from megatron_ext.config.setting import Parsed
from megatron_ext.data.datasets import Datasets
from megatron_ext.data.sampler import Position
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import Chats
from megatron_ext.tokenizer import Tokenizer
from megatron_ext.tokenizer.templates import DEFAULT

# Every rank measures them. Beyond this many, a source's count is an estimate.
_MEASURED_CHATS = 2**22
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
    for source, (too_long, count, _) in _too_long(datasets):
        if too_long == count:
            yield f"no chat of {source.name} fits in --seq-length {source.seq_length}; raise it"


def _changes_of_order(config: Config, position: Position, sources: list[Source]) -> Iterator[str]:
    if position.order != config.data.data_order:
        yield f"this run has --data-order {position.order}, and another would read its text again; leave the flag out"
    for source in sources:
        was_cut = position.taken.get(source.identity) or source.identity in position.earlier
        is_changed = was_cut if source.is_packed else source.identity in position.packed
        if is_changed and source.file and not source.file.chats:
            yield (
                f"this run has read {source.name} {'without' if source.is_packed else 'with'} --pack-documents, and "
                "the other order would read its text again; keep it so, or begin a new run with --finetune"
            )
            return


def _too_long(datasets: Datasets) -> list[tuple[Source, tuple[int, int, int]]]:
    """Of each source of chats: those that do not fit, all of them, and the tokens of the longest."""
    sources = [source for split in datasets.values() for source in split if source.holds_chats]

    def measure(source: Source) -> tuple[int, int, int]:
        assert source.file
        lengths = source.file.lengths(
            source.sequences.start, min(len(source.sequences), _MEASURED_CHATS // len(sources))
        )
        return int((lengths > source.seq_length + 1).sum()), len(lengths), int(lengths.max(initial=0))

    return list(zip(sources, places.each(measure, sources, any(s.is_remote for s in sources)), strict=True))


def notes(config: Config, datasets: Datasets) -> Iterator[Note]:
    if (chats := _chats(datasets)) and not config.data.sft:
        yield Note(f"without --sft, all of the chats in {', '.join([*chats][:_MOST_NAMED])} is learned, as plain text")
    split_of = {source.identity: split for split, sources in datasets.items() for source in sources}
    found = [(source, counts) for source, counts in _too_long(datasets) if counts[0]]
    for source, (too_long, count, longest) in found[:_MOST_NAMED]:
        among = f"{'the first ' * (count < len(source.sequences))}{text.plural(count, 'chat')}"
        yield Note(
            f"{too_long:,} of {among} in the {split_of[source.identity]} split of {source.name} are left out, as too "
            f"long for --seq-length {source.seq_length}; the longest needs {longest - 1}"
        )
    if found[_MOST_NAMED:]:
        yield Note(f"so are {sum(counts[0] for _, counts in found[_MOST_NAMED:]):,} chats of further sources")


def learned(config: Config, start: Start, datasets: Datasets) -> Chats | None:
    """The form of the chats that the model will have learned, now or at an earlier start."""
    own = list(_chats(datasets).values())
    if own and config.data.sft:
        return replace(own[0], turn_ends=list(dict.fromkeys(id for one in own for id in one.turn_ends)))
    stored = start.manifest.chats if start.manifest and not config.tokenizer.chat_template else None
    return Chats(**stored) if stored else None
