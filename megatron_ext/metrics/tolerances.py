"""How far two runs may differ that compute the same."""

from typing import NamedTuple

from megatron_ext.config.schema import Config


class Tolerances(NamedTuple):
    """Relative, against a CPU's run in fp32."""

    loss: float
    grad_norm: float
    # For each tensor, in the first iteration. After that the weights differ too.
    gradient: float


TOLERANCES = {
    "fp32": Tolerances(1e-5, 1e-4, 1e-4),
    "bf16": Tolerances(3e-3, 5e-2, 5e-2),
    "fp16": Tolerances(3e-3, 5e-2, 1e-2),
    "tf32": Tolerances(1e-3, 1e-2, 1e-2),
}


def tolerances_of(config: Config) -> Tolerances:
    precision = config.precision.name
    return TOLERANCES["tf32" if precision == "fp32" and config.kernels.backend.rounds_to_tf32 else precision]
