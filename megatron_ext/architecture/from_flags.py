"""From the model's flags, and what plugins change, to its architecture."""

import functools
import math
from dataclasses import replace
from types import SimpleNamespace

from megatron_ext.architecture.block import Block
from megatron_ext.architecture.feed_forward.activations import activation_of
from megatron_ext.architecture.feed_forward.experts import ExpertGroups, Experts, Router
from megatron_ext.architecture.feed_forward.mlp import MLP
from megatron_ext.architecture.mixers.attention import Attention
from megatron_ext.architecture.mixers.latent_attention import LatentAttention
from megatron_ext.architecture.norm import Norm
from megatron_ext.architecture.rope import rope_of, yarn_gain
from megatron_ext.architecture.weight import Init
from megatron_ext.architecture.weight_checks import check_weights
from megatron_ext.architecture.whole import Architecture
from megatron_ext.config.patterns import marked_layers
from megatron_ext.config.plugins import NO_PLUGINS, Plugins, users_code
from megatron_ext.config.schema import Config, Model


def architecture_of(config: Config) -> Architecture:
    return describe(config.model, config.vocab, config.plugins)


@functools.lru_cache(maxsize=256)
def describe(model: Model, vocab: int, plugins: Plugins = NO_PLUGINS) -> Architecture:
    """Raises `InputError` for an unknown activation, and for a plugin that fails."""
    norm = Norm(model.hidden_size, model.normalization == "LayerNorm", model.norm_epsilon, model.apply_layernorm_1p)
    residual_std = model.output_init_method_std
    if residual_std is None:
        residual_std = model.init_method_std / math.sqrt(2 * max(1, model.num_layers))
    return Architecture(
        blocks=_changed_by_plugins(_blocks(model, norm, plugins), model, plugins),
        final_norm=norm,
        hidden=model.hidden_size,
        positions=model.max_position_embeddings if model.learned_positions else 0,
        tied=model.tied,
        embedding_scale=model.embedding_scale,
        vocab=vocab,
        seq_length=model.seq_length,
        standard_deviations={Init.NORMAL: model.init_method_std, Init.RESIDUAL: residual_std},
    )


def _blocks(model: Model, norm: Norm, plugins: Plugins) -> list[Block]:
    mlp = MLP(model.hidden_size, model.ffn_hidden_size, activation_of(model, plugins), not model.disable_bias_linear)

    @functools.cache
    def block(windowed: bool, rotates: bool, has_experts: bool) -> Block:
        return Block(
            (_latent_attention if model.multi_latent_attention else _attention)(model, norm, windowed, rotates),
            _experts(model, mlp) if has_experts else mlp,
            norm,
            norms_inputs=model.norm_placement != "post",
            norms_outputs=model.norm_placement != "pre",
            parallel=model.parallel_residual,
        )

    windows = marked_layers("window_attn_skip_freq", model.window_attn_skip_freq, model.num_layers, otherwise=True)
    no_rope = marked_layers("no_rope_freq", model.no_rope_freq, model.num_layers)
    experts = marked_layers("moe_layer_freq", model.moe_layer_freq, model.num_layers, otherwise=True)
    return [
        block(bool(model.window_size) and window, model.rope and not plain, bool(model.num_experts) and routed)
        for window, plain, routed in zip(windows, no_rope, experts, strict=True)
    ]


def _experts(model: Model, mlp: MLP) -> Experts:
    topk, sigmoid = model.moe_router_topk, model.moe_router_score_function == "sigmoid"
    groups = None
    if 0 < (chosen := model.moe_router_group_topk) < model.moe_router_num_groups:
        groups = ExpertGroups(
            model.moe_router_num_groups, chosen, model.moe_router_group_score_topk or topk // chosen or 1
        )
    router = Router(
        model.num_experts,
        topk,
        sigmoid,
        renormalizes=topk > 1 if sigmoid else not model.moe_router_pre_softmax,
        scale=float(model.moe_router_topk_scaling_factor or 1),
        groups=groups,
        has_bias=model.moe_router_enable_expert_bias,
    )
    expert, shared = replace(mlp, width=model.moe_ffn_hidden_size or mlp.width), None
    if model.moe_shared_expert_intermediate_size:
        shared = replace(mlp, width=model.moe_shared_expert_intermediate_size)
    return Experts(router, expert, shared, gates_shared=bool(shared) and model.moe_shared_expert_gate)


def _latent_attention(model: Model, norm: Norm, windowed: bool, rotates: bool) -> LatentAttention:
    rope = rope_of(model, model.qk_pos_emb_head_dim, windowed) if rotates else None
    # What YaRN takes from the rotated channels, it gives back to all of them. Megatron-LM does so under plain RoPE too.
    is_scaled = rope and (rope.yarn or not model.yarn)
    gain = yarn_gain(model.rotary_scaling_factor, model.mscale_all_dim) if is_scaled else 1
    epsilon = norm.epsilon if model.latent_norm_epsilon is None else model.latent_norm_epsilon
    return LatentAttention(
        model.hidden_size,
        model.num_attention_heads,
        model.q_lora_rank,
        model.kv_lora_rank,
        model.qk_head_dim,
        model.qk_pos_emb_head_dim,
        model.v_head_dim,
        output_bias=not model.disable_bias_linear,
        norm=replace(norm, epsilon=epsilon) if model.qk_layernorm else None,
        rope=rope,
        window=model.window_size[0] if windowed else None,
        softmax_scale=model.softmax_scale or gain**2 / math.sqrt(model.qk_head_dim + model.qk_pos_emb_head_dim),
    )


def _attention(model: Model, norm: Norm, windowed: bool, rotates: bool) -> Attention:
    scale = model.softmax_scale
    if scale and math.isclose(scale**2 * model.kv_channels, 1, rel_tol=1e-6):
        scale = None
    return Attention(
        model.hidden_size,
        model.num_attention_heads,
        model.num_query_groups,
        model.kv_channels,
        qkv_bias=model.add_qkv_bias,
        output_bias=not model.disable_bias_linear,
        qk_norm=replace(norm, width=model.kv_channels) if model.qk_layernorm else None,
        norms_across_heads=model.qk_layernorm_across_heads,
        rope=rope_of(model, int(model.kv_channels * model.rotary_percent), windowed) if rotates else None,
        window=model.window_size[0] if windowed else None,
        softmax_scale=scale,
    )


def _changed_by_plugins(blocks: list[Block], model: Model, plugins: Plugins) -> tuple[Block, ...]:
    flags = SimpleNamespace(**vars(model), **dict(plugins.values))
    for source, plugin in plugins.loaded().items():
        for change in plugin.block_changes if plugins.changes_blocks else ():
            kinds: list[Block] = []
            with users_code(source):
                for layer, block in enumerate(blocks):
                    if not isinstance(changed := change(block, layer, flags), Block):
                        raise TypeError(f"{change.__name__} must return a Block, not {type(changed).__name__}")
                    if not changed.branches:
                        raise ValueError(f"{change.__name__} leaves a block with neither attention nor feed_forward")
                    if changed not in kinds:
                        check_weights([w.under(name) for name, part in changed.parts.items() for w in part.weights()])
                        kinds.append(changed)
                    blocks[layer] = kinds[kinds.index(changed)]
    return tuple(blocks)
