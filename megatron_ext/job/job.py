"""A job: flags that have been parsed and checked, with their checkpoint, tokenizer and data found. No torch import."""

import os
from dataclasses import asdict, dataclass, field

from megatron_ext.architecture import architecture_of
from megatron_ext.checkpoint import plugin_records
from megatron_ext.checkpoint.manifest import Manifest, tokenizer_fields
from megatron_ext.checkpoint.start import Start
from megatron_ext.common.notes import Note
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.schema import Config
from megatron_ext.data.datasets import Datasets
from megatron_ext.data.excluded import Excluded
from megatron_ext.data.held_out import HeldOut
from megatron_ext.data.token_file import Chats
from megatron_ext.job.leaks import Leaks
from megatron_ext.tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    config: Config
    tokenizer: Tokenizer
    datasets: Datasets
    start: Start
    excluded: Excluded
    # What the user should know before the run starts.
    notes: list[Note] = field(default_factory=list)
    # By split: what evaluations read, and the mixtures as checkpoints keep them.
    held_out: dict[str, HeldOut] = field(default_factory=dict)
    mixtures: dict[str, list[dict]] = field(default_factory=dict)
    leaks: Leaks = field(default_factory=lambda: Leaks([], {}, [], []))
    # The rows of the summary that say where it starts, what it inherits and what it changes.
    origin: list[tuple[str, str]] = field(default_factory=list)
    chats: Chats | None = None

    @property
    def data_digest(self) -> str:
        """The same wherever the token files and their weights are."""
        sources = (source for split in self.datasets.values() for source in split)
        return str(derive_seed(*(f"{s.identity} {s.weight} {s.excluded}" for s in sources)))

    def manifest(self) -> Manifest:
        """All that its checkpoints say of it, whenever they are saved."""
        config, start = self.config, self.start
        return Manifest(
            config.flags(),
            config.vocab,
            tokenizer_fields(self.tokenizer),
            has_optimizer=not config.checkpoint.no_save_optim,
            plugins=plugin_records.records_of(config),
            parameters=architecture_of(config).parameters,
            mixtures=self.mixtures,
            parent=start.parent,
            working_folder=os.getcwd(),
            command=start.command,
            held_out=self.leaks.held_out,
            trained=self.leaks.trained,
            ancestors=start.lineage,
            chats=asdict(self.chats) if self.chats else None,
            recipe=start.recipe.to_json() if start.recipe else None,
            excluded=asdict(self.excluded) if self.excluded.documents else None,
        )


def training_digest(datasets: Datasets) -> str:
    return str(derive_seed(*(f"{source.identity} {source.weight}" for source in datasets["train"])))
