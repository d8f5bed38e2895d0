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
from megatron_ext.architecture.mixers.delta_net import DeltaNet
from megatron_ext.architecture.mixers.latent_attention import LatentAttention
from megatron_ext.architecture.mixers.mamba import MAMBA_TAPS, Mamba
from megatron_ext.architecture.norm import Norm
from megatron_ext.architecture.part import Part
from megatron_ext.architecture.predictor import Predictor
from megatron_ext.architecture.rope import rope_of, yarn_gain
from megatron_ext.architecture.weight import Init
from megatron_ext.architecture.weight_checks import check_weights
from megatron_ext.architecture.whole import Architecture
from megatron_ext.config.patterns import ATTENTION, DELTA_NET, DENSE, MAMBA, ROUTED, marked_layers, predictor_letters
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
        branches = max(1, model.num_layers) * (1 if model.hybrid_layer_pattern else 2)
        residual_std = model.init_method_std / math.sqrt(branches)
    layers = _layers(model, norm, plugins)
    return Architecture(
        blocks=_changed_by_plugins(layers[: model.num_layers], model, plugins),
        predictors=tuple(layers[model.num_layers :]),
        final_norm=norm,
        hidden=model.hidden_size,
        positions=model.max_position_embeddings if model.learned_positions else 0,
        tied=model.tied,
        embedding_scale=model.embedding_scale * model.embedding_mult,
        output_scale=model.output_mult,
        width_mult=model.width_mult,
        vocab=vocab,
        seq_length=model.seq_length,
        standard_deviations={Init.NORMAL: model.init_method_std, Init.RESIDUAL: residual_std},
    )


def _letters(model: Model) -> list[str]:
    """For each layer and then each one for multi-token prediction, its parts, as in --hybrid-layer-pattern."""
    if pattern := model.hybrid_layer_pattern:
        layers = [pattern[layer % len(pattern)] for layer in range(model.num_layers)]
        return layers + [predictor_letters(pattern)] * model.mtp_num_layers
    recurrent = marked_layers("linear_attention_freq", model.linear_attention_freq, model.num_layers)
    experts = marked_layers("moe_layer_freq", model.moe_layer_freq, model.num_layers, otherwise=True)
    layers = [
        (DELTA_NET if recurs and model.experimental_attention_variant else ATTENTION)
        + (ROUTED if routed and model.num_experts else DENSE)
        for recurs, routed in zip(recurrent, experts, strict=True)
    ]
    return layers + [ATTENTION + letters[1] for letters in layers[-1:]] * model.mtp_num_layers


def _layers(model: Model, norm: Norm, plugins: Plugins) -> list[Block]:
    """The layers for multi-token prediction always attend. In all else they are like the last layer."""
    mlp = MLP(model.hidden_size, model.ffn_hidden_size, activation_of(model, plugins), not model.disable_bias_linear)

    @functools.cache
    def block(kind: type[Block], letters: str, windowed: bool, rotates: bool) -> Block:
        mixer: Part | None = None
        placement = model.norm_placement
        if ATTENTION in letters:
            mixer = (_latent_attention if model.multi_latent_attention else _attention)(model, norm, windowed, rotates)
        elif DELTA_NET in letters:
            mixer, placement = _delta_net(model), model.linear_norm_placement or placement
        elif MAMBA in letters:
            mixer = _mamba(model)
        return kind(
            mixer,
            _experts(model, mlp) if ROUTED in letters else mlp if DENSE in letters else None,
            norm,
            norms_inputs=placement != "post",
            norms_outputs=placement != "pre",
            parallel=model.parallel_residual and not model.hybrid_layer_pattern,
        )

    windows = marked_layers("window_attn_skip_freq", model.window_attn_skip_freq, model.num_layers, otherwise=True)
    no_rope = marked_layers("no_rope_freq", model.no_rope_freq, model.num_layers)
    layers = []
    for layer, letters in enumerate(_letters(model)):
        like, attends = min(layer, model.num_layers - 1), ATTENTION in letters
        windowed, rotates = bool(model.window_size) and windows[like], model.rope and not no_rope[like]
        layers.append(block(Block if layer == like else Predictor, letters, attends and windowed, attends and rotates))
    return layers


def _delta_net(model: Model) -> DeltaNet:
    return DeltaNet(
        model.hidden_size,
        model.linear_num_key_heads,
        model.linear_num_value_heads,
        model.linear_key_head_dim,
        model.linear_value_head_dim,
        model.linear_conv_kernel_dim,
        model.norm_epsilon if model.linear_norm_epsilon is None else model.linear_norm_epsilon,
        largest_step=2.0 if model.linear_allow_neg_eigval else 1.0,
    )


def _mamba(model: Model) -> Mamba:
    return Mamba(
        model.hidden_size,
        model.mamba_num_groups,
        model.mamba_num_heads or 2 * model.hidden_size // model.mamba_head_dim,
        model.mamba_state_dim,
        model.mamba_head_dim,
        MAMBA_TAPS,
        model.norm_epsilon,
    )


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
        has_logit_bias=model.moe_router_bias,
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
    width = model.qk_head_dim + model.qk_pos_emb_head_dim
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
        softmax_scale=model.softmax_scale or gain**2 * model.attention_mult(width) / math.sqrt(width),
    )


def _attention(model: Model, norm: Norm, windowed: bool, rotates: bool) -> Attention:
    scale = model.softmax_scale
    if not scale and (mult := model.attention_mult(model.kv_channels)) != 1:
        scale = mult / math.sqrt(model.kv_channels)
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
        gated=model.attention_output_gate,
        sinks=model.softmax_type if model.has_sinks else "",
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
