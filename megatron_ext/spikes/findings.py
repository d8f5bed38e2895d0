"""What a replay has measured."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from megatron_ext.data.sampler import Draw

# The iterations before the one in question that tell what is usual.
RECENT = 8


@dataclass(frozen=True)
class Step:
    iteration: int
    loss: float
    grad_norm: float


@dataclass(frozen=True)
class Scored:
    """A global batch, with a row for each sample: the losses of its labels, and where those are."""

    draw: Draw
    losses: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Findings:
    # The last is the one in question.
    steps: list[Step]
    batch: Scored
    # Of a blend, the recent batches. Their rows are summed.
    earlier: list[Scored]
    # The gradient's norm by layer, and the same for other batches.
    layers: dict[str, float]
    usual_layers: list[dict[str, float]]
    # That of the same weights on another batch.
    control_loss: float
    # Whether no earlier batch was replayed, so that the next one had to serve.
    control_is_next: bool
    device: str


def median(values: Iterable[float | None]) -> float:
    """Of those that are finite."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.median(finite) if finite else math.nan
