"""The validation and test mixtures: those that the run began with, whatever has become of its blend."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.start import Start, Way
from megatron_ext.common.errors import InputError, describe_os_error
from megatron_ext.common.notes import Level, Note, warning
from megatron_ext.config import schema
from megatron_ext.config.flag import spell
from megatron_ext.config.schema import Config
from megatron_ext.data.datasets import SPLITS, Datasets, open_datasets
from megatron_ext.data.held_out import HeldOut, Selection
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile
from megatron_ext.tokenizer import Tokenizer

_WORDS = {"valid": "validation", "test": "test"}
_WAY_OF_READING = (
    "seq_length",
    "reset_position_ids",
    "reset_attention_mask",
    "eod_mask_loss",
    "full_validation",
    "sft",
    "pack_documents",
)
Mixture = list[dict[str, Any]]


class _Lost(Exception):
    """Why the flags that are given leave no way to keep a mixture."""


class _Missing(_Lost):
    """The same for a file that is gone or rewritten, which its user may be able to put back."""


def name_problems(config: Config, datasets: Datasets) -> Iterator[str]:
    names, sources = config.evaluation.validation_set_names, datasets.get("valid")
    if names and sources is not None and (len(names) != len(sources) or len(set(names)) != len(names)):
        yield f"--validation-set-names needs {len(sources)} different names, one for each validation source"


def held_out(
    config: Config, tokenizer: Tokenizer, datasets: Datasets, start: Start
) -> tuple[dict[str, HeldOut], dict[str, Mixture], list[Note]]:
    """What to evaluate on, what to keep in checkpoints, and what the user should know. The first two are by split."""
    splits, notes = {}, []
    goes_on = start.way is not Way.FINETUNE
    mixtures = _first_mixtures(start.manifest, config, tokenizer, datasets) if start.manifest and goes_on else {}
    for split, word in _WORDS.items():
        names = config.evaluation.validation_set_names if split == "valid" else ()
        given = _named(datasets.get(split, []), names, mixtures.get(split, []))
        # A run whose training data is given anew goes on measuring what it did.
        is_wanted = given.sources or (start.trains_on and split in datasets and mixtures.get(split))
        if not is_wanted:
            continue
        if given.sources:
            splits[split] = given
        if split not in mixtures or _shares(given.stored()) == _shares(mixtures[split]):
            continue
        try:
            splits[split] = _kept(given, mixtures[split], split, config, (given.sources or datasets["train"])[0])
            notes.append(Note(f"the blend has changed; {split}_loss stays on the mixture that the run began with"))
        except _Lost as reason:
            if isinstance(reason, _Missing) and start.trains_on:
                raise InputError(
                    f"the run's {word} data cannot be read ({reason}); put it back, or give --reset-validation-mixture "
                    f"for a {split}_loss that is no match for earlier ones"
                ) from None
            outcome = (
                f"is now of other {word} data, and no match for earlier ones" if given.sources else "is no longer taken"
            )
            notes.append(warning(f"{split}_loss {outcome}: {reason}"))
            if config.evaluation.reset_validation_mixture:
                mixtures = {other: mixture for other, mixture in mixtures.items() if other != split}
    if "valid" in splits:
        if "valid" in mixtures and start.manifest:
            notes += _other_samples(start.manifest.flags, config, Level.NOTE if start.begins_phase else Level.WARNING)
        notes += _cost(Selection(splits["valid"], "valid", config, 0), config)
    # A start that does not evaluate a split passes its mixture on.
    return splits, mixtures | {split: one.stored() for split, one in splits.items()}, notes


def _named(sources: list[Source], names: Sequence[str], mixture: Mixture) -> HeldOut:
    """A source keeps the name under which its losses have been recorded, also when its file has moved."""
    known = {entry["identity"]: entry["name"] for entry in mixture}
    return HeldOut.of(sources, names or [known.get(source.identity, source.name) for source in sources])


def _first_mixtures(manifest: Manifest, config: Config, tokenizer: Tokenizer, datasets: Datasets) -> dict[str, Mixture]:
    """A checkpoint of version 1 does not list them, but has the flags that made them."""
    weights = {source.identity: source.weight for source in datasets.get("train", ())}
    if manifest.version > 1 or not manifest.progress or manifest.progress["position"]["weights"] == weights:
        return manifest.mixtures
    with suppress(InputError, OSError):
        then = open_datasets(replace(config, data=manifest.section(schema.Data)), tokenizer, SPLITS[1:])
        return {split: HeldOut.of(sources).stored() for split, sources in then.items() if sources}
    return {split: [] for split in _WORDS}


def _shares(mixture: Mixture) -> list[tuple[str, int]]:
    return [(entry["identity"], entry["weight"]) for entry in mixture]


def _kept(given: HeldOut, mixture: Mixture, split: str, config: Config, like: Source) -> HeldOut:
    if not mixture:
        raise _Lost("the files that the checkpoint's flags name cannot be opened")
    if config.evaluation.reset_validation_mixture:
        raise _Lost("--reset-validation-mixture is given")
    at_hand = {source.identity: (source, name) for source, name in zip(given.sources, given.names, strict=True)}
    is_asked_for = config.checkpoint.eval_only or getattr(config.data, f"{split}_data_path")
    # Under the same path, other tokens are a file that was rewritten, and not a choice of other data.
    paths = set() if config.checkpoint.eval_only else {entry["path"] for entry in given.stored()}
    if is_asked_for and not any(entry["identity"] in at_hand or entry["path"] in paths for entry in mixture):
        raise _Lost("the flags name none of the data that the run began with")
    kept = []
    for entry in mixture:
        if entry["identity"] in at_hand:
            source, name = at_hand.pop(entry["identity"])
        else:
            source, name = _reopen(entry, like), entry["name"]
        kept.append((replace(source, weight=entry["weight"]), name))
    kept += [(replace(source, weight=0), name) for source, name in at_hand.values()]
    return HeldOut.of([source for source, _ in kept], [name for _, name in kept])


def _reopen(entry: dict[str, Any], like: Source) -> Source:
    if not entry["path"]:
        raise _Lost("the run began on mock data")
    try:
        file = TokenFile(entry["path"], like.file.cache if like.file else None)
    except (InputError, OSError) as error:
        raise _Missing(describe_os_error(error) if isinstance(error, OSError) else str(error)) from None
    source = replace(like, file=file, **{key: entry[key] for key in ("identity", "first_token", "tokens")})
    if not source.identity.startswith(file.fingerprint()):
        raise _Missing(f"{entry['path']} now holds other tokens")
    if not source.samples_per_epoch:
        raise _Lost(f"{entry['name']} is too short for --seq-length")
    return source


def _other_samples(stored: dict[str, Any], config: Config, level: Level) -> Iterator[Note]:
    now = config.flags()
    changed = [spell(name) for name in _WAY_OF_READING if stored[name] != now[name]]
    if stored["eval_samples"] not in (0, now["eval_samples"]) and not now["full_validation"]:
        changed.append(f"--eval-samples (from {stored['eval_samples']:,} to {now['eval_samples']:,})")
    if changed:
        yield Note(f"valid_loss is no match for earlier ones, after the change of {', '.join(changed)}", level)


def _cost(selection: Selection, config: Config) -> Iterator[Note]:
    flags, asked = config.evaluation, config.evaluation.eval_samples
    if not (flags.full_validation or flags.multiple_validation_sets) and (own := selection.own.sum()) > 2 * asked:
        yield Note(
            f"an evaluation reads {own:,} samples for its sources' own losses, and only {asked:,} for valid_loss; "
            "lower --eval-samples-per-source to spend less"
        )
