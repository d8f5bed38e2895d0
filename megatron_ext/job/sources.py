"""The data that a job opens, and what its user should know of it."""

from collections.abc import Iterator

from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.start import Start, Way
from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note
from megatron_ext.config.data_flags import DATA_FLAGS
from megatron_ext.config.flag import spell
from megatron_ext.config.schema import Config
from megatron_ext.config.setting import Parsed
from megatron_ext.data.datasets import SPLITS, Datasets, open_datasets
from megatron_ext.data.packing import estimated_epoch
from megatron_ext.tokenizer import Tokenizer

_MOST_SOURCES_SHOWN = 20


def open_data(config: Config, tokenizer: Tokenizer | None) -> Datasets:
    if not config.checkpoint.eval_only:
        return open_datasets(config, tokenizer, SPLITS if config.evaluation.eval_iters else SPLITS[:1])
    data = config.data
    is_named = data.data_path or data.data_args_path or data.mock_data or data.valid_data_path or data.test_data_path
    if config.evaluation.eval_tasks and not (is_named and config.evaluation.eval_iters):
        return {}
    datasets = open_datasets(config, tokenizer, SPLITS[1:])
    if not any(datasets.values()):
        raise InputError("--eval-only has no data; give --valid-data-path, or a second share in --split")
    return datasets


def inherited_problems(start: Start, parsed: Parsed, datasets: Datasets) -> Iterator[str]:
    """A path that the user has not given again must lead to the tokens that it did."""
    naming = [
        name for name in DATA_FLAGS if name in parsed.inherited and name not in ("valid_data_path", "test_data_path")
    ]
    if naming and start.progress and not start.recipe and (read := start.progress["position"]["weights"]):
        files = {identity.partition("/")[0] for identity in read}
        if others := [s.name for s in datasets.get("train", ()) if s.identity.partition("/")[0] not in files]:
            yield f"{others[0]} is not what the run has read; give {spell(naming[0])} with its data, or with the new"
    naming = [name for name in DATA_FLAGS if name in parsed.inherited and name != "train_data_path"]
    if naming and start.way is Way.EVALUATE and start.manifest and start.manifest.mixtures:
        entries = (*start.manifest.held_out, *(one for mixture in start.manifest.mixtures.values() for one in mixture))
        files = {entry["identity"].partition("/")[0] for entry in entries}
        if others := [
            s.name for split in datasets.values() for s in split if s.identity.partition("/")[0] not in files
        ]:
            yield f"{others[0]} is not what the run has measured itself on; give {spell(naming[0])} yourself"


def changes(start: Start, datasets: Datasets) -> Iterator[Note]:
    if start.progress:
        position = start.progress["position"]
        known = position["taken"] | position["weights"] | position.get("packed", {})
        if new := [s.name for s in datasets.get("train", ()) if not known.keys() & {s.identity, s.cursor_name}]:
            more = f" and {len(new) - 3} more" if len(new) > 3 else ""
            yield Note(
                f"new to this run, or cut by another --split, and so read from the start: {', '.join(new[:3])}{more}"
            )


def data_table(config: Config, datasets: Datasets, progress: Progress) -> list[str]:
    """The tokens and epochs that each source will have given by the end of the run. Nothing for mock data."""
    sources = [source for source in datasets.get("train", ()) if source.file]
    to_come = config.end(progress.point).samples - progress.consumed_samples
    total, rows = sum(source.weight for source in sources), [["source", "share", "has", "will give", "epochs"]]
    for source in sources[:_MOST_SOURCES_SHOWN]:
        has, in_a_sample = source.tokens, float(source.seq_length)
        if source.is_packed:
            samples, has = estimated_epoch(source)
            in_a_sample = has / samples
        tokens = progress.position.tokens_read(source) + to_come * in_a_sample * source.weight / total
        counts = (f"{text.count(n)} tokens" for n in (has, tokens))
        rows.append([source.name, f"{source.weight / total:.1%}", *counts, f"{tokens / has:.2f}"])
    if len(sources) > _MOST_SOURCES_SHOWN:
        rows.append([f"and {len(sources) - _MOST_SOURCES_SHOWN} more", "", "", "", ""])
    return [text.table(rows)] if sources else []
