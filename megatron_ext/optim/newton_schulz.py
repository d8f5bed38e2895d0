"""Turns a matrix into a nearly orthogonal one with the same singular vectors."""

import torch
from torch import Tensor

from megatron_ext.architecture import Weight
from megatron_ext.architecture.muon import row_runs, scale_of
from megatron_ext.architecture.mup import growth_of
from megatron_ext.config.schema import Optimizer

# Each iteration maps a singular value s to a s + b s³ + c s⁵, with the next (a, b, c) of these. They are Megatron-LM's.
_COEFFICIENTS = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
    "aol": [(4.0098, -7.0585, 2.4635), (3.4585, -5.5479, 2.5959), (2.7573, -3.2939, 1.4254), (2.7215, -3.0494, 1.3169)],
}
# That of `torch.optim.Muon`.
_LEAST_NORM = 1e-7


def orthogonalize(matrices: Tensor, weight: Weight, optimizer: Optimizer, width_mult: float = 1.0) -> None:
    """In place, on [count, outputs, inputs], with each fused matrix apart. The results have their scale."""
    runs, growth = row_runs(weight, optimizer), growth_of(weight, width_mult)
    for part in matrices.unflatten(1, (-1, sum(runs))).split(runs, dim=2):
        x = part.flatten(1, 2)
        x = _iterate(x, _steps(optimizer), scale_of(x.shape[1], x.shape[2], optimizer, growth))
        part.copy_(x.unflatten(1, part.shape[1:3]))


def _steps(optimizer: Optimizer) -> list[tuple[float, float, float]]:
    """A list that is used up starts again. Polar Express has converged by then, and repeats its last step."""
    listed, count = _COEFFICIENTS[optimizer.muon_coefficient_type], optimizer.muon_num_ns_steps
    more = listed[-1:] if optimizer.muon_coefficient_type == "polar_express" else listed
    return (listed + more * count)[:count]


def _iterate(x: Tensor, steps: list[tuple[float, float, float]], scale: float) -> Tensor:
    if x.shape[1] > x.shape[2]:
        return _iterate(x.mT, steps, scale).mT
    # By rows first: a CPU sums a norm in one long chain, which loses digits.
    rows = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32)
    x = x / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=_LEAST_NORM).to(x.dtype)
    for (a, b, c), factor in zip(steps, [1.0] * (len(steps) - 1) + [scale], strict=True):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a * factor, alpha=factor)
    return x
