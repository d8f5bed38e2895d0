"""For --qk-clip: the largest attention logit of each head of each layer, over a step's whole batch."""

from megatron_ext.architecture import architecture_of
from megatron_ext.architecture.terms import MAX_LOGIT
from megatron_ext.config.schema import Config
from megatron_ext.nn.state import PartState
from megatron_ext.parallel.step_metrics import StepMetrics, Totals


class MaxLogits(PartState):
    def __init__(self, config: Config, metrics: StepMetrics) -> None:
        self.names, layers = [MAX_LOGIT], architecture_of(config).clipped_layers
        heads = max((part.unwrapped.heads for part in layers.values()), default=0)  # type: ignore[attr-defined]
        metrics.declare(MAX_LOGIT, heads, layers=list(layers), largest=True)

    def measures(self, totals: Totals) -> dict[str, float]:
        return {MAX_LOGIT: float(totals.table(MAX_LOGIT).max(initial=0))}
