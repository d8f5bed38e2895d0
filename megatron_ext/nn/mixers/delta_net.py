"""The module of the gated delta net."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.architecture import DeltaNet
from megatron_ext.backends.interface import Backend
from megatron_ext.nn.mixers.recurrent import RecurrentModule, convolved, log_decays, rms_normed
from megatron_ext.nn.mixers.scan import scan


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _for_scan(
    part: DeltaNet, inputs: Tensor, documents: Tensor | None, taps: Tensor, step_bias: Tensor, log_rates: Tensor
) -> tuple[Tensor, ...]:
    filtered, step, decay = inputs.split([sum(part.filtered_rows), *part.group_rows[3:5]], dim=3)
    query, key, value = F.silu(convolved(filtered, taps, documents)).split(part.filtered_rows, dim=3)
    query, key = _unit(query) * part.key_channels**-0.5, _unit(key)
    value = value.contiguous().view(*value.shape[:2], -1, part.value_channels)
    log_decay = log_decays(F.softplus(decay.float() + step_bias), log_rates, documents)
    step = step.float().sigmoid().flatten(2) * part.largest_step
    return query.to(inputs.dtype), key.to(inputs.dtype), value.to(inputs.dtype), log_decay, step


def _gated_norm(part: DeltaNet, mixed: Tensor, gates: Tensor, gain: Tensor) -> Tensor:
    """Each head is normed, and then gated."""
    normed = (rms_normed(mixed.float(), part.epsilon) * gain).flatten(3)
    return (normed * F.silu(gates.float())).to(mixed.dtype).flatten(2)


class DeltaNetModule(RecurrentModule):
    def __init__(self, part: DeltaNet, backend: Backend) -> None:
        super().__init__(part, backend, _for_scan, _gated_norm)

    def mixing_weights(self) -> list[Tensor]:
        return [self.conv1d.weight, self.dt_bias, self.A_log]

    def mix(self, documents: Tensor | None, inputs: Tensor, *weights: Tensor) -> Tensor:
        query, key, value, log_decay, step = self.for_scan(documents, inputs, *weights)
        mixed = scan(query, key, value, log_decay, step, True)
        return mixed.unflatten(2, (inputs.shape[2], -1))
