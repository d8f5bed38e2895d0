"""State of a model that no gradient moves. It follows from sums that its parts record in each step."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from megatron_ext.architecture import Stored
from megatron_ext.parallel.step_metrics import Totals


class PartState(Protocol):
    """Every rank keeps all of it, for every layer."""

    # The fields that it adds to each record.
    names: list[str]

    def start(self, loss_scale: float) -> None:
        """Before a step, with what the loss is multiplied by."""

    def measures(self, totals: Totals) -> dict[str, float]: ...

    def update(self, totals: Totals) -> None:
        """With each update of the weights."""

    def stored(self) -> Iterator[tuple[str, Stored, Tensor]]:
        """What a checkpoint keeps, with the prefix of its name."""
