"""--transformer-impl transformer_engine: megatron-core's own decoder, with Transformer Engine's layers in it."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn

from megatron_ext.architecture.feed_forward.activations import activation_of
from megatron_ext.architecture.mixers.attention import HEAD_ALIGNMENT, repeats_keys
from megatron_ext.architecture.usage import BYTES
from megatron_ext.config.patterns import marked_layers
from megatron_ext.config.schema import Config
from megatron_ext.backends.local.attention import attend, attend_apart


def core_settings(config: Config) -> dict[str, Any]:
    """What our own layers read from our config, megatron-core's TE layers read from theirs."""
    model, memory = config.model, config.memory
    activation = activation_of(model, config.plugins)
    # megatron-core knows the activations that it can fuse by their functions. Its fused GELU is the tanh form.
    fused = {"swiglu": F.silu} | ({} if model.disable_bias_linear else {"gelu-tanh": F.gelu})
    settings: dict[str, Any] = {
        "activation_func": fused.get(activation.name) or partial(activation.function, F),
        "bias_activation_fusion": activation.name in fused,
        "bias_dropout_fusion": True,
        "apply_rope_fusion": model.rope,
        "softmax_scale": model.softmax_scale,
    }
    if model.rope and model.no_rope_freq:
        settings["no_rope_freq"] = list(map(int, marked_layers("no_rope_freq", model.no_rope_freq, model.num_layers)))
    if config.precision.fp8_format:
        settings |= {"fp8": config.precision.fp8_format, "fp8_recipe": config.precision.fp8_scaling}
    if memory.recompute_granularity == "full":
        settings["recompute_granularity"] = "full"
        settings |= {"recompute_method": memory.recompute_method, "recompute_num_layers": memory.recompute_num_layers}
    return settings


def layer_spec(config: Config) -> ModuleSpec:
    spec = get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.model.qk_layernorm)
    if not has_fused_attention(config):
        spec.submodules.self_attention.submodules.core_attention = CoreAttention
    return spec


def has_fused_attention(config: Config) -> bool:
    channels = config.model.kv_channels
    return not repeats_keys(channels, BYTES[config.precision.name]) and channels % HEAD_ALIGNMENT == 0


class CoreAttention(nn.Module):
    """Our attention in the slot of Transformer Engine's, for inputs on which theirs keeps tokens × tokens values."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.dropout, self.tp_rank = config.attention_dropout, pg_collection.tp.rank()
        self.scale = config.softmax_scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **_: Any) -> Tensor:
        """From three of [tokens, samples, heads, channels] to [tokens, samples, heads × channels]."""
        query, key, value = (x.transpose(0, 1) for x in (query, key, value))
        if self.training and self.dropout:
            mixed = attend_apart(query, key, value, None, self.dropout, self.scale, self.tp_rank)
        else:
            mixed = attend(query, key, value, None, 0.0, self.scale)
        return mixed.transpose(0, 1).flatten(2)
