"""Where a job starts from, and which of its flags the checkpoint supplies. No torch import."""

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint import megatron_args
from megatron_ext.checkpoint.folder import Folder, is_checkpoint, iteration_of, other_format
from megatron_ext.checkpoint.manifest import Damaged, Manifest
from megatron_ext.common.errors import InputError, collect
from megatron_ext.config import schema
from megatron_ext.config.flag import spell
from megatron_ext.config.parse import parse, to_argv
from megatron_ext.config.resolve import resolve
from megatron_ext.config.setting import Parsed
from megatron_ext.validation import MODEL_REQUIRED

RATE_FLAGS = [name for name in schema.names_in(schema.Schedule) if not name.endswith("scheduler")]


@dataclass(frozen=True)
class Start:
    """With no candidates, a new run."""

    # Best first. Only a full check of the first tells whether the next is needed.
    candidates: list[Path] = field(default_factory=list)
    # Of the first candidate that passes the quick check. None for a checkpoint of stock megatron-core.
    manifest: Manifest | None = None
    path: Path | None = None
    weights_only: bool = False
    with_optimizer: bool = True
    notes: list[str] = field(default_factory=list)
    # Whether --ckpt-step chose it.
    chosen: bool = False
    # The model's flags that a checkpoint of Megatron-LM names.
    stated: dict[str, Any] = field(default_factory=dict)
    # Whether this start takes another run's state, as a new run.
    branches: bool = False

    @property
    def parent(self) -> dict[str, Any] | None:
        """The checkpoint from which this run has branched, now or at an earlier start."""
        if not (self.manifest and self.manifest.progress and self.path) or self.weights_only:
            return None
        if not self.branches:
            return self.manifest.parent
        iteration = self.manifest.progress["iteration"]
        return {"run_id": self.manifest.run_id, "iteration": iteration, "path": os.path.abspath(self.path)}


def same_folder(first: str | Path, second: str | Path) -> bool:
    return bool(first and second) and os.path.realpath(first) == os.path.realpath(second)


def with_checkpoint(parsed: Parsed) -> Start:
    """Find the checkpoint, and add to `parsed` the flags that come from it."""
    flags = resolve(parsed.values).checkpoint
    with collect(parsed.problems):
        start = find_start(flags)
        if start.path and not start.manifest:
            start = _with_megatrons_arguments(start, start.path, parsed.values)
        parsed.values = inherit(start, parsed.values)
        return start
    if flags.load or flags.pretrained_checkpoint or flags.branch_from:
        # They might have come from the checkpoint, so their absence is no second problem.
        parsed.failed.update(name for name in MODEL_REQUIRED if name not in parsed.values)
        parsed.failed.update(["tokenizer_type"] * ("num_layers" not in parsed.values))
    return Start()


def _with_megatrons_arguments(start: Start, path: Path, given: Mapping[str, Any]) -> Start:
    args, wanted = megatron_args.read(path), given.get("use_checkpoint_args")
    if args is None:
        if wanted:
            raise InputError(f"--use-checkpoint-args: {path} holds no arguments; remove it, and give the model's flags")
        return start
    doubts = [f"{path} {doubt}" for doubt in megatron_args.doubts(args, given)]
    if wanted and doubts:
        raise InputError(*(f"--use-checkpoint-args: {doubt}" for doubt in doubts))
    stated = parse(to_argv(megatron_args.model_flags(args))).values
    return replace(start, stated=stated, notes=[*start.notes, *(f"warning: {doubt}" for doubt in doubts)])


def find_start(flags: schema.Checkpoint) -> Start:
    if flags.save and not flags.eval_only and (own := _written_by_this_job(flags.save)):
        return own
    if flags.branch_from:
        return _branch_start(flags)
    in_place = same_folder(flags.load, flags.save)
    if flags.load and not (in_place and not Folder(flags.load).is_used()):
        # The step is the pretrained folder's. Applied here, it would rewind the run at each start.
        step = None if flags.pretrained_checkpoint else flags.ckpt_step
        start = open_start("--load", flags.load, step, flags.finetune, foreign_ok=flags.eval_only)
        if flags.pretrained_checkpoint:
            start.notes.append(f"--load {flags.load} has a checkpoint, so --pretrained-checkpoint no longer applies")
    elif flags.pretrained_checkpoint:
        start = open_start("--pretrained-checkpoint", flags.pretrained_checkpoint, flags.ckpt_step, weights_only=True)
    elif needs := [name for name in _NEED_CHECKPOINT if getattr(flags, name) not in (False, None)]:
        lack = f"--load {flags.load} holds none" if flags.load else "--load is not given"
        raise InputError(f"{spell(needs[0])} needs a checkpoint, and {lack}; give a folder that has one")
    else:
        start = Start(notes=[f"--load {flags.load} has no checkpoint yet, so this is a new run"] * in_place)
    start = replace(start, with_optimizer=not (flags.no_load_optim or flags.eval_only))
    resumes = in_place and start.manifest and not start.weights_only and start.path != Path(flags.load)
    if resumes and start.path and start.manifest and start.manifest.progress:
        iteration = start.manifest.progress["iteration"]
        if iteration_of(start.path) != iteration:
            raise InputError(f"{start.path} holds iteration {iteration}; rename it to iter_{iteration:07}")
    if flags.save and not flags.eval_only and Folder(flags.save).is_used() and not resumes:
        raise InputError(
            f"--save {flags.save} already holds checkpoints, which this run would overwrite. To go on with them, give "
            "the same folder to --load, without --finetune (--pretrained-checkpoint applies only while it is empty); "
            "else give another --save"
        )
    return start


def _branch_start(flags: schema.Checkpoint) -> Start:
    source, own = Path(flags.branch_from), Folder(flags.save)
    if not flags.save or any(same_folder(flags.save, folder) for folder in (source, *_run_folder(source))):
        raise InputError("--branch-from needs a --save folder of the branch's own; give one")
    others = {"--finetune": flags.finetune, "--pretrained-checkpoint": flags.pretrained_checkpoint}
    others["--load"] = flags.load and not (same_folder(flags.load, flags.save) or same_folder(flags.load, source))
    if other := next((name for name, is_given in others.items() if is_given), None):
        raise InputError(f"--branch-from and {other} each say where to start; give one")
    if own.is_used():
        resuming = replace(flags, branch_from="", load=flags.save, ckpt_step=None, no_load_optim=False)
        start = find_start(resuming)
        _require_same_parent(start.parent, flags)
        return start
    # The parent may have saved again since this branch's first start.
    step, before = flags.ckpt_step, own.parent()
    if step is None and before and not is_checkpoint(source):
        step = before["iteration"]
    start = open_start("--branch-from", flags.branch_from, step, foreign_ok=True)
    if start.weights_only:
        raise InputError(f"--branch-from {source} holds weights, and no run of ours; use --pretrained-checkpoint")
    with_optimizer = not (flags.no_load_optim or flags.eval_only)
    start = replace(start, candidates=[start.path] if start.path else [], branches=True, with_optimizer=with_optimizer)
    if before and start.parent:
        _require_same_parent(before, replace(flags, ckpt_step=start.parent["iteration"]))
    return start


def _run_folder(path: Path) -> list[Path]:
    return [path.absolute().parent] if is_checkpoint(path) else []


def _require_same_parent(parent: dict[str, Any] | None, flags: schema.Checkpoint) -> None:
    """The parent may be gone by now. Then there is nothing to compare."""
    run_id = parent and parent["run_id"]
    with suppress(InputError):
        manifest = open_start("", flags.branch_from).manifest
        run_id = manifest and manifest.run_id
    if not parent or parent["run_id"] != run_id or flags.ckpt_step not in (None, parent["iteration"]):
        holds = f"a branch of {parent['path']}" if parent else "a run that is no branch"
        raise InputError(f"--save {flags.save} holds {holds}; give this branch another --save")


_NEED_CHECKPOINT = ("exit_on_missing_checkpoint", "finetune", "eval_only")


def _written_by_this_job(save: str) -> Start | None:
    """A job that SLURM or Ray starts again goes on from its own checkpoints, whatever and however it first loaded."""
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    job = os.environ.get("MEGATRON_EXT_JOB_ID") or (requeued and os.environ.get("SLURM_JOB_ID"))
    if not job or not Folder(save).is_used():
        return None
    start = open_start("--save", save)
    return start if start.manifest and start.manifest.slurm_job == job else None


def open_start(
    flag: str, folder: str, step: int | None = None, weights_only: bool = False, foreign_ok: bool = False
) -> Start:
    named, candidates = f"{flag} {folder}".strip(), Folder(folder).candidates()
    if step is not None:
        if step not in (steps := Folder(folder).iterations()):
            raise InputError(f"--ckpt-step {step}: {folder} has no such checkpoint; it has {steps[::-1] or 'none'}")
        candidates = [Folder(folder).checkpoint(step)]
    if reason := other_format(candidates[0] if candidates else Path(folder)):
        raise InputError(f"{flag} {reason}".strip())
    notes = [warning] if step is None and (warning := Folder(folder).tracker_warning()) else []
    if not candidates:
        lack = "holds no checkpoint" if os.path.isdir(folder) else "is not a folder"
        hint = "; a new run needs no --load, or the same folder as --save" if flag == "--load" else ""
        raise InputError(f"{named} {lack}; check the path{hint}")
    ours = any((path / name).exists() for path in candidates for name in (manifests.FILE, manifests.TOKENIZER_FOLDER))
    if not ours and (candidates[0] / ".metadata").exists():
        if not (weights_only or foreign_ok):
            raise InputError(
                f"{named} was not written by megatron-ext; --finetune with the model's flags takes its weights"
            )
        return Start(candidates[:1], None, candidates[0], weights_only=True, notes=notes, chosen=step is not None)
    faults = []
    for path in candidates:
        try:
            manifest = manifests.read(path)
        except Damaged as damage:
            faults.append(f"{path.name}: {damage}")
        else:
            weights_only = weights_only or manifest.progress is None
            return Start(candidates, manifest, path, weights_only, notes=notes, chosen=step is not None)
    raise no_whole_checkpoint(named, faults)


def no_whole_checkpoint(named: str, faults: list[str]) -> InputError:
    return InputError(f"{named} has no whole checkpoint ({'; '.join(faults)}); restore one from a copy")


def inherit(start: Start, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the model and tokenizer flags that it leaves out taken from the checkpoint."""
    if not start.manifest or not start.path:
        return (start.stated if given.get("use_checkpoint_args") else {}) | dict(given)
    stored = start.manifest.flags
    flags = vars(start.manifest.section(schema.Model)) | _inherit_from_plugins(start.path, start.manifest, given)
    if flags["position_embedding_type"] != "learned_absolute":
        flags["max_position_embeddings"] = max(flags["max_position_embeddings"], given.get("seq_length", 0))
    kind = start.manifest.tokenizer["kind"]
    names_files = {"tokenizer_model", "vocab_file", "merge_file"} & set(given)
    if not names_files and given.get("tokenizer_type", kind) == kind:
        flags |= vars(start.manifest.tokenizer_flags(start.path))
    flags["eod_token"] = stored["eod_token"] if given.get("tokenizer_type", kind) == kind else ""
    null = not names_files and given.get("tokenizer_type", kind) == "NullTokenizer"
    if null or start.manifest.vocab > start.manifest.tokenizer["size"] or kind == "NullTokenizer":
        flags["vocab_size"] = start.manifest.vocab - null
    flags |= given
    if given.get("use_checkpoint_opt_param_scheduler") and not start.weights_only:
        if counts_otherwise(stored, given):  # which `contradictions` tells of
            return {"lr": stored["lr"]} | flags
        flags |= {name: stored[name] for name in RATE_FLAGS}
        # The decay's end stays where it was, even if the run is now longer.
        flags["lr_decay_iters"] = stored["lr_decay_iters"] or stored["train_iters"]
        flags["lr_decay_samples"] = stored["lr_decay_samples"] or stored["train_samples"]
    return flags


def counts_otherwise(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    return bool(given.get("train_samples" if stored["train_iters"] else "train_iters"))


def _inherit_from_plugins(path: Path, manifest: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    """Raises if the model needs a plugin that is not given. A checkpoint never has code imported by itself."""
    loaded = {plugin.name: plugin for plugin in resolve(given).plugins.loaded().values()}
    for name in manifest.needed_plugins:
        if name not in loaded:
            source = shlex.quote(manifest.plugins[name]["source"])
            raise InputError(f"{path} needs the plugin {name!r}; give it, as its run did with --plugin {source}")
    return {
        flag: value
        for name, plugin in loaded.items()
        for flag, value in manifest.plugins.get(name, {}).get("flags", {}).items()
        if flag in plugin.flags and plugin.flags[flag].defines_weights
    }
