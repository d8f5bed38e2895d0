"""What follows from the sums that a model's parts record in each step: fields of the records, and perhaps state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor

from megatron_ext.architecture import Stored
from megatron_ext.parallel.step_metrics import Totals


class PartState(ABC):
    """No gradient moves it. Every rank keeps all of it, for every layer."""

    # The fields that it adds to each record.
    names: list[str]

    def start(self, loss_scale: float) -> None:  # noqa: B027
        """Before a step, with what the loss is multiplied by."""

    @abstractmethod
    def measures(self, totals: Totals) -> dict[str, float]: ...

    def update(self, totals: Totals) -> None:  # noqa: B027
        """With each update of the weights."""

    def stored(self) -> Iterator[tuple[str, Stored, Tensor]]:
        """What a checkpoint keeps, with the prefix of its name."""
        return iter(())
