"""All of a run's state that is not a tensor. A checkpoint keeps it as JSON."""

from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.config.batch_flags import Point
from megatron_ext.data.sampler import Draw, Position


@dataclass(frozen=True)
class LossScale:
    value: float
    good_steps: int = 0
    overflows: int = 0


@dataclass
class Progress:
    position: Position
    iteration: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0
    # Adam's count, which leaves out skipped iterations.
    updates: int = 0
    skipped: int = 0
    loss_scale: LossScale | None = None
    # For the guard: the skips since the last update, the latest gradient norms, and the rollbacks so far.
    skipped_in_a_row: int = 0
    recent_norms: list[float] = field(default_factory=list)
    rollbacks: int = 0
    # Over all starts of the run: seconds in iterations that were kept, and seconds in all.
    useful_seconds: float = 0.0
    wall_seconds: float = 0.0
    # The last save of --save-interval, and whether the next one waits for a run of skips to end. A rollback goes
    # there, and not to a save made on a stop, which an unbroken run would not have.
    scheduled_save: int = 0
    save_due: bool = False

    @property
    def point(self) -> Point:
        return Point(self.iteration, self.consumed_samples, self.consumed_tokens)

    def advance(self, draw: Draw) -> None:
        self.iteration += 1
        self.consumed_samples += len(draw.samples)
        self.consumed_tokens += len(draw.samples) * draw.after.seq_length
        self.position = draw.after

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Progress":
        scale = LossScale(**fields["loss_scale"]) if fields["loss_scale"] else None
        fields = {"scheduled_save": fields["iteration"]} | fields
        return replace(Progress(**fields), position=Position.from_json(fields["position"]), loss_scale=scale)
