"""What an evaluation reads of the validation or the test data, and how its sums become losses."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.schema import Config
from megatron_ext.data.blend import Blend
from megatron_ext.data.packing import samples_in_first_epoch
from megatron_ext.data.sampler import Draw, Position, Sampler
from megatron_ext.data.source import Source


@dataclass(frozen=True)
class HeldOut:
    """One split's sources. Those of weight 0 are no part of its mixture, and have only a loss of their own."""

    sources: list[Source]
    names: list[str]

    @staticmethod
    def of(sources: list[Source], names: Sequence[str] = ()) -> "HeldOut":
        """A name that comes again gets a number."""
        unique, seen = [], Counter[str]()
        for name in names or [source.name for source in sources]:
            seen[name] += 1
            unique.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        return HeldOut(sources, unique)

    def stored(self) -> list[dict[str, Any]]:
        """The mixture, as a checkpoint keeps it."""
        return [
            {
                "name": name,
                "path": source.file.location if source.file else None,
                "identity": source.identity,
                "first_token": source.first_token,
                "tokens": source.tokens,
                "weight": source.weight,
            }
            for source, name in zip(self.sources, self.names, strict=True)
            if source.weight
        ]


class Selection:
    """The first samples of each source: some count in the mixture's loss, some in the source's own, most in both."""

    def __init__(self, held_out: HeldOut, split: str, config: Config, seed: int) -> None:
        self.held_out, self.split, self._config, self._seed = held_out, split, config, seed
        self._total = config.evaluation.eval_samples
        self._is_full = config.evaluation.full_validation and split == "valid"

    @cached_property
    def own(self) -> np.ndarray:
        """The samples behind each source's own loss. Neither the weights nor the other sources change them."""
        flags = self._config.evaluation
        most = self._total if flags.multiple_validation_sets else min(self._total, flags.eval_samples_per_source)
        return np.array(
            [self._in_an_epoch(source, None if self._is_full else most) for source in self.held_out.sources]
        )

    def _in_an_epoch(self, source: Source, most: int | None) -> int:
        if source.is_packed:
            return samples_in_first_epoch(source, self._seed, most)
        return min(source.samples_per_epoch, most or source.samples_per_epoch)

    @cached_property
    def mixed(self) -> np.ndarray:
        """The samples that each source gives to the mixture."""
        weights = [source.weight for source in self.held_out.sources]
        members = np.array([weight > 0 for weight in weights])
        if self._is_full:
            return self.own * members
        blend, counts = Blend([weight for weight in weights if weight]), np.zeros(len(weights), np.int64)
        blend.take(self._total)
        counts[members] = blend.counts
        return counts

    @property
    def size(self) -> int:
        return int(np.maximum(self.own, self.mixed).sum())

    def sampler(self) -> Sampler:
        """In the order by samples, whatever the run's is: its first few are scattered best, and none has a seam."""
        position = Position(self._seed, self._config.model.seq_length, order="samples")
        return _InTurn(self.held_out.sources, position, np.maximum(self.own, self.mixed))

    def sums(self, draw: Draw, of_rows: np.ndarray) -> np.ndarray:
        """From each row's (loss sum, tokens) to those of each source: [2, sources, 2], the mixture's first."""
        sums = np.zeros((2, len(self.own), 2))
        for kind, counts in zip(sums, (self.mixed, self.own), strict=True):
            counted = draw.samples < counts[draw.sources]
            np.add.at(kind, draw.sources[counted], of_rows[counted])
        return sums

    def record(self, sums: np.ndarray) -> dict[str, Any]:
        (mixed, own), sources, names = sums, self.held_out.sources, self.held_out.names
        if self._is_full:  # each source counts by its weight, whatever its size
            mixed = mixed * np.array([[s.weight / count] for s, count in zip(sources, self.own, strict=True)])
        parts = [f"{s.identity} {count}" for s, count in zip(sources, self.mixed, strict=True) if count]
        parts += [f"{s.identity} {s.weight}" for s in sources if s.weight and self._is_full]
        return {
            f"{self.split}_loss": _mean(*mixed.sum(0)),
            f"{self.split}_loss_by_source": {name: _mean(*pair) for name, pair in zip(names, own, strict=True)},
            f"{self.split}_data": self._digest(sorted(parts)),
            f"{self.split}_data_by_source": {
                name: self._digest([f"{source.identity} {count}"])
                for name, source, count in zip(names, sources, self.own, strict=True)
            },
        }

    def _digest(self, parts: list[str]) -> str:
        """Equal for two losses if they were taken on the same tokens, in the same way."""
        config, data = self._config, self._config.data
        way = (config.model.seq_length, data.reset_position_ids, data.reset_attention_mask, data.eod_mask_loss)
        packing = [name for name in ("sft", "pack_documents") if getattr(data, name)]
        return f"{derive_seed('all' if self._is_full else self._seed, *way, *packing, *parts):016x}"[-8:]


def _mean(total: float, tokens: float) -> float:
    return float(total / tokens) if tokens else 0.0


class _InTurn(Sampler):
    """Some samples of one source, then of the next. The last one's further samples fill the last batch."""

    def __init__(self, sources: list[Source], position: Position, counts: np.ndarray) -> None:
        super().__init__(sources, position)
        self._starts, self._next = counts.cumsum() - counts, 0

    def _choose(self, size: int) -> list[int]:
        rows, self._next = np.arange(self._next, self._next + size), self._next + size
        return (self._starts.searchsorted(rows, "right") - 1).tolist()
