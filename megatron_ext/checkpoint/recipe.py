"""A recipe as a checkpoint keeps it: its phases, and the one in which the run stands. No torch import."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.config import schema
from megatron_ext.config.batch_flags import Point
from megatron_ext.config.flag import Scope
from megatron_ext.config.phases import in_phase
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import FLAGS, Config
from megatron_ext.config.setting import Choices, Phase

# These may change in a phase that has run. They leave its updates as they are, or get it past a fault.
_FREE = (
    *schema.names_in(schema.Evaluation, schema.Checkpoint, schema.Faults, schema.Kernels, schema.TokenizerFlags),
    *("valid_data_path", "test_data_path", "exclude_documents", "mean_document_length", "max_position_embeddings"),
)


@dataclass(frozen=True)
class Recipe:
    # The flags of the model and of the run that all phases start from, whether they were given or inherited.
    shared: dict[str, Any]
    phases: list[Phase]
    # Those of the shared flags that stood in a config file.
    from_files: list[str] = field(default_factory=list)
    index: int = 0
    # Where that phase has begun, and its last iteration.
    began: Point = field(default_factory=Point)
    last: int = 0
    # Whether the evaluations at its end are done too.
    ended: bool = False
    # By its name, the digest of the training data of each phase that has run.
    data: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.phases[self.index].name

    @property
    def names(self) -> list[str]:
        return [phase.name for phase in self.phases]

    @property
    def has_more(self) -> bool:
        return self.index + 1 < len(self.phases)

    def describe(self) -> str:
        iterations = f"iterations {self.began.iteration + 1:,} to {self.last:,}"
        return f"{self.name} ({self.index + 1} of {len(self.phases)}), {iterations}"

    def config_of(self, name: str, plugins: tuple[str, ...]) -> Config:
        """A phase as the recipe alone describes it."""
        choices = in_phase(Choices(self.shared), self.phases, self.names.index(name))
        return resolve(choices.values | {"plugin": plugins})

    def edits(self, earlier: "Recipe", name: str, plugins: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
        """Each flag that would change the updates of that phase, with its earlier value and its present one."""
        before, now = earlier.config_of(name, plugins), self.config_of(name, plugins)
        flags, old = FLAGS | now.plugins.flags(), before.flags() | dict(before.plugins.values)
        follows_tokens = (
            ("train_iters", "train_samples") if before.batch.train_tokens and now.batch.train_tokens else ()
        )
        for flag, value in (now.flags() | dict(now.plugins.values)).items():
            if flags[flag].scope is not Scope.START and flag not in (*_FREE, *follows_tokens) and value != old[flag]:
                yield flag, old[flag], value

    def to_json(self) -> dict[str, Any]:
        phases = [{"name": p.name, "flags": p.own.values, "off": sorted(p.own.turned_off)} for p in self.phases]
        return vars(self) | {"phases": phases, "began": list(self.began)}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Recipe":
        phases = [Phase(p["name"], Choices(as_flags(p["flags"]), frozenset(p["off"]))) for p in fields["phases"]]
        return replace(
            Recipe(**fields), shared=as_flags(fields["shared"]), phases=phases, began=Point(*fields["began"])
        )


def as_flags(stored: dict[str, Any]) -> dict[str, Any]:
    """JSON has made lists of their tuples."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
