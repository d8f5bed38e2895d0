"""Keeps apart what a run trains on and what it measures itself on, over all its starts and through its branches."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.checkpoint.start import Start, Way
from megatron_ext.common import places
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note, warning
from megatron_ext.config.schema import Config
from megatron_ext.data import ranges
from megatron_ext.data.datasets import Datasets
from megatron_ext.data.held_out import HeldOut
from megatron_ext.data.ranges import Range, Span
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile

_MOST_TOLD = 3


@dataclass(frozen=True)
class Leaks:
    # Of all the run's starts, this one's too: what it has held out, and the path of each source that it has trained on.
    held_out: list[Range]
    trained: dict[str, str]
    problems: list[str]
    notes: list[Note]


def _held_out_before(start: Start) -> dict[str, Range]:
    """Before version 3, a checkpoint lists only its current mixtures."""
    if not start.manifest or start.way is Way.FINETUNE:
        return {}
    entries = (entry for mixture in start.manifest.mixtures.values() for entry in mixture)
    listed = [{"name": entry["name"], "identity": entry["identity"], "landmarks": []} for entry in entries]
    return {one["identity"]: one for one in (*listed, *start.manifest.held_out)}


def _trained_before(start: Start) -> dict[str, str]:
    """What the checkpoint's weights have been trained on. Before version 3, it has no paths."""
    if not (manifest := start.manifest):
        return {}
    position: dict[str, Any] = manifest.progress["position"] if manifest.progress else {"taken": {}, "weights": {}}
    return dict.fromkeys(position["taken"] | position["weights"], "") | manifest.trained


def _reopened(paths: dict[str, str], at_hand: dict[str, Source], like: Source) -> Iterator[Source]:
    """Those of the sources that are still to be had."""
    for identity, path in paths.items():
        if identity in at_hand:
            yield at_hand[identity]
        elif path and (span := Span.of(identity)):
            with suppress(InputError, OSError):
                if (file := TokenFile(path, like.file.cache if like.file else None)).fingerprint() == span.fingerprint:
                    yield replace(
                        like, identity=identity, file=file, first_token=span.first, tokens=span.end - span.first
                    )


def _shared(held_out: list[Range], identities: Iterable[str], sources: Iterable[Source]) -> list[tuple[str, str]]:
    """The identities of each range and source that share tokens, within a file or across two."""
    across = [(one["identity"], source.identity) for one, source in ranges.copies(held_out, sources)]
    return list(dict.fromkeys([*ranges.overlaps((one["identity"] for one in held_out), identities), *across]))


def find(config: Config, start: Start, datasets: Datasets, held_out: dict[str, HeldOut]) -> Leaks:
    before, seen = _held_out_before(start), _trained_before(start)
    training = {source.identity: source for source in datasets.get("train", ())}
    now = {s.identity: (s, name) for one in held_out.values() for s, name in zip(one.sources, one.names, strict=True)}
    unmarked = [pair for key, pair in now.items() if not before.get(key, {}).get("documents")]
    marked = places.each(lambda pair: ranges.range_of(*pair), unmarked, any(s.is_remote for s, _ in unmarked))
    fresh = {one["identity"]: one for one in marked}
    everything = before | fresh
    if start.trains_on and start.manifest and start.manifest.version == 1 and seen.keys() == training.keys():
        before = everything  # it lists nothing, and its data is as it was
    trained = {} if start.way is Way.FINETUNE else seen

    problems = []
    joining = {identity: source for identity, source in training.items() if identity not in trained}
    for held, identity in _shared(list(everything.values()), joining, joining.values()):
        problems.append(_of_a_new_source(joining[identity].name, everything[held]["name"], held in before))

    # A run that an earlier release let train on its validation data goes on, and a fine-tune chooses its data anew.
    too_low = [held for held, _ in ranges.overlaps(now.keys() & before, seen)]
    is_named = start.way is Way.EVALUATE and (config.data.valid_data_path or config.data.test_data_path)
    if new := [everything[identity] for identity in now if identity not in before]:
        for held, _ in _shared(new, seen, _reopened(seen, training, next(iter(now.values()))[0])):
            if is_named or start.way is Way.FINETUNE:
                too_low.append(held)
            else:
                problems.append(
                    f"this run has trained on tokens that would now be held out of {now[held][1]}; keep the run's "
                    "--split, or give other data as --valid-data-path and --test-data-path"
                )
    warnings = [f"the model has trained on tokens of {now[held][1]}, so its loss there is too low" for held in too_low]
    paths = {identity: source.file.location for identity, source in training.items() if source.file}
    return Leaks(list(everything.values()), trained | paths, _first(problems), list(map(warning, _first(warnings))))


def _of_a_new_source(source: str, held_out: str, was_held_out: bool) -> str:
    if was_held_out:
        return (
            f"{source} would now train on tokens that this run has held out of {held_out}. Keep the run's files and "
            "its --split, and add new text as a file of its own; or begin a new run with --finetune"
        )
    return (
        f"{source} would train on tokens that are held out of {held_out}; leave one of them out, or divide the data "
        "with --data-path and --split"
    )


def _first(messages: list[str]) -> list[str]:
    return list(dict.fromkeys(messages))[:_MOST_TOLD]
