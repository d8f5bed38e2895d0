"""Why each checkpoint is kept, and the removal of those that no reason keeps. No torch import.

A checkpoint gets its reason when it is saved, so no flag of a later start can take that away.
"""

import os
from contextlib import suppress
from enum import StrEnum

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.manifest import Damaged, Manifest
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import write_atomically
from megatron_ext.common.objects import remembering
from megatron_ext.common.places import Place
from megatron_ext.config import schema

# A file of this name keeps the checkpoint that it lies in. A user makes `KEEP`, and a branch `KEEP.` and its run's id.
MARK = "KEEP"
# If the newest is damaged, there is then one more to go back to.
_CLOCK_SAVES_KEPT = 2


class Kept(StrEnum):
    FOR_GOOD = "for good"
    MILESTONE = "as a milestone"
    PHASE = "as the end of a phase"
    RECENT = "while it is among the newest"
    CLOCK = "until later saves replace it"


def reason_for(flags: schema.Checkpoint, is_milestone: bool) -> Kept:
    return Kept.MILESTONE if is_milestone else Kept.RECENT if flags.keep_checkpoints else Kept.FOR_GOOD


def reason_of(manifest: Manifest) -> Kept:
    """Before version 3, only the flags of the start that saved it tell."""
    if manifest.kept:
        return Kept(manifest.kept)
    flags, iteration = manifest.section(schema.Checkpoint), (manifest.progress or {}).get("iteration", 0)
    interval = flags.save_retain_interval
    # Skipped updates put a save off, so it may be late.
    is_milestone = 0 < interval <= iteration and iteration % interval < flags.save_interval
    return reason_for(flags, is_milestone) if manifest.progress else Kept.FOR_GOOD


def marks(checkpoint: Place) -> list[Place]:
    return sorted(checkpoint.glob(f"{MARK}*"), key=str)


def mark(checkpoint: Place, run_id: str, branch: Place) -> None:
    """Keep a checkpoint for a branch that has none of its own yet."""
    write_atomically(checkpoint / f"{MARK}.{run_id}", os.fsencode(str(branch.absolute())) + b"\n")


def needed_by(run_id: str, folder: Place) -> Place | None:
    """The checkpoint in `folder` that this run has marked, also if a rewind has set it aside."""
    return next((file.parent for file in folder.glob(f"iter_*/{MARK}.{run_id}")), None)


def unmark(run_id: str, folder: Place) -> None:
    with suppress(OSError, InputError):  # a resumed branch needs no way to its parent's store
        if checkpoint := needed_by(run_id, folder):
            (checkpoint / f"{MARK}.{run_id}").unlink()


@remembering()
def reasons(folder: Folder) -> dict[int, Kept]:
    """By iteration, newest first. A checkpoint that cannot be read is not known to be spare, and is left out."""
    found = {}
    for iteration in folder.iterations():
        with suppress(Damaged, InputError):
            found[iteration] = reason_of(manifests.read(folder.checkpoint(iteration)))
    return found


def prune(folder: Folder, keep: int, rollback_target: int | None) -> None:
    """`keep` is --keep-checkpoints, where 0 means all."""
    found = reasons(folder)
    counted = [iteration for iteration, reason in found.items() if reason is not Kept.CLOCK]
    spare = [iteration for iteration in counted[keep or len(counted) :] if found[iteration] is Kept.RECENT]
    replaced = list(found)[min(keep or _CLOCK_SAVES_KEPT, _CLOCK_SAVES_KEPT) :]
    spare += [iteration for iteration in replaced if found[iteration] is Kept.CLOCK]
    for iteration in spare:
        if iteration != rollback_target and not marks(path := folder.checkpoint(iteration)):
            folder.remove(path)
