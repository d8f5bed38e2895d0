"""The flags that a start takes from its checkpoint: each one that it leaves out, as far as its `Scope` reaches."""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from megatron_ext import validation
from megatron_ext.checkpoint import megatron_args, phase
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.recipe import Recipe
from megatron_ext.checkpoint.start import Start, Way, find_start
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.notes import Note
from megatron_ext.common.places import Place
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config import schema
from megatron_ext.config.batch_flags import LENGTH_FLAGS
from megatron_ext.config.flag import Scope, spell
from megatron_ext.config.phases import in_phase, overridden
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import DATA_FLAGS, FLAGS, STRETCH_FLAGS
from megatron_ext.config.setting import Choices, Parsed, Phase
from megatron_ext.tokenizer import load_tokenizer
from megatron_ext.validation import MODEL_REQUIRED

Flags = dict[str, Any]
RATE_FLAGS = [name for name in schema.names_in(schema.Schedule) if FLAGS[name].scope is Scope.RUN]
# An evaluation takes no step, and its batch changes none of its figures.
_NOT_FOR_EVALUATION = (*schema.names_in(schema.Batch, schema.Schedule, schema.Checkpoint), "eval_tasks")
_NEEDED = (*MODEL_REQUIRED, *DATA_FLAGS, *LENGTH_FLAGS, "micro_batch_size", "global_batch_size", "lr")
# They count from where the run began, so a recipe that begins further on does not inherit them.
_COUNTED: tuple[str, ...] = (*LENGTH_FLAGS, "rampup_batch_size", "lr_warmup_fraction", "lr_warmup_init")
_COUNTED += tuple(name for name in RATE_FLAGS if name.endswith(("_iters", "_samples")))
# `resolve` may have made them of a phase's own flags.
_DERIVED: tuple[str, ...] = (*LENGTH_FLAGS, "reset_attention_mask", "reset_position_ids", "moe_aux_loss_coeff")
_DERIVED += ("keep_checkpoints", "eval_iters", "eval_samples")


def with_checkpoint(parsed: Parsed, start: Start | None = None) -> Start:
    """Find the checkpoint, unless `start` has it. Add to `parsed` the flags that come from it, and the phase's own."""
    flags, command = resolve(parsed.values).checkpoint, _command_digest(parsed)
    with collect(parsed.problems):
        start = replace(start, command=command) if start else find_start(flags, command)
        if start.path and not start.manifest:
            start = _with_megatrons_arguments(start, start.path, parsed.values | dict.fromkeys(parsed.turned_off))
        if parsed.phases and start.way is Way.EVALUATE:
            _enter(parsed, _evaluated_phase(parsed, start))
        elif (stored := phase.continued(start, parsed.phases)) or parsed.phases:
            return _with_recipe(parsed, start, stored)
        _inherit(parsed, start, _stored(start, parsed.values))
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


def _enter(parsed: Parsed, index: int) -> Choices:
    """Gives `parsed` the flags of a phase. Returns those that are the phase's own."""
    own, given = in_phase(Choices(), parsed.phases, index), parsed.choices
    choices = overridden(given, own)
    if lost := [spell(name) for name in sorted(parsed.typed) if choices.values.get(name) != given.values.get(name)]:
        parsed.notes.append(Note(f"phase {parsed.phases[index].name!r} overrides the command's {' '.join(lost)}"))
    parsed.values, parsed.given, parsed.turned_off = choices.values, choices.values, set(choices.turned_off)
    return own


def _evaluated_phase(parsed: Parsed, start: Start) -> int:
    names, stored = [one.name for one in parsed.phases], start.manifest and start.manifest.read_recipe()
    return names.index(stored.name) if stored and stored.name in names else 0


def _with_recipe(parsed: Parsed, start: Start, stored: Recipe | None) -> Start:
    """A phase inherits what the phases share, and nothing that an earlier one had as its own."""
    if "use_checkpoint_opt_param_scheduler" in parsed.values:
        parsed.notes.append(Note("no effect in a recipe: --use-checkpoint-opt_param-scheduler"))
        del parsed.values["use_checkpoint_opt_param_scheduler"]
    given, flags = parsed.choices, _stored(start, parsed.values)
    from_files = [name for name in given.values if name not in parsed.typed]
    if stored and start.manifest:
        moved = phase.moved_into_phases(stored, parsed)
        of_phases = {name for one in stored.phases for name in (*one.own.values, *one.own.turned_off)}
        shared = {name: value for name, value in stored.shared.items() if name not in moved}
        flags = {name: value for name, value in flags.items() if name not in (*of_phases, *moved, *_DERIVED)}
        flags |= relocated_flags(shared, start.manifest.working_folder)
        if not parsed.phases:
            parsed.phases = [_inherited_phase(one, start.manifest) for one in stored.phases]
            parsed.problems += _shadowed(given, stored, start)
            from_files += stored.from_files
    else:
        shared = flags = {name: value for name, value in flags.items() if name not in _COUNTED}
    plugins = resolve(given.values).plugins
    lasting = [name for name, flag in (FLAGS | plugins.flags()).items() if flag.scope is not Scope.START]
    lasting = [name for name in lasting if name not in schema.names_in(schema.TokenizerFlags)]
    shared = overridden(Choices(shared), given).only(lasting).values
    recipe = Recipe(shared, parsed.phases, [name for name in shared if name in from_files])
    recipe = phase.located(recipe, stored, start, plugins.sources)
    if stored:
        parsed.problems += phase.edit_problems(recipe, stored, start, plugins.sources)
    own = _enter(parsed, recipe.index)
    if "eval_iters" in own:
        flags.pop("eval_samples", None)
    _inherit(parsed, start, flags)
    return replace(start, recipe=recipe)


def _inherited_phase(stored: Phase, manifest: Manifest) -> Phase:
    """Like a run's, its layout is not inherited."""
    own = stored.own
    names = (*own.values, *own.turned_off)
    own = own.only([n for n in names if n not in FLAGS or FLAGS[n].scope is not Scope.START or n == "no_load_optim"])
    if files := _task_files(own.values):
        raise InputError(f"phase {stored.name!r} scores {files[0]}, so give the recipe's file again, with --config")
    return replace(stored, own=replace(own, values=relocated_flags(own.values, manifest.working_folder)))


def _shadowed(given: Choices, stored: Recipe, start: Start) -> Iterator[str]:
    """New flags that the checkpoint's phase would override, unseen by a user who gives no recipe."""
    kept = overridden(given, in_phase(Choices(), stored.phases, stored.index)).values
    for name, value in given.values.items():
        is_new = name in FLAGS and FLAGS[name].scope is not Scope.START and value != stored.shared.get(name)
        if is_new and kept.get(name) != value:
            yield (
                f"{spell(name)} would have no effect, as {start.path} is in phase {stored.name!r} of a recipe, which "
                "sets that itself; give a --config file with the phases that you mean"
            )


def _command_digest(parsed: Parsed) -> str:
    """A job that is submitted again may have another layout, other logs and another time to exit."""
    free = schema.names_in(schema.Parallel, schema.Memory, schema.Kernels, schema.Batch, schema.Faults, schema.Logging)
    free = [
        name for name in (*free, "async_save", "num_workers", *schema.CACHE_FLAGS) if FLAGS[name].scope is Scope.START
    ]
    flags = parsed.values | dict.fromkeys(parsed.turned_off)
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


def _stored(start: Start, given: Flags) -> Flags:
    """All that the checkpoint has to offer."""
    flags = dict(start.stated)
    if start.path and (manifest := start.manifest):
        flags |= vars(manifest.section(schema.Model)) | _of_the_tokenizer(start, start.path, manifest, given)
        if start.way is not Way.FINETUNE:
            flags |= _of_the_run(manifest, given, start.way is Way.EVALUATE)
        flags |= _of_plugins(start, start.path, manifest, given)
    return flags


def _task_files(flags: Flags) -> list[str]:
    return [task for task in flags.get("eval_tasks", ()) if os.path.exists(task) or task.endswith(".yaml")]


def _inherit(parsed: Parsed, start: Start, stored: Flags) -> None:
    model = vars(start.manifest.section(schema.Model)) if start.manifest else start.stated
    stored = stored | _for_a_longer_context(start, model, parsed.values)
    merged = overridden(Choices(stored), parsed.choices).values
    flags = {name: value for name, value in merged.items() if name not in parsed.values}
    if files := _task_files(flags):
        raise InputError(
            f"the run in {start.path} scores {files[0]}, and a task's file is never loaded just because a checkpoint "
            f"names it; give --eval-tasks {shlex.join(flags['eval_tasks'])} again, or --no-eval-tasks"
        )
    parsed.inherited, parsed.values = flags, merged


def _is_the_same_tokenizer(manifest: Manifest, given: Flags) -> bool:
    try:
        flags = resolve(given | {"eod_token": manifest.flags["eod_token"]}).tokenizer
        return not flags.eod_token or load_tokenizer(flags).fingerprint == manifest.tokenizer["fingerprint"]
    except InputError:  # which the job's own load tells of
        return False


def _of_the_tokenizer(start: Start, path: Place, manifest: Manifest, given: Flags) -> Flags:
    """The checkpoint's own copy stands in for the files that its flags name."""
    kind = manifest.tokenizer["kind"]
    names_files = {"tokenizer_model", "vocab_file", "merge_file"} & set(given)
    is_same_kind = given.get("tokenizer_type", kind) == kind
    flags = vars(manifest.tokenizer_flags(path)) if is_same_kind and not names_files else {}
    # A fine-tune with another tokenizer ends its documents with that one's token.
    is_other = names_files and start.way is Way.FINETUNE and not _is_the_same_tokenizer(manifest, given)
    flags["eod_token"] = manifest.flags["eod_token"] if is_same_kind and not is_other else ""
    null = not names_files and given.get("tokenizer_type", kind) == "NullTokenizer"
    if null or manifest.vocab > manifest.tokenizer["size"] or kind == "NullTokenizer":
        flags["vocab_size"] = manifest.vocab - null
    return flags


def _of_the_run(manifest: Manifest, given: Flags, evaluates: bool) -> Flags:
    stored = {name: manifest.value(name) for name, flag in FLAGS.items() if flag.scope is Scope.RUN}
    flags = {name: value for name, value in stored.items() if value != FLAGS[name].default}
    flags = relocated_flags(flags, manifest.working_folder)
    left_out = ["validation_set_names"] if any(given.get(n, stored[n]) != stored[n] for n in DATA_FLAGS) else []
    left_out += ["train_iters", "train_samples"] if stored["train_tokens"] else []
    if evaluates:
        left_out += _NOT_FOR_EVALUATION
        if "eval_tasks" in given or not given.keys().isdisjoint(DATA_FLAGS):
            left_out += DATA_FLAGS
        if not stored["eval_iters"]:
            left_out.append("eval_iters")
        if given.get("eval_iters", stored["eval_iters"]) != stored["eval_iters"]:
            flags["eval_samples"] = given["eval_iters"] * given.get(
                "global_batch_size", manifest.flags["global_batch_size"]
            )
    return {name: value for name, value in flags.items() if name not in left_out}


def relocated_flags(flags: Flags, working_folder: str) -> Flags:
    paths = (name for name in flags.keys() & FLAGS if FLAGS[name].path and flags[name])
    return flags | {name: _relocated(flags[name], working_folder) for name in paths}


def _relocated(value: Any, working_folder: str) -> Any:
    """A relative path that leads nowhere from here may still do so from the working folder of the job that gave it."""
    if isinstance(value, tuple):
        return tuple(_relocated(word, working_folder) for word in value)
    places = (value, os.path.join(working_folder, value))
    return next((path for path in places if os.path.exists(path) or os.path.exists(f"{path}.idx")), value)


def _of_plugins(start: Start, path: Place, manifest: Manifest, given: Flags) -> Flags:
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
        if flag in plugin.flags and (plugin.flags[flag].scope is Scope.MODEL or start.way is not Way.FINETUNE)
    }


def _for_a_longer_context(start: Start, stored: Flags, given: Flags) -> Flags:
    if not stored.keys() >= {*MODEL_REQUIRED}:
        return {}
    before, now, flags = resolve(stored).model, resolve(stored | given).model, {}
    longest = before.max_position_embeddings
    if not before.learned_positions:
        flags["max_position_embeddings"] = max(longest, now.seq_length)
    if now.yarn and not before.yarn and "yarn_original_max_position_embeddings" not in given:
        # An imported model's --seq-length says nothing of its training.
        is_imported = start.manifest and not (start.manifest.progress or start.manifest.averaged)
        if before.seq_length != longest and not is_imported:
            raise InputError(
                f"{start.path} was last trained on {before.seq_length:,} tokens, and takes up to {longest:,}; give the "
                "length that YaRN is to stretch as --yarn-original-max-position-embeddings"
            )
        flags["yarn_original_max_position_embeddings"] = longest
    return flags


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
