"""The module of each kind of part."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from megatron_ext.architecture import MLP, Attention, DeltaNet, Experts, LatentAttention, Mamba, Norm, Part, Wrapper
from megatron_ext.architecture.predictor import Merge
from megatron_ext.backends.interface import Backend
from megatron_ext.nn.context import ForwardContext, require_shape
from megatron_ext.nn.feed_forward.experts import ExpertsModule
from megatron_ext.nn.feed_forward.mlp import MLPModule
from megatron_ext.nn.mixers.attention import AttentionModule
from megatron_ext.nn.mixers.delta_net import DeltaNetModule
from megatron_ext.nn.mixers.latent_attention import LatentAttentionModule
from megatron_ext.nn.mixers.mamba import MambaModule
from megatron_ext.nn.part import PartModule
from megatron_ext.nn.predictor import MergeModule

_MODULES: dict[type, Callable[[Any, Backend], nn.Module]] = {
    Attention: AttentionModule,
    LatentAttention: LatentAttentionModule,
    DeltaNet: DeltaNetModule,
    Mamba: MambaModule,
    Merge: MergeModule,
    MLP: MLPModule,
    Experts: ExpertsModule,
    Norm: lambda part, backend: backend.norm(part),
}


class PluginModule(PartModule):
    def __init__(self, part: Part, backend: Backend) -> None:
        super().__init__(part, backend, {"inner": module_of(part.inner, backend)} if isinstance(part, Wrapper) else {})
        self._part, self._name = part, type(part).__name__

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        output = self._part.forward(self, hidden, context)
        require_shape(output, hidden.shape, f"a plugin's part {self._name}", "[tokens, 1, hidden size]")
        return output


def module_of(part: Part, backend: Backend) -> nn.Module:
    """A plugin's subclass of one of our parts runs our module, unless it has a forward pass of its own."""
    ours = (build for kind, build in _MODULES.items() if isinstance(part, kind) and not part.has_own_forward)
    return next(ours, PluginModule)(part, backend)
