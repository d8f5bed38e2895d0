"""A leg of a run: the iterations from a start or a rollback to the next. Its event in the metrics file describes it."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from megatron_ext.checkpoint import plugin_records
from megatron_ext.checkpoint.earlier_flags import with_later_flags
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.recipe import as_flags
from megatron_ext.common import places
from megatron_ext.common.places import Place
from megatron_ext.common.versions import RELEASE
from megatron_ext.config.batch_flags import Point
from megatron_ext.data.excluded import Excluded
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.job.job import Job
from megatron_ext.metrics.records import Record, goes_on_from


@dataclass(frozen=True)
class Leg:
    # The plugins' flags too.
    flags: dict[str, Any]
    # Where it begins, in the run and in the data.
    first: Point
    position: Position
    # The identities and weights of its sources.
    blend: dict[str, int]
    began: Point
    excluded: Excluded
    plugins: plugin_records.Records
    vocab: int
    working_folder: str
    keeps_optimizer: bool = True
    # The checkpoint that its start loaded, and that one's `content_id`. The id is None if nothing tells.
    loaded: str = ""
    loaded_id: str | None = None
    # Only a metrics file has these.
    phase: str = ""
    layout: str = ""
    device: str = ""
    release: str = ""

    @staticmethod
    def between(before: Manifest | None, after: Manifest) -> "Leg":
        """With no checkpoint `before`, from the start of the run."""
        end = Progress.from_json(after.progress or {})
        first = Progress.from_json(before.progress or {}) if before else Progress(end.position)
        position = (
            first.position if before else Position(end.position.seed, end.position.seq_length, order=end.position.order)
        )
        is_from_the_seed = not (before or after.parent or set(after.ancestors) - {after.run_id})
        return Leg(
            as_flags(after.flags | {n: v for plugin in after.plugins.values() for n, v in plugin["flags"].items()}),
            first.point,
            position,
            end.position.weights,
            after.began,
            Excluded(**after.excluded or {}),
            after.plugins,
            after.vocab,
            after.working_folder,
            # Adam's count has then run on.
            keeps_optimizer=before is after or end.updates > end.iteration - first.iteration,
            loaded_id="" if is_from_the_seed else None,
            phase=recipe.name if (recipe := after.read_recipe()) else "",
        )


def start_fields(job: Job, progress: Progress, loaded: Place | None, device: str) -> dict[str, Any]:
    """For a start's event, beside its flags."""
    return {
        "first": list(progress.point),
        "position": asdict(Sampler(job.datasets["train"], progress.position).position),
        "began": list(job.config.began),
        "excluded": asdict(job.excluded),
        "plugins": plugin_records.records_of(job.config),
        "working_folder": os.getcwd(),
        "keeps_optimizer": progress.updates > 0,
        "loaded": places.absolute(loaded) if loaded else "",
        "loaded_id": job.start.manifest.content_id if job.start.manifest else "",
        "device": device,
        "release": RELEASE,
    }


def rollback_fields(progress: Progress, replaced: Position) -> dict[str, Any]:
    fields = {"first": list(progress.point), "keeps_optimizer": progress.updates > 0}
    return fields | {"position": asdict(progress.position), "replaced": asdict(replaced)}


def legs_of(records: Iterable[Record]) -> list[Leg]:
    """Those that lead to where the records end. An earlier release's events describe none."""
    legs: list[Leg] = []
    for record in records:
        if record.get("event") not in ("start", "rollback"):
            continue
        if "replay" not in record or not (legs or record["event"] == "start"):
            legs = []
            continue
        fields = record["replay"]
        own: dict[str, Any] = {"first": Point(*fields["first"]), "position": Position.from_json(fields["position"])}
        if record["event"] == "rollback":
            leg = replace(legs[-1], keeps_optimizer=fields["keeps_optimizer"], **own)
            leg = leg if leg.first == legs[-1].first else replace(leg, loaded="", loaded_id=None)
        else:
            own |= {"began": Point(*fields["began"]), "excluded": Excluded(**fields["excluded"])}
            own |= {"flags": as_flags(with_later_flags(record["flags"])), "blend": fields["position"]["weights"]}
            leg = Leg(**fields | own, phase=record.get("phase", ""), layout=record["layout"], vocab=record["vocab"])
        legs = [*(one for one in legs if one.first.iteration < goes_on_from(record)), leg]
    return legs
