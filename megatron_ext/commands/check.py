"""Would this job start, and fit? Takes the job's own flags, needs no GPU, and writes nothing of the job's."""

import math
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from megatron_ext import validation
from megatron_ext.architecture import architecture_of
from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.lock import refusal
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.start import no_whole_checkpoint
from megatron_ext.commands.train import saving_between_phases
from megatron_ext.common import text
from megatron_ext.common.arguments import Parser, positive
from megatron_ext.common.notes import Note, warning
from megatron_ext.common.objects import is_object_url
from megatron_ext.config.layout import describe_layout
from megatron_ext.config.parse import parse
from megatron_ext.config.phases import in_phase
from megatron_ext.config.resolve import resolve
from megatron_ext.config.run_flags import Schedule
from megatron_ext.config.schema import Config
from megatron_ext.data.sampler import Position
from megatron_ext.hf.choice import export_line
from megatron_ext.job import Job, data_table, prepare, prepare_all
from megatron_ext.job.layouts import fp8_card_problems, in_phase_named
from megatron_ext.mcore.loading import import_megatron
from megatron_ext.planner import hardware, memory
from megatron_ext.planner.advice import advice
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.memory import checkpoint_bytes
from megatron_ext.runtime.compiler import compiler_problems
from megatron_ext.runtime.open_files import limit_problems


def _free_bytes(folder: str) -> int | None:
    """None in an object store."""
    if is_object_url(folder):
        return None
    path = Path(folder).absolute()
    return shutil.disk_usage(next(parent for parent in (path, *path.parents) if parent.exists())).free


def _disk_problems(config: Config) -> Iterator[str]:
    flags = config.checkpoint
    if flags.save and not flags.eval_only:
        folder, free = Folder(flags.save), _free_bytes(flags.save)
        there = len(folder.iterations())
        # The new checkpoint is whole before an old one goes.
        more = max(1, flags.keep_checkpoints + 1 - there) if flags.keep_checkpoints else 1
        if free is not None and free < more * checkpoint_bytes(config):
            yield (
                f"--save {flags.save} has {text.size(free)} free, and needs room for "
                f"{text.plural(more, 'checkpoint')} of {text.size(checkpoint_bytes(config))}; "
                "free some, or give another folder"
            )
        elif free is not None and flags.save_wgrads_interval:
            saves = config.batch.end()[0] // flags.save_wgrads_interval
            size = 4 * architecture_of(config).parameters
            if free < more * checkpoint_bytes(config) + saves * size:
                yield (
                    f"--save {flags.save} has {text.size(free)} free, and over the whole run --save-wgrads-interval "
                    f"{flags.save_wgrads_interval} keeps {saves:,} × {text.size(size)}; raise it, or free some"
                )
        if holder := folder.holder():
            yield refusal(folder.path, holder)


def _device_problems(config: Config, machine: Machine | None) -> Iterator[str]:
    on_gpu = bool(machine) and config.parallel.distributed_backend != "gloo"
    yield from compiler_problems(config, on_gpu)
    yield from validation.device_problems(config, on_gpu)
    if machine and on_gpu:
        yield from fp8_card_problems(config, gpu := machine.gpu)
        # Only what exceeds the card itself: an estimate must not stop a job that would just have fitted.
        if memory.fullest(config, machine).total > gpu.memory_gib * 2**30:
            yield f"the job does not fit in each {gpu.name}. {advice(config, machine)}".replace("\n", "\n    ")


def _checkpoint_notes(job: Job) -> list[Note]:
    """Compares the files' sizes. Checksums would take as long as the job's own load."""
    if job.start.path and not job.start.manifest:
        from megatron_ext.checkpoint.tensors import Reader

        reader = Reader(job.start.path)
        reader.check_shapes(job.config, job.start.manifest)
        return reader.padding_notes(job.config.vocab)
    faults: list[str] = []
    for path in job.start.candidates:
        try:
            manifest = manifests.read(path)
            manifests.check_sizes(path, manifest, manifest.files)
        except manifests.Damaged as damage:
            faults.append(f"{path.name}: {damage}")
        else:
            return [warning(f"{fault}, so the job will start from {path.name}") for fault in faults]
    if faults:
        raise no_whole_checkpoint(str(job.start.candidates[0].parent), faults)
    return []


def _rate_notes(job: Job) -> Iterator[Note]:
    """The formulas are megatron-core's, whose import is worth its seconds only if the schedule has changed."""
    manifest, config = job.start.manifest, job.config
    if manifest and job.start.trains_on:
        length = (manifest.flags["train_iters"], manifest.flags["train_samples"])
        is_the_same = manifest.section(Schedule) == config.schedule and not job.start.begins_phase
        if not is_the_same or length != (config.batch.train_iters, config.batch.train_samples):
            import_megatron(on_gpu=False)
            from megatron_ext.optim.schedule import rate_jump

            yield from rate_jump(job.start, config)


def _tasks(job: Job) -> Iterator[str]:
    """Loading them also fills the cache from which a node with no network reads."""
    if job.config.evaluation.eval_tasks:
        from megatron_ext.tasks.suite import Suite

        yield Suite(job.config, job.tokenizer).describe()


def _stored_bytes(job: Job) -> int:
    """Of the checkpoints that it leaves."""
    flags, steps = job.config.checkpoint, job.config.end(job.start.point).iteration - job.start.point.iteration
    saves = steps // flags.save_interval + 1 if flags.save_interval else 1
    milestones = steps // flags.save_retain_interval if flags.save_retain_interval else 0
    kept = min(saves, milestones + (flags.keep_checkpoints or saves))
    if job.start.recipe and job.start.recipe.has_more:  # the next phase's saves take the place of the newest
        return checkpoint_bytes(job.config) * (min(saves, milestones + 1) if flags.keep_checkpoints else saves)
    return checkpoint_bytes(job.config) * (kept + bool(flags.clock_minutes))


def _report(job: Job, machine: Machine | None, total: int) -> Iterator[str]:
    """`total` is the size of all checkpoints by its end."""
    config, stored = job.config, job.start.progress
    progress = Progress.from_json(stored) if stored else Progress(Position.first(config))
    last = config.end(progress.point).iteration
    need = memory.fullest(config, machine or hardware.H100)
    room = (
        f"of {text.size(machine.usable_bytes)} usable on each {machine.gpu.name}"
        if machine
        else "on a GPU; --gpu NAME checks it"
    )
    rows = [("phase", job.start.recipe.describe())] if job.start.recipe else []
    rows += [
        ("model", f"{architecture_of(config).size_in_words()}, {config.precision.name}{config.model.mup_in_words}"),
        ("layout", f"{describe_layout(config)}, on {text.plural(config.world_size, 'rank')}"),
        (
            "run",
            f"iterations {progress.iteration + 1:,} to {last:,}" if last > progress.iteration else "it only evaluates",
        ),
        ("export", export_line(config, job.tokenizer, job.start)),
        ("memory", f"about {text.size(need.total)} {room}"),
    ]
    notes, flags = list(job.notes), config.checkpoint
    if flags.save:
        free = _free_bytes(flags.save)
        sizes = f"{text.size(checkpoint_bytes(config))} a save, {text.size(total)} in all"
        rows.append(("store", sizes) if free is None else ("disk", f"{sizes}; {text.size(free)} free"))
        if free is not None and total > free:
            notes.append(warning("the disk will fill before the run ends; give --keep-checkpoints"))
    if machine and need.with_room > machine.usable_bytes:
        notes.append(warning("memory is tight; `megatron-ext plan` lists layouts with more room"))
    yield from (
        text.table(rows + job.origin, ""),
        *data_table(config, job.datasets, progress),
        *map(str, notes),
    )


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext check", __doc__)
    parser.add_argument(
        "--world-size", type=positive, metavar="N", help="the job's ranks [--nproc, or the fewest for its layout]"
    )
    parser.add_argument("--gpu", metavar="NAME", help=f"{', '.join(hardware.KNOWN)}, or a YAML file [this machine's]")
    parser.add_argument("--gpus-per-node", type=positive, default=8, metavar="N", help="for --auto-parallel [8]")
    options, flags = parser.parse_with_flags(argv)
    gpu, parsed = hardware.find(options.gpu) if options.gpu else hardware.detect(), parse(flags)
    phases = [in_phase(parsed.choices, parsed.phases, index) for index in range(len(parsed.phases))]
    layouts = [resolve(choices.values).parallel for choices in phases or [parsed.choices]]
    # Under --nproc, each phase has its own ranks.
    fewest = 1 if any(one.nproc for one in layouts) else math.lcm(*(one.grid(1).fewest_ranks for one in layouts))
    machine = Machine(gpu, options.gpus_per_node) if gpu else None
    prepared = partial(
        prepare,
        world_size=options.world_size or fewest,
        machine=hardware.machine_of(None if layouts[0].distributed_backend == "gloo" else gpu, options.gpus_per_node),
        more_checks=lambda config: [
            *_device_problems(config, machine),
            *_disk_problems(config),
            *limit_problems(config.world_size),
        ],
        runs_here=not options.gpu,
    )
    jobs = saving_between_phases(flags, options.world_size or 1, lambda own: prepare_all(partial(prepared, own)))
    jobs[0].notes.extend(_checkpoint_notes(jobs[0]))
    reports, stored = [], 0
    for job in jobs:
        job.notes.extend(_rate_notes(job))
        stored += _stored_bytes(job)
        with in_phase_named(job.start.recipe.name if job.start.recipe else ""):
            reports.append("\n".join([*_report(job, machine, stored), *_tasks(job)]))
    whole = f"any of these {len(jobs)} phases" if len(jobs) > 1 else "this job"
    print(
        text.printable(
            "\n\n".join(reports) + "\n" * (1 + (len(jobs) > 1)) + f"ok: nothing found that would stop {whole}"
        )
    )
