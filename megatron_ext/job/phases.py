"""The jobs of a recipe. Each later phase is checked as the resume that it will be, from a foreseen checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from megatron_ext.checkpoint import phase
from megatron_ext.checkpoint.folder import Folder, name_of
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.start import Start, Way
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note, warning
from megatron_ext.common.places import Place
from megatron_ext.common.text import ranges
from megatron_ext.config.data_flags import TokenizerFlags
from megatron_ext.data.datasets import open_datasets
from megatron_ext.data.packing import Cursor, estimated_epoch
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.job import exclusions
from megatron_ext.job.job import Job, training_digest


@dataclass(frozen=True)
class _Foreseen(Manifest):
    """Of a checkpoint that is not yet written, and so has no copy of the tokenizer."""

    own_tokenizer: TokenizerFlags = TokenizerFlags()  # noqa: RUF009

    def tokenizer_flags(self, folder: Place) -> TokenizerFlags:
        return self.own_tokenizer


def prepare_all(prepare: Callable[..., Job], start: Start | None = None) -> list[Job]:
    """The job that is to run now, and one for each later phase. `prepare` has all its arguments but `start`.

    A job that is under way has its `start`. It keeps its GPUs for as long as it has a sound phase to train.
    """
    jobs = [prepare(start=start)]
    if problems := list(_other_data(jobs[0])):
        raise InputError(*problems)
    try:
        while (recipe := jobs[-1].start.recipe) and recipe.has_more:
            jobs.append(prepare(start=_after(jobs[-1])))
    except InputError as error:
        if not start:
            raise
        jobs[0].notes.extend(warning(f"mend this before that phase begins: {problem}") for problem in error.problems)
        return jobs
    if problems := list(exclusions.problems(jobs[-1].config, jobs[-1].excluded)):
        raise InputError(*problems)
    last = jobs[-1].config.end(jobs[-1].start.point).iteration
    if jobs[0].start.way is not Way.EVALUATE and (
        late := {n for n in jobs[0].config.faults.iterations_to_skip if n > last}
    ):
        jobs[0].notes.append(
            Note(f"no effect in a run that ends at iteration {last:,}: --iterations-to-skip {ranges(sorted(late))}")
        )
    return jobs


def _after(job: Job) -> Start:
    manifest, end = job.manifest(), job.config.end(job.start.point)
    assert manifest.recipe
    progress = Progress(_position_after(job, end.samples - job.start.point.samples), *end)
    fields: dict[str, Any] = vars(manifest) | {
        "progress": asdict(progress),
        "recipe": manifest.recipe | {"ended": True},
    }
    path = Folder(job.config.checkpoint.save).path / name_of(end.iteration)
    return Start(Way.RESUME, [], _Foreseen(**fields, own_tokenizer=job.config.tokenizer), path)


def _position_after(job: Job, samples: int) -> Position:
    """Each source is taken to give exactly its share. That is near enough for a count of epochs."""
    stored, sources = job.start.progress, job.datasets["train"]
    position = Sampler(
        sources, Position.from_json(stored["position"]) if stored else Position.first(job.config)
    ).position
    taken, packed, total = dict(position.taken), dict(position.packed), sum(source.weight for source in sources)
    for source in sources:
        share = samples * source.weight // total
        if source.is_packed:
            in_an_epoch, tokens = estimated_epoch(source)
            packed[source.cursor_name] = Cursor(tokens=position.tokens_read(source) + share * tokens // in_an_epoch)
        else:
            taken[source.identity] = taken.get(source.identity, 0) + share
    return replace(position, taken=taken, packed=packed)


def _other_data(job: Job) -> Iterator[str]:
    """A phase that has run must lead to the same tokens, with the same weights, wherever they lie now."""
    start, recipe = job.start, job.start.recipe
    stored = start.manifest.read_recipe() if start.manifest and start.trains_on else None
    if not (recipe and stored) or start.way is Way.BRANCH or stored.name not in recipe.names:
        return
    plugins = job.config.plugins.sources
    for name, digest in stored.data.items():
        now = digest
        if name == recipe.name:
            now = training_digest(job.datasets)
        elif name in stored.names and any(flag in phase.DATA_NAMES for flag, *_ in recipe.edits(stored, name, plugins)):
            config, now = replace(recipe.config_of(name, plugins), vocab=job.config.vocab), ""
            with suppress(InputError):
                now = training_digest(open_datasets(config, job.tokenizer, ["train"]))
        if now != digest:
            yield phase.refusal(name, "other training data, weights or --split")
