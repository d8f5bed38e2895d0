"""Muon's work, without torch: which matrices a weight holds, the scale of their updates, and what they cost."""

import math

from megatron_ext.architecture.mup import Growth
from megatron_ext.architecture.weight import Weight
from megatron_ext.config.schema import Optimizer


def row_runs(weight: Weight, optimizer: Optimizer) -> tuple[int, ...]:
    """The weight's rows belong to its separate matrices in turn: this many to each, over and over."""
    is_attention = weight.name.startswith("self_attention.")
    return (weight.shape[-2],) if is_attention and optimizer.muon_no_split_qkv else weight.row_runs


def scale_of(rows: int, columns: int, optimizer: Optimizer, growth: Growth) -> float:
    """Under muP it is the base model's, changed by what keeps the root mean square of the matrix's outputs."""
    outputs, inputs = rows / growth.outputs, columns / growth.inputs
    squares = {
        "spectral": max(outputs, inputs),
        "unit_rms_norm": outputs / inputs,
        "shape_scaling": max(1, outputs / inputs),
    }
    square = squares[optimizer.muon_scale_mode] * growth.outputs / growth.inputs
    return math.sqrt(square) * optimizer.muon_extra_scale_factor


def flops_of(weight: Weight, optimizer: Optimizer) -> int:
    """To orthogonalize the whole weight, or one expert's."""
    (rows, columns), runs = weight.shape[-2:], row_runs(weight, optimizer)
    sides = (sorted((run * rows // sum(runs), columns)) for run in runs)
    return optimizer.muon_num_ns_steps * sum(4 * short**2 * long + 2 * short**3 for short, long in sides)
