"""The flags of a start in a recipe: those that the phases share, given or inherited, and its phase's own."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_ext.checkpoint import phase
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.recipe import Recipe
from megatron_ext.checkpoint.start import Start
from megatron_ext.checkpoint.stored_flags import RATE_FLAGS, inherit, relocated_flags, stored_flags, task_files
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note, warning
from megatron_ext.config import schema
from megatron_ext.config.batch_flags import LENGTH_FLAGS
from megatron_ext.config.flag import Scope, spell
from megatron_ext.config.phases import in_phase, overridden
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import FLAGS
from megatron_ext.config.setting import Choices, Parsed, Phase

# A recipe that begins at a checkpoint has a length and a schedule of its own. It inherits only the peak rates.
_NOT_INHERITED = {*LENGTH_FLAGS, "rampup_batch_size", *RATE_FLAGS} - {"lr", "decoupled_lr"}
# `resolve` may have made them of a phase's own flags.
_DERIVED: tuple[str, ...] = (*LENGTH_FLAGS, "reset_attention_mask", "reset_position_ids", "moe_aux_loss_coeff")
_DERIVED += ("keep_checkpoints", "eval_iters", "eval_samples")


def with_recipe(parsed: Parsed, start: Start, stored: Recipe | None) -> Start:
    """A phase inherits what the phases share, and nothing that an earlier one had as its own."""
    if "use_checkpoint_opt_param_scheduler" in parsed.values:
        parsed.notes.append(Note("no effect in a recipe: --use-checkpoint-opt_param-scheduler"))
        del parsed.values["use_checkpoint_opt_param_scheduler"]
    given, flags = parsed.choices, stored_flags(start, parsed.values)
    from_files = [name for name in given.values if name not in parsed.typed]
    if stored and start.manifest:
        moved = phase.moved_into_phases(stored, parsed)
        of_phases = {name for one in stored.phases for name in (*one.own.values, *one.own.turned_off)}
        shared = {name: value for name, value in stored.shared.items() if name not in moved}
        flags = {name: value for name, value in flags.items() if name not in (*of_phases, *moved, *_DERIVED)}
        flags |= relocated_flags(shared, start.manifest.working_folder)
        if not parsed.phases:
            parsed.problems += _shadowed(given, stored, start)
            parsed.notes += _layouts_left_out(stored)
            from_files += stored.from_files
        parsed.phases = _all_phases(parsed.phases, stored, start.manifest)
    else:
        flags = {name: value for name, value in flags.items() if name not in _NOT_INHERITED}
        # The phase that turns YaRN on works out its original length, and the later ones inherit that.
        idle = () if flags.get("rope_type") == "yarn" else ("yarn_original_max_position_embeddings",)
        shared = {name: value for name, value in flags.items() if name not in idle}
    plugins = resolve(given.values).plugins
    lasting = [name for name, flag in (FLAGS | plugins.flags()).items() if flag.scope is not Scope.START]
    lasting = [name for name in lasting if name not in schema.names_in(schema.TokenizerFlags)]
    shared = overridden(Choices(shared), given).only(lasting).values
    recipe = Recipe(shared, parsed.phases, [name for name in shared if name in from_files])
    recipe = phase.located(recipe, stored, start, plugins.sources)
    if stored:
        parsed.problems += phase.edit_problems(recipe, stored, start, plugins.sources)
    own = enter(parsed, recipe.index)
    if "eval_iters" in own:
        flags.pop("eval_samples", None)
    inherit(parsed, start, flags)
    return replace(start, recipe=recipe)


def enter(parsed: Parsed, index: int) -> Choices:
    """Gives `parsed` the flags of a phase. Returns those that are the phase's own."""
    own, given = in_phase(Choices(), parsed.phases, index), parsed.choices
    choices = overridden(given, own)
    if lost := [spell(name) for name in sorted(parsed.typed) if choices.values.get(name) != given.values.get(name)]:
        parsed.notes.append(Note(f"phase {parsed.phases[index].name!r} overrides the command's {' '.join(lost)}"))
    parsed.values, parsed.given, parsed.turned_off = choices.values, choices.values, set(choices.turned_off)
    return own


def evaluated_phase(parsed: Parsed, start: Start) -> int:
    names, stored = [one.name for one in parsed.phases], start.manifest and start.manifest.read_recipe()
    return names.index(stored.name) if stored and stored.name in names else 0


def _all_phases(given: list[Phase], stored: Recipe, manifest: Manifest) -> list[Phase]:
    """A file may leave out the phases that are over, and a command the whole file."""
    by_name, known = {one.name: one for one in given}, stored.phases[: stored.index] if given else stored.phases
    earlier = [by_name.pop(one.name) if one.name in by_name else _inherited_phase(one, manifest) for one in known]
    return [*earlier, *by_name.values()]


def _inherited_phase(stored: Phase, manifest: Manifest) -> Phase:
    """Like a run's, its layout is not inherited."""
    own = stored.own
    names = (*own.values, *own.turned_off)
    own = own.only([n for n in names if n not in FLAGS or FLAGS[n].scope is not Scope.START or n == "no_load_optim"])
    if files := task_files(own.values):
        raise InputError(f"phase {stored.name!r} scores {files[0]}, so give the recipe's file again, with --config")
    return replace(stored, own=replace(own, values=relocated_flags(own.values, manifest.working_folder)))


def _layouts_left_out(stored: Recipe) -> Iterator[Note]:
    for one in stored.phases[stored.index + stored.ended :]:
        if names := [spell(name) for name in one.own.values if name in schema.names_in(schema.Parallel, schema.Memory)]:
            yield warning(f"phase {one.name!r} does not inherit its {' '.join(names)}; --config gives them again")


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
