"""The values that a plugin's parts record, and the losses of multi-token prediction.

Each one's mean over all layers and ranks is a field of the records.
"""

from megatron_ext.nn.state import PartState
from megatron_ext.parallel.step_metrics import StepMetrics, Totals


def mean_name(field: str) -> str:
    """Its name in `StepMetrics`, where it is a sum and a count. Ranks that see the same values cannot change it."""
    return f"mean of {field}"


class Means(PartState):
    def __init__(self, names: list[str], metrics: StepMetrics) -> None:
        self.names = names
        for name in names:
            metrics.declare(mean_name(name), 2)

    def measures(self, totals: Totals) -> dict[str, float]:
        pairs = {name: totals.table(mean_name(name))[0].tolist() for name in self.names}
        return {name: total / max(1, count) for name, (total, count) in pairs.items()}
