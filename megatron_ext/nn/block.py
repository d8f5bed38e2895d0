"""One block, in a slot of megatron-core's decoder, with a forward pass made for torch.compile.

Hidden states are [samples × tokens, 1, hidden], one sample after another. megatron-core's schedules see one long
sequence, and attention sees [samples, tokens] through a view, so that no activation is ever transposed.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_ext.architecture import MLP, Attention, Experts, LatentAttention, Norm, Part, architecture_of
from megatron_ext.architecture.block import ATTENTION, FEED_FORWARD
from megatron_ext.config.schema import Config
from megatron_ext.backends.local.attention import Mask, Rope, attend, attend_apart, rotate
from megatron_ext.parallel.context import context_of
from megatron_ext.nn.feed_forward.experts import ExpertsModule
from megatron_ext.model.latent_attention import LatentAttentionModule
from megatron_ext.backends.local.norm import PartNorm
from megatron_ext.model.parts import AttentionModule, MLPModule, PluginModule
from megatron_ext.nn.feed_forward.router import RouterState

_MODULES: dict[type, Any] = {
    Attention: AttentionModule,
    LatentAttention: LatentAttentionModule,
    MLP: MLPModule,
    Experts: ExpertsModule,
    Norm: lambda part, config: PartNorm(part),
}


def layer_spec(config: Config, on_gpu: bool) -> ModuleSpec:
    return ModuleSpec(Layer, params={"run": config, "on_gpu": on_gpu}, submodules=TransformerLayerSubmodules())


def _module(part: Part | None, config: Config) -> nn.Module:
    """A plugin's subclass of one of our parts runs our module, unless it has a forward pass of its own."""
    if part is None:
        return nn.Identity()
    if part.has_own_forward:
        return PluginModule(part, config)
    return next((build for kind, build in _MODULES.items() if isinstance(part, kind)), PluginModule)(part, config)


class Layer(TransformerLayer):
    def __init__(self, run: Config, on_gpu: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        model, parallel = run.model, run.parallel
        self.block = architecture_of(run).blocks[self.layer_number - 1]
        for name in (*ATTENTION, *FEED_FORWARD):
            self.add_module(name, _module(self.block.parts.get(name), run))
        self.is_parallel, self.softmax_scale = self.block.parallel, self.block.attention.softmax_scale
        self.context = context_of(run)
        self.tokens, self.selective = model.seq_length // parallel.cp, run.recomputes_selectively
        self.attention_dropout, self.tp_rank = model.attention_dropout, self.tp_group.rank()
        # A CPU has no fused attention with dropout, and keeps tokens × tokens values unless they are recomputed.
        self.unfused_dropout = not on_gpu
        self.shared_stream = parallel.tp > 1 and not parallel.sequence_parallel

    def forward(self, hidden: Tensor, rope: Rope, mask: Mask, router: RouterState | None = None) -> Any:
        """The hidden states. A layer with experts takes its router's state, and gives its report too."""
        attend = partial(self._attend, rope, mask)
        branch = self.self_attention(self.input_layernorm(hidden), attend)
        mixed = self._add(hidden, self.post_self_attn_layernorm(branch))
        normed = self.pre_mlp_layernorm(hidden if self.is_parallel else mixed)
        if router is None:
            return self._add(mixed, self.post_mlp_layernorm(self.mlp(normed, attend)))
        branch, report = self.mlp(normed, router)
        return self._add(mixed, self.post_mlp_layernorm(branch)), report

    def _add(self, hidden: Tensor, branch: Tensor) -> Tensor:
        return hidden + (F.dropout(branch, self.hidden_dropout) if self.training and self.hidden_dropout else branch)

    def _attend(self, rope: Rope, mask: Mask, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.reshape(-1, self.tokens, *x.shape[2:]) for x in (query, key, value))
        mixed = self.context.attend(self._mix, rotate(query, rope), rotate(key, rope), value, mask)
        return mixed.reshape(-1, 1, *mixed.shape[2:])

    def _mix(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        dropout = self.attention_dropout if self.training else 0.0
        if dropout and (self.unfused_dropout or self.shared_stream):
            return self._attend_with_dropout(query, key, value, mask)
        return attend(query, key, value, mask, dropout, self.softmax_scale)

    @torch.compiler.disable
    def _attend_with_dropout(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        arguments = (query, key, value, mask, self.attention_dropout, self.softmax_scale, self.tp_rank)
        if self.unfused_dropout and self.selective:
            return checkpoint(attend_apart, *arguments, use_reentrant=False)
        return attend_apart(*arguments)
