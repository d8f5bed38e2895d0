"""What a rule over whole matrices, Muon or a plugin's, costs the rank that owns a weight, or one expert's."""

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


def precision_of(config: Config) -> str:
    """Of the work, and of all that it sends."""
    if not config.optimizer.muon:
        return "fp32"
    asked = config.optimizer.muon_fp32_matmul_prec
    in_fp32 = asked in ("high", "highest") if asked else config.precision.name == "fp32"
    return "fp32" if in_fp32 else "bf16"


def trips_of(config: Config) -> int:
    """How often a matrix travels to its owner or back."""
    return 3 if (rule := plugin_rule(config)) and rule.declared.reads_weights else 2


def flops_of(weight: Weight, config: Config) -> int:
    return rule.flops_of(weight) if (rule := plugin_rule(config)) else muon.flops_of(weight, config.optimizer)


def state_size_of(weight: Weight, config: Config) -> int:
    """The elements in fp32 that stay with the owner. Muon's momentum is in the shards instead."""
    return sum(rule.state_sizes(weight).values()) if (rule := plugin_rule(config)) else 0


def cost_of(weight: Weight, config: Config) -> int:
    """The order in which jobs are dealt. A plugin need not state its FLOPs, so its elements count too."""
    elements = 0 if config.optimizer.muon else math.prod(weight.own_shape) + state_size_of(weight, config)
    return flops_of(weight, config) + elements
