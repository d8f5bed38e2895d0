"""What a rule over whole matrices, Muon or a plugin's, costs the rank that owns a matrix."""

import math

from megatron_ext.architecture import muon
from megatron_ext.architecture.plugin_rule import plugin_rule
from megatron_ext.architecture.weight import Weight
from megatron_ext.config.schema import Config

# Experts go to one owner up to this many elements: enough to fill a GPU, and little to hold.
_BATCH_ELEMENTS = 2**25


def batches_of(weight: Weight, ep: int) -> list[range]:
    """The runs of one rank's experts that each get an owner. A dense weight counts as one expert."""
    if not weight.of_experts:
        return [range(1)]
    count, together = weight.shape[0] // ep, max(1, _BATCH_ELEMENTS // math.prod(weight.shape[1:]))
    return [range(first, min(count, first + together)) for first in range(0, count, together)]


class Work:
    """For a weight, or for one expert's."""

    def __init__(self, config: Config) -> None:
        self._optimizer, self._rule = config.optimizer, plugin_rule(config)
        asked = config.optimizer.muon_fp32_matmul_prec
        in_fp32 = asked in ("high", "highest") if asked else config.precision.name == "fp32"
        # Of the work, and of all that it sends.
        self.precision = "fp32" if in_fp32 or self._rule else "bf16"
        # How often a matrix travels to its owner or back.
        self.trips = 3 if self._rule and self._rule.declared.reads_weights else 2

    def flops(self, weight: Weight) -> int:
        return self._rule.costs(weight).flops if self._rule else muon.flops_of(weight, self._optimizer)

    def state_size(self, weight: Weight) -> int:
        """The elements in fp32 that stay with the owner. Muon's momentum is in the shards instead."""
        return self._rule.costs(weight).state_size if self._rule else 0

    def cost(self, weight: Weight) -> int:
        """The order in which jobs are dealt. A plugin need not state its FLOPs, so its elements count too."""
        return sum(self._rule.costs(weight), math.prod(weight.own_shape)) if self._rule else self.flops(weight)
