"""muP: how a weight's initial values and its rate follow the width, so that the base model's settings hold.

Every width is taken to grow with the hidden size, unless a weight says that its inputs or its outputs are fixed.
"""

from dataclasses import dataclass

from megatron_ext.architecture.weight import Role, Weight


@dataclass(frozen=True)
class Growth:
    """A hidden matrix's inputs and outputs, as multiples of the base model's."""

    inputs: float = 1.0
    outputs: float = 1.0


def growth_of(weight: Weight, width_mult: float) -> Growth:
    """Other weights keep their settings: vectors, filters, embeddings, and the output layer, which has a multiplier."""
    if weight.role not in (Role.MATRIX, Role.ROUTER) or len(weight.own_shape) < 2:
        return Growth()
    fixed_outputs = weight.fixed_outputs or weight.role is Role.ROUTER
    return Growth(1.0 if weight.fixed_inputs else width_mult, 1.0 if fixed_outputs else width_mult)
