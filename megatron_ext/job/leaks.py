"""Keeps apart what a run trains on and what it measures itself on, over all its starts and through its branches."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron_ext.checkpoint.start import Start, Way
from megatron_ext.config.schema import Config
from megatron_ext.data import ranges
from megatron_ext.data.datasets import Datasets
from megatron_ext.data.held_out import HeldOut
from megatron_ext.data.ranges import Range

_MOST_TOLD = 3


@dataclass(frozen=True)
class Leaks:
    # All that the run has held out, this start's too.
    held_out: list[Range]
    problems: list[str]
    notes: list[str]


def _remembered(start: Start) -> dict[str, Range]:
    """Before version 3, a checkpoint lists only its current mixtures."""
    if not start.manifest or start.way is Way.FINETUNE:
        return {}
    entries = (entry for mixture in start.manifest.mixtures.values() for entry in mixture)
    listed = [{"name": entry["name"], "identity": entry["identity"], "landmarks": []} for entry in entries]
    return {one["identity"]: one for one in (*listed, *start.manifest.held_out)}


def find(config: Config, start: Start, datasets: Datasets, held_out: dict[str, HeldOut]) -> Leaks:
    before, training = _remembered(start), {source.identity: source for source in datasets.get("train", ())}
    trained = start.progress["position"]["taken"] if start.progress else {}
    known = trained | start.progress["position"]["weights"] if start.progress else {}
    now = {s.identity: (s, name) for one in held_out.values() for s, name in zip(one.sources, one.names, strict=True)}
    fresh = {key: ranges.range_of(*pair) for key, pair in now.items() if not before.get(key, {}).get("landmarks")}
    everything = before | fresh
    if start.manifest and start.manifest.version == 1 and known.keys() == training.keys():
        before = everything  # it lists nothing, and its data is as it was

    pairs = list(ranges.overlaps(everything, trained | training))
    new_sources = [source for identity, source in training.items() if identity not in known]
    old_sources = [source for identity, source in training.items() if identity in known]
    new_ranges = [one for identity, one in everything.items() if identity not in before]
    copies = (*ranges.copies(list(everything.values()), new_sources), *ranges.copies(new_ranges, old_sources))
    pairs += [(one["identity"], source.identity) for one, source in copies]

    problems, notes = list[str](), list[str]()
    for held, trains in dict.fromkeys(pairs):
        name = everything[held]["name"]
        is_named = start.way is Way.EVALUATE and (config.data.valid_data_path or config.data.test_data_path)
        if (held in before and trains in known) or is_named:
            notes += [f"warning: the run has trained on tokens of {name}, so its loss there is too low"] * (held in now)
        else:
            problems += _told(
                name, training[trains].name if trains in training else None, held in before, trains in known
            )
    return Leaks(list(everything.values()), _first(problems), _first(notes))


def _told(held_out: str, source: str | None, was_held_out: bool, was_trained_on: bool) -> Iterator[str]:
    if was_held_out:
        yield (
            f"{source} would now train on tokens that this run has held out of {held_out}; keep the run's --split and "
            "leave its validation and test data out of the training data, or begin a new run with --finetune"
        )
    elif was_trained_on:
        yield (
            f"this run has trained on tokens that would now be held out of {held_out}; keep the run's --split, or "
            "give other data as --valid-data-path and --test-data-path"
        )
    else:
        yield (
            f"{source} would train on tokens that are held out of {held_out}; leave one of them out, or divide the "
            "data with --data-path and --split"
        )


def _first(messages: list[str]) -> list[str]:
    return list(dict.fromkeys(messages))[:_MOST_TOLD]
