"""The module of Mamba-2."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.architecture import Mamba
from megatron_ext.backends.interface import Backend
from megatron_ext.nn.mixers.recurrent import RecurrentModule, convolved, log_decays, rms_normed
from megatron_ext.nn.mixers.scan import scan


def _for_scan(
    part: Mamba,
    inputs: Tensor,
    documents: Tensor | None,
    taps: Tensor,
    bias: Tensor,
    step_bias: Tensor,
    log_rates: Tensor,
) -> tuple[Tensor, ...]:
    filtered, step = inputs.split([sum(part.filtered_rows), part.group_rows[3]], dim=3)
    active = F.silu(convolved(filtered, taps, documents) + bias).to(inputs.dtype)
    query, key, value = (x.contiguous() for x in active.split(part.filtered_rows, dim=3))
    step = F.softplus(step.float() + step_bias)
    value = value.view(*value.shape[:2], -1, part.value_channels)
    return query, key, value, log_decays(step, log_rates, documents), step.flatten(2)


def _gated_norm(part: Mamba, mixed: Tensor, gates: Tensor, gain: Tensor) -> Tensor:
    """Each group is gated, and then normed."""
    gated = mixed.flatten(3).float() * F.silu(gates.float())
    return (rms_normed(gated, part.epsilon).flatten(2) * gain).to(mixed.dtype)


class MambaModule(RecurrentModule):
    D: Tensor

    def __init__(self, part: Mamba, backend: Backend) -> None:
        super().__init__(part, backend, _for_scan, _gated_norm)

    def mixing_weights(self) -> list[Tensor]:
        return [self.conv1d.weight, self.conv1d.bias, self.dt_bias, self.A_log, self.D]

    def mix(self, documents: Tensor | None, inputs: Tensor, *weights: Tensor) -> Tensor:
        *others, skip = weights
        query, key, value, log_decay, step = self.for_scan(documents, inputs, *others)
        mixed = torch.addcmul(scan(query, key, value, log_decay, step, False), value, skip.reshape(-1, 1))
        return mixed.unflatten(2, (inputs.shape[2], -1))
