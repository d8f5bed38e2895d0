"""What a run did on its way to one iteration, from its metrics file and its checkpoints. No torch import."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import Folder, is_checkpoint
from megatron_ext.checkpoint.manifest import Damaged, Manifest
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.start import Start, Way, open_start
from megatron_ext.common import places
from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import is_object_url
from megatron_ext.common.places import Place
from megatron_ext.config.batch_flags import Point
from megatron_ext.data.sampler import Position
from megatron_ext.job.legs import Leg, legs_of
from megatron_ext.job.replays import config_of
from megatron_ext.metrics import records
from megatron_ext.metrics.records import Record

# A long run's records would fill a node's memory.
_OF_A_STEP = ("iteration", "loss", "grad_norm", "skipped")


@dataclass(frozen=True)
class Past:
    """One attempt at an iteration, and all that led to it."""

    iteration: int
    # The last one has the iteration. There are none where no metrics file has the starts' flags.
    legs: list[Leg]
    # By iteration: the records of steps, and why an update was skipped.
    logged: dict[int, Record]
    skipped: dict[int, str]
    # By iteration, those that lie on the way.
    checkpoints: dict[int, tuple[Place, Manifest]]
    # The first one at or after the iteration.
    following: Manifest | None
    # Of checkpoints to which a later rollback has given another place in the data.
    positions: dict[int, Position] = field(default_factory=dict)

    def _at(self, iteration: int, leg: Leg) -> Leg:
        """The rest of a leg, from one of its checkpoints."""
        progress = Progress.from_json(self.checkpoints[iteration][1].progress or {})
        position = self.positions.get(iteration, progress.position)
        return replace(leg, first=progress.point, position=position, keeps_optimizer=True)

    def _from_checkpoints(self, latest: int) -> Leg:
        """The next checkpoint has the flags that led to it. After the last one, they are taken to be its own."""
        before = self.checkpoints[latest][1] if latest in self.checkpoints else None
        if not (manifest := self.following or before):
            raise InputError("this run has no checkpoint, and no metrics file with its flags; give its --save folder")
        if (parent := manifest.parent) and not before:
            whose = "is its parent's" if self.iteration <= parent["iteration"] else "has no checkpoint before it"
            raise InputError(
                f"iteration {self.iteration:,} {whose}: this run is a branch of {parent['path']}; give "
                + ("that run" if self.iteration <= parent["iteration"] else "its --metrics-file, which leads there")
            )
        if not self.following and (recipe := manifest.read_recipe()) and recipe.ended and recipe.has_more:
            raise InputError(
                f"the run's last checkpoint ends a phase, and nothing tells of iteration {self.iteration:,}; give the "
                "run's --metrics-file"
            )
        return Leg.between(before, manifest)

    def require_that_it_has_run(self) -> None:
        if not (self.following or self.iteration in self.logged or self.iteration in self.skipped):
            if self.logged and self.iteration > (last := max(self.logged)):
                raise InputError(f"--iteration {self.iteration}: the run has only reached iteration {last:,}")
            leg = self.to_read()
            if self.iteration > (last := config_of(leg).end(leg.first).iteration):
                raise InputError(f"--iteration {self.iteration}: the run ends at iteration {last:,}")

    def to_read(self) -> Leg:
        """The shortest leg that leads to the iteration's batch."""
        latest = max(self.checkpoints, default=-1)
        leg = self.legs[-1] if self.legs else self._from_checkpoints(latest)
        return self._at(latest, leg) if latest > leg.first.iteration else leg

    def to_replay(self) -> tuple[Start, list[Leg]]:
        """The latest weights that there are before the iteration, and the legs from there on."""
        latest = max((n for n, (_, manifest) in self.checkpoints.items() if manifest.has_optimizer), default=-1)
        legs = self.legs if self.legs and (latest < 0 or latest >= self.legs[0].first.iteration) else []
        legs = legs or [self._from_checkpoints(latest)]
        for number, leg in reversed(list(enumerate(legs))):
            if latest >= leg.first.iteration:
                path, manifest = self.checkpoints[latest]
                first = self._at(latest, leg) if latest > leg.first.iteration else leg
                return Start(Way.CONTINUE, [path], manifest, path), [first, *legs[number + 1 :]]
            if start := _origin(leg):
                return start, legs[number:]
        loaded = f", and {legs[0].loaded} is no longer what it began from" if legs[0].loaded else ""
        whole = "with the optimizer's state " * bool(self.checkpoints)
        raise InputError(f"the run has no checkpoint {whole}before iteration {self.iteration:,}{loaded}; restore one")

    def since(self, iteration: int) -> "Past":
        """Without the earlier records, which each rank would otherwise get."""
        return replace(self, logged={n: record for n, record in self.logged.items() if n >= iteration})


def _origin(leg: Leg) -> Start | None:
    """What the leg's start loaded, if that is still there."""
    if not leg.loaded:
        return Start() if leg.first == Point() and leg.loaded_id == "" else None
    with suppress(InputError, OSError):
        start = open_start("", leg.loaded, weights_only=leg.first == Point())
        if (
            is_checkpoint(places.place(leg.loaded))
            and (start.manifest.content_id if start.manifest else "") == leg.loaded_id
        ):
            return start
    return None


@dataclass(frozen=True)
class History:
    folder: Folder | None
    # Only this run's.
    records: list[Record]
    run_id: str

    def _checkpoints(self) -> Iterator[tuple[int, Place, Manifest]]:
        """Newest first."""
        for iteration in self.folder.iterations() if self.folder else ():
            with suppress(Damaged):
                assert self.folder
                manifest = manifests.read(path := self.folder.checkpoint(iteration))
                if manifest.progress and manifest.run_id == self.run_id:
                    yield iteration, path, manifest

    def newest(self) -> tuple[Place, Manifest] | None:
        return next(((path, manifest) for _, path, manifest in self._checkpoints()), None)

    def attempts(self, iteration: int) -> tuple[int | None, int | None]:
        """The places among the records of the attempt that counts, and of the last that was undone."""
        found: dict[bool, int] = {}
        for place, (record, gone) in enumerate(zip(self.records, records.abandoned(self.records), strict=True)):
            if record["iteration"] == iteration and ("loss" in record or record.get("event") == "skip"):
                found[gone] = place
        return found.get(False), found.get(True)

    def past(self, iteration: int, place: int | None, latest: float = math.inf) -> Past:
        """Of the attempt at that `place` among the records. With None, of the run as it stands.

        No checkpoint after the iteration `latest` is to be loaded.
        """
        later = self.records[place + 1 :] if place is not None else []
        turn = next((n for n, record in enumerate(later) if record.get("event") in ("start", "rollback")), len(later))
        own, later = self.records[: len(self.records) - len(later) + turn], later[turn:]
        own = [r for r, gone in zip(own, records.abandoned(own), strict=True) if not gone or "event" in r]
        logged: dict[int, Record] = {}
        skipped: dict[int, str] = {}
        for record in own:
            if record.get("event") in ("start", "rollback"):
                skipped = {n: why for n, why in skipped.items() if n <= records.goes_on_from(record)}
            elif record.get("event") == "skip":
                skipped[record["iteration"]] = record["reason"]
            elif "loss" in record:
                logged[record["iteration"]] = record
        limit = min((records.goes_on_from(record) for record in later), default=math.inf)
        rollbacks = (r for r in reversed(later) if r.get("event") == "rollback" and "replay" in r)
        positions = {r["to_iteration"]: Position.from_json(r["replay"]["replaced"]) for r in rollbacks}
        checkpoints, following = {}, None
        for number, path, manifest in self._checkpoints():
            if number >= iteration:
                following = manifest if number <= limit else None
            elif number <= min(limit, latest):
                checkpoints[number] = path, manifest
                if manifest.has_optimizer:
                    break
        legs = [leg for leg in legs_of(own) if leg.first.iteration < iteration]
        legs = [leg if leg.first.iteration <= latest else replace(leg, loaded="", loaded_id=None) for leg in legs]
        # Another start may have gone on without this file.
        is_covered = legs and (iteration in logged or iteration in skipped or not following)
        return Past(iteration, legs if is_covered else [], logged, skipped, checkpoints, following, positions)


def histories(run: str, metrics: Path | None) -> list[History]:
    """`run` is a --save folder, or a metrics file, which may have several runs."""
    if not is_object_url(run) and os.path.isfile(run):
        return [History(_save_of(own), own, run_id) for run_id, own in _by_run(Path(run)).items()]
    folder = Folder(run)
    if is_checkpoint(folder.path):
        folder = Folder(folder.path.absolute().parent)
    manifest = open_start("", str(folder.path)).manifest if folder.iterations() or not metrics else None
    if not (run_id := manifest.run_id if manifest else folder.run_id()):
        raise InputError(f"{run} holds no run; give the folder that --save wrote, or the run's metrics file")
    files = [metrics] if metrics else _metrics_files(manifest, folder) if manifest else []
    own = next(filter(None, (_by_run(file).get(run_id) for file in files)), [])
    if metrics and not own:
        raise InputError(f"--metrics-file {metrics} has no record of the run in {run}; give that run's file")
    return [History(folder, own, run_id)]


def _by_run(file: Path) -> dict[str, list[Record]]:
    runs: dict[str, list[Record]] = {}
    for run_id, record in records.with_runs(records.read(file)):
        if "event" in record or "loss" in record:
            kept = record if "event" in record else {name: record[name] for name in _OF_A_STEP if name in record}
            runs.setdefault(run_id, []).append(kept)
    return runs


def _save_of(own: list[Record]) -> Folder | None:
    if not ((legs := legs_of(own)) and (save := legs[-1].flags["save"])):
        return None
    return Folder(save if is_object_url(save) else os.path.join(legs[-1].working_folder, save))


def _metrics_files(manifest: Manifest, folder: Folder) -> list[Path]:
    """Where the run wrote it, or where it lies if it has moved along with the checkpoints."""
    if not (file := manifest.flags["metrics_file"]):
        return []
    paths = [Path(manifest.working_folder, file), Path(file)]
    if isinstance(folder.path, Path):
        paths.insert(0, Path(os.path.normpath(folder.path / os.path.relpath(file, manifest.flags["save"]))))
    return [path for path in paths if path.is_file()]
