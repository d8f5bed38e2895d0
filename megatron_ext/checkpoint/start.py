"""In which way a job starts, and from which checkpoint. No torch import."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint import retention
from megatron_ext.checkpoint.folder import Folder, is_checkpoint, is_ours, iteration_of, name_of, other_format
from megatron_ext.checkpoint.manifest import Damaged, Manifest
from megatron_ext.checkpoint.recipe import Recipe
from megatron_ext.common import places
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note
from megatron_ext.common.objects import is_object_url, remembering
from megatron_ext.common.places import Place
from megatron_ext.config import schema
from megatron_ext.config.batch_flags import Point
from megatron_ext.config.flag import spell


class Way(Enum):
    NEW = "begins a new run"
    # From the latest checkpoint in --save, and from an earlier one.
    RESUME = "resumes after"
    REWIND = "rewinds to"
    # The same run, which saves elsewhere or not at all.
    CONTINUE = "continues after"
    BRANCH = "branches from"
    FINETUNE = "fine-tunes the weights of"
    EVALUATE = "evaluates"


@dataclass(frozen=True)
class Start:
    way: Way = Way.NEW
    # Best first. Only a full check of the first tells whether the next is needed.
    candidates: list[Place] = field(default_factory=list)
    # Of the first candidate that passes the quick check. None for a checkpoint of stock megatron-core.
    manifest: Manifest | None = None
    path: Place | None = None
    notes: list[Note] = field(default_factory=list)
    # Whether --ckpt-step chose it.
    chosen: bool = False
    # The model's flags that a checkpoint of Megatron-LM names.
    stated: dict[str, Any] = field(default_factory=dict)
    # A digest of the flags as they were given, by which a later start knows the same command.
    command: str = ""
    # With the phase that this start trains.
    recipe: Recipe | None = None

    @property
    def point(self) -> Point:
        return Point.of(self.progress)

    @property
    def began(self) -> Point:
        return self.recipe.began if self.recipe else Point()

    @property
    def begins_phase(self) -> bool:
        """Whether its length and its schedule are new, and not the checkpoint's."""
        return bool(self.recipe) and self.point == self.began

    @property
    def progress(self) -> dict[str, Any] | None:
        """Where the checkpoint's run stands, unless only weights are taken."""
        return self.manifest.progress if self.manifest and self.way is not Way.FINETUNE else None

    @property
    def weights_only(self) -> bool:
        return bool(self.path) and not self.progress

    @property
    def in_place(self) -> bool:
        return self.way in (Way.RESUME, Way.REWIND)

    @property
    def trains_on(self) -> bool:
        """Whether training goes on from where the checkpoint's run stands."""
        return self.in_place or self.way in (Way.CONTINUE, Way.BRANCH)

    @property
    def lineage(self) -> list[str]:
        if self.manifest:
            return self.manifest.lineage
        return [places.real(self.path)] if self.path else []

    @property
    def parent(self) -> dict[str, Any] | None:
        """The checkpoint from which this run has branched, now or at an earlier start."""
        if not (self.manifest and self.progress and self.path):
            return None
        if self.way is not Way.BRANCH:
            return self.manifest.parent
        iteration = self.progress["iteration"]
        return {"run_id": self.manifest.run_id, "iteration": iteration, "path": places.absolute(self.path)}


def same_folder(first: str | Place, second: str | Place) -> bool:
    return bool(first and second) and places.real(first) == places.real(second)


@remembering()
def find_start(flags: schema.Checkpoint, command: str) -> Start:
    source = flags.branch_from or flags.pretrained_checkpoint or flags.load
    if flags.ckpt_step == 0 and not (source and 0 in Folder(source).iterations()):
        flags = replace(flags, ckpt_step=None)  # as in Megatron-LM, the latest
    start = _written_by_this_job(flags) or (_branch(flags) if flags.branch_from else _load(flags, command))
    return replace(start, way=Way.EVALUATE if flags.eval_only else start.way, command=command)


@remembering()
def after_a_phase(save: str) -> Start:
    """The job goes on from what it has just saved, however it first started."""
    return _own_run("--save", save)


def save_problems(start: Start, flags: schema.Checkpoint) -> Iterator[str]:
    if not flags.save or start.in_place or flags.eval_only:
        return
    own = Folder(flags.save)
    if not own.is_used():
        if start.way is not Way.BRANCH and (parent := own.parent()):
            yield f"--save {flags.save} {_unsaved_branch(parent)}"
        return
    way_on = (
        "To go on with them, give the same folder to --load, without --finetune (--pretrained-checkpoint applies only "
        "while it is empty); else give another --save"
    )
    if start.path and same_folder(start.path.parent, flags.save):
        if not (start.manifest and start.manifest.progress):
            way_on = "They are weights, and no run to resume, so give another --save"
        elif start.progress:
            way_on = (
                f"Give another --save, or rewind with --load {flags.save} --ckpt-step {start.progress['iteration']}"
            )
    yield f"--save {flags.save} already holds checkpoints, which this run would overwrite. {way_on}"


def _unsaved_branch(parent: dict[str, Any]) -> str:
    return (
        f"holds a branch of {parent['path']} that has saved nothing yet; give that branch's own command again, with "
        "--branch-from, or give another --save"
    )


def _written_by_this_job(flags: schema.Checkpoint) -> Start | None:
    """A job that SLURM or Ray starts again goes on from its own checkpoints, whatever and however it first loaded."""
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    job = os.environ.get("MEGATRON_EXT_JOB_ID") or (requeued and os.environ.get("SLURM_JOB_ID"))
    if not (job and flags.save) or flags.eval_only or not Folder(flags.save).is_used():
        return None
    start = _own_run("--save", flags.save)
    return start if start.manifest and start.manifest.slurm_job == job else None


def _load(flags: schema.Checkpoint, command: str) -> Start:
    is_own = same_folder(flags.load, flags.save)
    if not flags.load or (is_own and not Folder(flags.load).is_used()):
        return _pretrained(flags) if flags.pretrained_checkpoint else _new_run(flags)
    # The step is the pretrained folder's. Applied here, it would rewind the run at each start.
    step = None if flags.pretrained_checkpoint else flags.ckpt_step
    if not is_own or flags.finetune or flags.eval_only:
        start = open_start("--load", flags.load, step, flags.finetune, foreign_ok=flags.eval_only)
    else:
        start = _own_run("--load", flags.load) if step is None else _rewind(flags.load, step, command)
    if flags.pretrained_checkpoint:
        start.notes.append(Note(f"--load {flags.load} has a checkpoint, so --pretrained-checkpoint no longer applies"))
    return start


def _new_run(flags: schema.Checkpoint) -> Start:
    names = ("exit_on_missing_checkpoint", "finetune", "eval_only", "ckpt_step")
    if needs := [name for name in names if getattr(flags, name)]:
        lack = f"--load {flags.load} holds none" if flags.load else "--load is not given"
        raise InputError(f"{spell(needs[0])} needs a checkpoint, and {lack}; give a folder that has one")
    return Start(notes=[Note(f"--load {flags.load} has no checkpoint yet, so this is a new run")] if flags.load else [])


def _pretrained(flags: schema.Checkpoint) -> Start:
    return open_start("--pretrained-checkpoint", flags.pretrained_checkpoint, flags.ckpt_step, weights_only=True)


def _own_run(flag: str, folder: str, step: int | None = None) -> Start:
    start = open_start(flag, folder, step)
    if not (start.progress and start.path) or is_checkpoint(places.place(folder)):
        return start  # no run's folder, so `save_problems` refuses to save in it
    if iteration_of(start.path) != (iteration := start.progress["iteration"]):
        raise InputError(f"{start.path} holds iteration {iteration}; rename it to {name_of(iteration)}")
    return replace(start, way=Way.RESUME if step is None else Way.REWIND)


def _rewind(folder: str, step: int, command: str) -> Start:
    """When a job that has rewound restarts, a second rewind would set aside all that it has trained since."""
    with suppress(InputError):
        latest = _own_run("--load", folder)
        if latest.manifest and latest.manifest.command == command:
            latest.notes.append(
                Note(f"this very command has already rewound the run to iteration {step:,}, so it resumes")
            )
            return latest
    return _own_run("--load", folder, step)


def _branch(flags: schema.Checkpoint) -> Start:
    source, own = places.place(flags.branch_from), Folder(flags.save)
    if not flags.save or same_folder(flags.save, source) or same_folder(flags.save, _run_folder(source)):
        raise InputError("--branch-from needs a --save folder of the branch's own; give one")
    others = {"--finetune": flags.finetune, "--pretrained-checkpoint": flags.pretrained_checkpoint}
    others["--load"] = flags.load and not (same_folder(flags.load, flags.save) or same_folder(flags.load, source))
    if other := next((name for name, is_given in others.items() if is_given), None):
        raise InputError(f"--branch-from and {other} each say where to start; give one")
    if own.is_used():
        start = _own_run("--save", flags.save)
        _require_same_parent(start.parent, flags)
        return start
    if before := own.parent():
        _require_same_parent(before, flags)
        start = _branch_point(before, flags)
    else:
        start = open_start("--branch-from", flags.branch_from, flags.ckpt_step, foreign_ok=True)
    if start.weights_only or not start.path:
        raise InputError(f"--branch-from {source} holds weights, and no run of ours; use --pretrained-checkpoint")
    return replace(start, way=Way.BRANCH, candidates=[start.path])


def _run_folder(path: Place) -> Place:
    return path.absolute().parent if is_checkpoint(path) else path


def _branch_point(parent: dict[str, Any], flags: schema.Checkpoint) -> Start:
    """That of the branch's first start. Since then the parent may have saved again, rewound, or been replaced."""
    folder, iteration = _run_folder(places.place(flags.branch_from)), parent["iteration"]
    path = retention.needed_by(Folder(flags.save).run_id(), folder) or Folder(folder).checkpoint(iteration)
    if is_checkpoint(path):
        start = open_start("--branch-from", str(path))
        if start.manifest and start.manifest.run_id == parent["run_id"]:
            return start
    raise InputError(
        f"--branch-from {flags.branch_from} no longer has iteration {iteration:,} of run {parent['run_id']}, where the "
        f"branch in {flags.save} began; give the folder where that run is now, or another --save for a new branch"
    )


def _require_same_parent(parent: dict[str, Any] | None, flags: schema.Checkpoint) -> None:
    """The flags must name the parent's place, whatever lies there by now, or the place to which it has moved."""
    source = places.place(flags.branch_from)
    if parent and flags.ckpt_step in (None, parent["iteration"]):
        where = places.place(parent["path"])
        if same_folder(source, where) or same_folder(source, where.parent) or not source.exists():
            return
        with suppress(InputError):
            start = open_start("", flags.branch_from)
            is_other_step = is_checkpoint(source) and (start.progress or {}).get("iteration") != parent["iteration"]
            if start.manifest and start.manifest.run_id == parent["run_id"] and not is_other_step:
                return
    if parent and not Folder(flags.save).is_used():
        raise InputError(f"--save {flags.save} {_unsaved_branch(parent)}")
    holds = f"a branch of {parent['path']}" if parent else "a run that is no branch"
    raise InputError(
        f"--save {flags.save} holds {holds}; give this branch another --save, or go on with that run by giving "
        f"--load {flags.save} in place of --branch-from and --ckpt-step"
    )


@remembering()
def open_start(
    flag: str, folder: str, step: int | None = None, weights_only: bool = False, foreign_ok: bool = False
) -> Start:
    named, candidates = f"{flag} {folder}".strip(), Folder(folder).candidates()
    if step is not None:
        if step not in (steps := Folder(folder).iterations()):
            aside = next(Folder(folder).path.glob(f"{name_of(step)}.superseded*"), None)
            hint = (
                f". A rewind has set {aside} aside; to go on from that, give it as --load, with another --save"
                * bool(aside)
            )
            raise InputError(
                f"--ckpt-step {step}: {folder} has no such checkpoint; it has {steps[::-1] or 'none'}{hint}"
            )
        candidates = [Folder(folder).checkpoint(step)]
    if reason := other_format(candidates[0] if candidates else places.place(folder)):
        raise InputError(f"{flag} {reason}".strip())
    notes = [warning] if step is None and (warning := Folder(folder).tracker_warning()) else []
    if not candidates:
        lack = "holds no checkpoint" if is_object_url(folder) or os.path.isdir(folder) else "is not a folder"
        hint = "; a new run needs no --load, or the same folder as --save" if flag == "--load" else ""
        raise InputError(f"{named} {lack}; check the path{hint}")
    if is_checkpoint(candidates[0]) and not any(map(is_ours, candidates)):
        if not (weights_only or foreign_ok):
            raise InputError(
                f"{named} was not written by megatron-ext; --finetune with the model's flags takes its weights"
            )
        return Start(Way.FINETUNE, candidates[:1], None, candidates[0], notes, chosen=step is not None)
    faults = []
    for path in candidates:
        try:
            manifest = manifests.read(path)
        except Damaged as damage:
            faults.append(f"{path.name}: {damage}")
        else:
            way = Way.FINETUNE if weights_only or not manifest.progress else Way.CONTINUE
            return Start(way, candidates, manifest, path, notes, chosen=step is not None)
    raise no_whole_checkpoint(named, faults)


def no_whole_checkpoint(named: str, faults: list[str]) -> InputError:
    others = len(Folder(named).iterations()) > len(faults)
    cause, fix = (
        ("has a damaged checkpoint", "give another with --ckpt-step, or restore it")
        if others
        else ("has no whole checkpoint", "restore one")
    )
    return InputError(f"{named} {cause} ({'; '.join(faults)}); {fix} from a copy")


def takes_optimizer(manifest: Manifest, config: schema.Config, start: Start) -> bool:
    """Whether a run that trains on gets the checkpoint's optimizer state.

    A checkpoint of its own that was saved under --no-load-optim already holds the fresh state that the flag asks for.
    A phase that has the flag as its own asks anew as it begins, and one that has begun has had its fresh state.
    """
    is_dropped = config.checkpoint.no_load_optim and not (start.in_place and manifest.flags["no_load_optim"])
    if (recipe := start.recipe) and recipe.phases[recipe.index].own.values.get("no_load_optim"):
        is_dropped = Point.of(manifest.progress) == recipe.began
    fits = manifest.has_optimizer and manifest.section(schema.Optimizer).has_the_state_of(config.optimizer)
    return fits and not is_dropped
