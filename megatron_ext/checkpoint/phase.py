"""The phase of its recipe in which a start goes on. No torch import."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_ext.checkpoint.recipe import Recipe
from megatron_ext.checkpoint.start import Start, Way
from megatron_ext.common.errors import InputError
from megatron_ext.config.batch_flags import LENGTH_FLAGS, Point
from megatron_ext.config.data_flags import DATA_FLAGS
from megatron_ext.config.flag import shown, spell
from megatron_ext.config.phases import displaced_by
from megatron_ext.config.setting import Parsed, Phase

# They are judged by the tokens that they lead to, since data may move.
DATA_NAMES = (*DATA_FLAGS, "split")


def continued(start: Start, phases: list[Phase]) -> Recipe | None:
    """The checkpoint's recipe, if this start goes on with it. Other phases are a recipe of their own."""
    stored = start.manifest.read_recipe() if start.manifest and start.trains_on else None
    if not phases or (stored and stored.name in (phase.name for phase in phases)):
        return stored
    if start.in_place:
        has = f"is in phase {stored.name!r}, which this recipe lacks; put it back" if stored else "has no phases"
        raise InputError(
            f"the run in {start.path} {has}. For phases that begin where it stands, give it as --branch-from, with "
            "another --save"
        )
    return None


def moved_into_phases(stored: Recipe, parsed: Parsed) -> list[str]:
    """Flags that the file has ceased to share. No phase that has run needs them, so the later ones are meant."""
    ran = [one for one in parsed.phases if one.name in stored.names[: stored.index + 1]]
    gone = [name for name in stored.from_files if name not in parsed.choices] if ran else []
    return [name for name in gone if all(name in displaced_by(one.own) for one in ran)]


def located(recipe: Recipe, stored: Recipe | None, start: Start, plugins: tuple[str, ...]) -> Recipe:
    """`recipe` with the phase that is to run."""
    here = Point.of(start.progress)
    if not stored:
        return replace(recipe, began=here)
    index = recipe.names.index(stored.name)
    recipe = replace(recipe, index=index, began=stored.began, data=stored.data)
    is_over = stored.ended
    if start.way is Way.BRANCH:  # it need not repeat its parent's evaluation, and it may make the phase longer
        edited = {name for name, _, _ in recipe.edits(stored, stored.name, plugins)}
        is_over = here.iteration >= stored.last and edited.isdisjoint(LENGTH_FLAGS)
    return replace(recipe, index=index + 1, began=here) if is_over and recipe.has_more else recipe


def edit_problems(recipe: Recipe, stored: Recipe, start: Start, plugins: tuple[str, ...]) -> Iterator[str]:
    """A branch is the way to train a phase otherwise."""
    ran = stored.names[: stored.index + 1]
    if recipe.names[: len(ran)] != ran:
        fix = "put new phases after those, and keep their names"
        yield f"the run in {start.path} has been through the phases {', '.join(ran)}; {fix}"
        return
    for name in ran if start.way is not Way.BRANCH else ():
        edits = [
            f"{spell(flag)} {shown(old or None if type(old) is int else old)} (now {shown(new)})"
            for flag, old, new in recipe.edits(stored, name, plugins)
            if flag not in DATA_NAMES
        ]
        if edits:
            yield refusal(name, " and ".join(edits))
            return


def refusal(name: str, had: str) -> str:
    return (
        f"phase {name!r} has run with {had}, and cannot be edited. Put that back, and make the change in a later "
        "phase, or in a branch (--branch-from)"
    )
