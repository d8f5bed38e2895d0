"""The flags that a start takes from its checkpoint: each one that it leaves out, as far as its `Scope` reaches."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from megatron_ext import validation
from megatron_ext.checkpoint import megatron_args, phase
from megatron_ext.checkpoint.phase_flags import enter, evaluated_phase, with_recipe
from megatron_ext.checkpoint.start import Start, Way, find_start
from megatron_ext.checkpoint.stored_flags import RATE_FLAGS, Flags, inherit, stored_flags
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.notes import Note
from megatron_ext.common.places import Place
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config import schema
from megatron_ext.config.batch_flags import LENGTH_FLAGS
from megatron_ext.config.data_flags import CACHE_FLAGS, DATA_FLAGS
from megatron_ext.config.flag import Scope, spell
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import FLAGS, STRETCH_FLAGS
from megatron_ext.config.setting import Parsed
from megatron_ext.data.excluded import read_documents
from megatron_ext.validation import MODEL_REQUIRED

_NEEDED = (*MODEL_REQUIRED, *DATA_FLAGS, *LENGTH_FLAGS, "micro_batch_size", "global_batch_size", "lr")


def with_checkpoint(parsed: Parsed, start: Start | None = None) -> Start:
    """Find the checkpoint, unless `start` has it. Add to `parsed` the flags that come from it, and the phase's own."""
    flags, command = resolve(parsed.values).checkpoint, _command_digest(parsed)
    is_found = not start
    with collect(parsed.problems):
        start = replace(start, command=command) if start else find_start(flags, command)
        if is_found and _rewinds_again(parsed, start, flags):
            start = replace(find_start(flags, ""), command=command)
        if start.path and not start.manifest:
            start = _with_megatrons_arguments(start, start.path, parsed.values | dict.fromkeys(parsed.turned_off))
        if parsed.phases and start.way is Way.EVALUATE:
            enter(parsed, evaluated_phase(parsed, start))
        elif (stored := phase.continued(start, parsed.phases)) or parsed.phases:
            return with_recipe(parsed, start, stored)
        inherit(parsed, start, stored_flags(start, parsed.values))
        parsed.values |= _kept_schedule(start, parsed.values)
        return start
    if flags.load or flags.pretrained_checkpoint or flags.branch_from:
        # They might have come from the checkpoint, so their absence is no second problem.
        wanted = (*MODEL_REQUIRED, "micro_batch_size", "lr", "train_iters")
        parsed.failed.update(name for name in wanted if name not in parsed.values)
        parsed.failed.update(["tokenizer_type"] * ("num_layers" not in parsed.values))
        parsed.failed.update(["data_path"] * parsed.values.keys().isdisjoint(DATA_FLAGS))
    parsed.failed.add("load")
    return Start()


def _rewinds_again(parsed: Parsed, start: Start, flags: schema.Checkpoint) -> bool:
    """A command that has rewound a run resumes it, also after an edit of later phases. It is another if that cannot."""
    if not (parsed.phases and start.way is Way.RESUME and flags.ckpt_step is not None):
        return False
    trial = replace(deepcopy(parsed), problems=[])
    with_checkpoint(trial, start)
    return bool(trial.problems)


def _command_digest(parsed: Parsed) -> str:
    """A job that is submitted again may have another layout, other logs and another time to exit."""
    free = schema.names_in(schema.Parallel, schema.Memory, schema.Kernels, schema.Batch, schema.Faults, schema.Logging)
    free = [name for name in (*free, "async_save", "num_workers", *CACHE_FLAGS) if FLAGS[name].scope is Scope.START]
    flags = parsed.values | dict.fromkeys(parsed.turned_off)
    if path := flags.get("exclude_documents"):
        with suppress(InputError):  # which the job tells of
            flags["exclude_documents"] = sorted(read_documents(path))
    return str(derive_seed(repr(sorted((name, value) for name, value in flags.items() if name not in free))))


def _with_megatrons_arguments(start: Start, path: Place, given: Flags) -> Start:
    if (args := megatron_args.read(path)) is None:
        if given.get("use_checkpoint_args"):
            raise InputError(f"--use-checkpoint-args: {path} holds no arguments; remove it, and give the model's flags")
        start.notes.append(
            Note(f"{path} holds no arguments, so your flags are checked only against its tensors' shapes")
        )
        return start
    if doubts := [f"{path} {doubt}" for doubt in megatron_args.doubts(args, given)]:
        raise InputError(*doubts)
    return replace(start, stated=megatron_args.parsed_flags(args))


def _kept_schedule(start: Start, given: Flags) -> Flags:
    """What --use-checkpoint-opt_param-scheduler puts in the place of the flags given."""
    if not (start.manifest and start.trains_on and given.get("use_checkpoint_opt_param_scheduler")):
        return {}
    if counts_otherwise(stored := start.manifest.flags, given):  # which `contradictions` tells of
        return {}
    # The decay's end stays where it was, even if the run is now longer.
    ends = {f"lr_decay_{unit}": stored[f"lr_decay_{unit}"] or stored[f"train_{unit}"] for unit in ("iters", "samples")}
    return {name: stored[name] for name in RATE_FLAGS} | ends


def counts_otherwise(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    return bool(given.get("train_samples" if stored["train_iters"] else "train_iters"))


def micro_batch_size(stored: int, config: schema.Config) -> int:
    """For a start that gives none: the checkpoint's, or the largest below it that these ranks can share out."""
    if config.batch.micro_batch_size or config.parallel.auto_parallel:
        return 0
    sizes = (config.batch.global_batch_size, *config.batch.rampup_batch_size[:2])
    fitting = (n for n in range(stored, 0, -1) if all(size % (n * max(1, config.dp)) == 0 for size in sizes))
    return next(fitting, stored)


def waste_problems(config: schema.Config, parsed: Parsed, start: Start) -> Iterator[str]:
    """Only of flags that are given anew, so that a stored run goes on as it is."""
    given = {name: value for name, value in parsed.values.items() if name not in parsed.inherited}
    anew = dict(given)
    for name in given.keys() & FLAGS if start.manifest or start.stated else ():
        is_compared = FLAGS[name].defines_weights and name not in STRETCH_FLAGS
        holds = FLAGS[name].scope is Scope.MODEL or start.way is not Way.FINETUNE
        if is_compared or (start.manifest and holds and start.manifest.value(name) == given[name]):
            del anew[name]
    if start.way is not Way.EVALUATE:
        yield from validation.waste_problems(config, anew, {*given, *parsed.turned_off, *parsed.failed})


def with_origins(problems: Collection[str], inherited: Flags, path: Place | None) -> Iterator[str]:
    """A problem may be with a flag that the user has not given, and so cannot remove."""
    for problem in problems:
        words = set(problem.replace(",", " ").replace(";", " ").replace(":", " ").split())
        names = [n for n in inherited if n in FLAGS and spell(n) in words and inherited[n] != FLAGS[n].default]
        if names := [name for name in names if not FLAGS[name].defines_weights]:
            optional = (name for name in names if not FLAGS[name].default and name not in _NEEDED)
            off = next((f"; {spell(f'no_{name}')} turns it off" for name in optional), "")
            problem += (
                f" ({' and '.join(map(spell, names))} {'is' if len(names) == 1 else 'are'} inherited from {path}{off})"
            )
        yield problem
