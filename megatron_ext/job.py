"""A job: flags that have been parsed and checked, with their tokenizer and data opened. No torch import."""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.config import validate
from megatron_ext.config.flag import spell
from megatron_ext.config.notes import notes
from megatron_ext.config.parse import Parsed, parse
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Config
from megatron_ext.data.datasets import SPLITS, Datasets, open_datasets
from megatron_ext.errors import InputError, collect
from megatron_ext.files import unwritable
from megatron_ext.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Job:
    config: Config
    tokenizer: Tokenizer
    datasets: Datasets
    # What the user should know before the run starts.
    notes: list[str]


def prepare(argv: Sequence[str], world_size: int = 1) -> Job:
    """Raises one `InputError` with all that is wrong."""
    parsed = parse(argv)
    given, problems = parsed.values, parsed.problems
    if world_size > 1 and given.get("nproc", world_size) != world_size:
        problems.append(f"--nproc {given['nproc']} starts ranks, and a launcher has started {world_size}; remove it")
    config = resolve(given, given.get("nproc", world_size))

    tokenizer, datasets = None, {}
    if not parsed.failed.intersection(vars(config.tokenizer)):
        with collect(problems):
            tokenizer = load_tokenizer(config.tokenizer)
            config = replace(config, vocab=max(tokenizer.size, config.tokenizer.vocab_size))
    problems += _flag_problems(config, parsed)
    if not parsed.failed.intersection(vars(config.data)):
        with collect(problems):
            datasets = open_datasets(config, tokenizer, SPLITS if config.logging.eval_iters else SPLITS[:1])
    problems += _environment_problems(config)
    if problems or tokenizer is None:
        raise InputError(*problems)
    return Job(config, tokenizer, datasets, [*parsed.notes, *notes(config, given)])


def _flag_problems(config: Config, parsed: Parsed) -> Iterator[str]:
    """A check is left out when a flag that it needs is missing or malformed: that has been said already."""
    given: dict[str, Any] = parsed.values
    mentioned = {*given, *parsed.failed}
    yield from validate.missing(mentioned, [*validate.MODEL_REQUIRED, "micro_batch_size", "lr"])
    if all(name in given for name in validate.MODEL_REQUIRED):
        yield from validate.model_problems(config.model, mentioned)
        if not parsed.failed.intersection(vars(config.parallel)):
            yield from validate.layout_problems(config)
    if not parsed.failed.intersection(("train_iters", "train_samples", *vars(config.schedule))):
        yield from validate.schedule_problems(config)
    yield from validate.conflicts(config, given)


def _environment_problems(config: Config) -> Iterator[str]:
    if config.kernels.te and not importlib.util.find_spec("transformer_engine"):
        yield (
            "--transformer-impl transformer_engine needs Transformer Engine. On a machine with CUDA, run "
            "`pip install --no-build-isolation '.[te]'` in the checkout; or use --transformer-impl local"
        )
    for name, is_folder in {"metrics_file": False}.items():
        if (path := config.flags()[name]) and (reason := unwritable(path, is_folder)):
            yield f"{spell(name)} {path}: {reason}; give another path"
