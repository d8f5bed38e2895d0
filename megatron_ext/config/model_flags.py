"""The flags that describe the model, in the groups in which the reference shows them."""

import math
from dataclasses import dataclass, fields
from functools import partial

from megatron_ext.config.flag import of_model

weights = partial(of_model, defines_weights=True)


@dataclass(frozen=True)
class SizeFlags:
    num_layers: int = weights(0, "Number of layers. Required, unless --hybrid-layer-pattern lists them.", below=10_000)
    hidden_size: int = weights(0, "Width of the residual stream. Required.", below=2**20)
    num_attention_heads: int = weights(0, "Number of query heads. Required.", below=2**16)
    seq_length: int = of_model(0, "Number of tokens in a sample. Required.", below=2**24)
    untie_embeddings_and_output_weights: bool = weights(False, "Give the output layer its own weights.")
    embedding_scale: float = weights(1.0, "Multiply the embedding's output by this.", least=1e-30)
    make_vocab_size_divisible_by: int = of_model(128, "Pad the vocabulary to a multiple of this times TP.", below=2**24)
    mtp_num_layers: int = weights(
        0,
        "Multi-token prediction: the number of layers after the last, each of which looks one token further.",
        below=17,
    )


@dataclass(frozen=True)
class AttentionFlags:
    kv_channels: int = weights(
        0, "Width of each head. By default it is the hidden size over the number of heads.", below=2**20
    )
    group_query_attention: bool = of_model(False, "Share keys and values within groups of query heads.")
    num_query_groups: int = weights(
        0, "Number of key and value heads under --group-query-attention. The default is 1.", below=2**16
    )
    softmax_scale: float | None = weights(
        None, "Multiply the attention logits by this. The default is 1 / sqrt(head width).", least=1e-30
    )
    window_size: tuple[int, ...] = weights(
        (),
        "A sliding window, given as LEFT,0. A token attends to itself and to the LEFT tokens before it.",
        least=0,
        off_values=("-1,0", "-1,-1"),
    )
    window_attn_skip_freq: str = weights(
        "", "With a number N, every Nth layer has no window. In a list, 1 marks each layer that has one.", pattern=True
    )
    attention_output_gate: bool = weights(False, "Multiply attention's output by a learned sigmoid gate.")
    softmax_type: str = weights(
        "vanilla",
        "Give each head's softmax a sink: one more logit, which is learned, or with off-by-one is 0.",
        choices=("vanilla", "learnable", "off-by-one"),
    )


@dataclass(frozen=True)
class HybridFlags:
    experimental_attention_variant: str = weights(
        "", "Put a gated delta net in the place of attention in some layers.", choices=("gated_delta_net", "gdn")
    )
    linear_attention_freq: str = weights(
        "",
        "With a number N, every Nth layer keeps its attention. In a list, 1 marks each gated delta net.",
        pattern=True,
    )
    hybrid_layer_pattern: str = weights(
        "",
        "Layers of one part each, by a letter: M for Mamba-2, G for a gated delta net, * for attention, - for an MLP, "
        "and E for experts.",
    )


@dataclass(frozen=True)
class DeltaNetFlags:
    linear_num_key_heads: int = weights(16, "Number of query and key heads.", below=2**16)
    linear_num_value_heads: int = weights(32, "Number of value heads, a multiple of the key heads.", below=2**16)
    linear_key_head_dim: int = weights(128, "Channels of each query and key head.", below=2**20)
    linear_value_head_dim: int = weights(128, "Channels of each value head.", below=2**20)
    linear_conv_kernel_dim: int = weights(4, "Number of tokens that the short convolution sees.", below=65)
    linear_allow_neg_eigval: bool = weights(
        False, "Let the delta rule's step reach 2, so that it can reflect the state."
    )
    linear_norm_epsilon: float | None = weights(None, "Epsilon of the output norm. The default is --norm-epsilon.")
    linear_norm_placement: str = weights(
        "", "--norm-placement for the layers with a gated delta net.", choices=("pre", "post", "sandwich")
    )


@dataclass(frozen=True)
class MambaFlags:
    mamba_num_heads: int = weights(0, "Number of heads. By default they are twice the hidden size wide.", below=2**16)
    mamba_head_dim: int = weights(64, "Channels of each head.", below=2**20)
    mamba_num_groups: int = weights(8, "Number of groups of heads that share B and C.", below=2**16)
    mamba_state_dim: int = weights(128, "Size of the state of each channel.", below=2**20)


@dataclass(frozen=True)
class LatentAttentionFlags:
    multi_latent_attention: bool = weights(
        False, "Use multi-head latent attention, which makes queries, keys and values from narrow latents."
    )
    q_lora_rank: int = weights(0, "Width of the queries' latent. By default the queries have none.", below=2**20)
    kv_lora_rank: int = weights(32, "Width of the latent of the keys and values.", below=2**20)
    qk_head_dim: int = weights(128, "Channels of each query and key head that have no RoPE.", below=2**20)
    qk_pos_emb_head_dim: int = weights(64, "Channels of each query and key head that have RoPE.", below=2**20)
    v_head_dim: int = weights(128, "Channels of each value head.", below=2**20)
    latent_norm_epsilon: float | None = weights(None, "Epsilon of the latents' norms. The default is --norm-epsilon.")


@dataclass(frozen=True)
class PositionFlags:
    position_embedding_type: str = weights(
        "learned_absolute",
        "How positions are encoded. yarn means rope with --rope-type yarn.",
        choices=("learned_absolute", "rope", "none", "yarn"),
    )
    max_position_embeddings: int = weights(0, "The longest sequence that the model takes. The default is --seq-length.")
    rotary_base: int = weights(10_000, "RoPE's base frequency.")
    rotary_percent: float = weights(1.0, "Fraction of each head's channels that RoPE rotates.")
    window_rotary_base: int = weights(0, "RoPE's base in the layers that have a window. Their RoPE is then not scaled.")
    no_rope_freq: str = weights(
        "", "With a number N, every Nth layer has no RoPE. In a list, 1 marks each layer that has none.", pattern=True
    )
    use_rope_scaling: bool = weights(False, "Scale RoPE's low frequencies, as Llama 3.1 does.")
    rope_scaling_factor: float = weights(8.0, "The factor of --use-rope-scaling.", least=1)
    rotary_seq_len_interpolation_factor: float | None = weights(
        None, "Divide RoPE's positions by this.", least=1, off_values=("1", "1.0")
    )
    rope_type: str = weights("", "With yarn, RoPE is scaled as in YaRN.", choices=("rope", "yarn"))
    rotary_scaling_factor: float = weights(1.0, "YaRN's scaling factor.", least=1)
    yarn_original_max_position_embeddings: int = weights(
        4096, "The context length before YaRN's scaling. For a checkpoint without YaRN, the default is its own length."
    )
    yarn_beta_fast: float = weights(
        32.0, "YaRN does not scale channels that rotate more often than this in the original context.", least=1e-30
    )
    yarn_beta_slow: float = weights(
        1.0, "YaRN fully scales channels that rotate less often than this in the original context.", least=1e-30
    )
    no_yarn_correction_range_round_to_int: bool = weights(
        False, "Do not round the bounds of YaRN's ramp to whole channels."
    )
    mscale: float = weights(1.0, "YaRN multiplies the rotated channels by 1 + 0.1 × this × ln(scaling factor).")
    mscale_all_dim: float = weights(0.0, "YaRN divides the rotated channels by 1 + 0.1 × this × ln(scaling factor).")


@dataclass(frozen=True)
class NormFlags:
    normalization: str = weights("LayerNorm", "The kind of normalization.", choices=("LayerNorm", "RMSNorm"))
    norm_epsilon: float = weights(1e-5, "Epsilon of the normalization.")
    apply_layernorm_1p: bool = weights(False, "Store each norm's gain minus one.")
    norm_placement: str = weights(
        "pre",
        "Normalize each branch's input (pre), its output (post), or both (sandwich).",
        choices=("pre", "post", "sandwich"),
    )
    parallel_residual: bool = weights(False, "Give attention and the MLP the same input, and add both outputs.")
    qk_layernorm: bool = weights(False, "Normalize the queries and the keys of each head.")
    qk_layernorm_across_heads: bool = weights(False, "Normalize a token's queries, and its keys, over all heads.")


@dataclass(frozen=True)
class MLPFlags:
    ffn_hidden_size: int = weights(
        0,
        "Width of the MLP. By default it is 4 × hidden size, or with SwiGLU 8/3 × that, rounded down to 64s.",
        below=2**24,
    )
    activation: str = weights(
        "", "The MLP's activation: gelu (the default), swiglu, geglu, quick-geglu, squared-relu, or a plugin's."
    )
    swiglu: bool = weights(False, "Use a gated SiLU MLP in place of GELU.")
    gelu_form: str = weights(
        "",
        "The formula of GELU and GeGLU. As in Megatron-LM, it is tanh, or exact under --disable-bias-linear.",
        choices=("tanh", "exact"),
    )
    activation_func_clamp_value: float | None = weights(
        None, "In a gated MLP, clamp the gate from above to this, and the values on both sides.", least=1e-30
    )
    glu_linear_offset: float = weights(0.0, "In a gated MLP, add this to the values before the gate multiplies them.")
    disable_bias_linear: bool = weights(False, "Leave the biases out of the linear layers.")
    add_qkv_bias: bool = weights(False, "Keep the query, key and value bias under --disable-bias-linear.")


@dataclass(frozen=True)
class ExpertFlags:
    num_experts: int = weights(0, "Number of experts in each layer that has them.", below=2**14)
    moe_layer_freq: str = weights(
        "",
        "With a number N, the first of every N layers has experts. In a list, 1 marks each such layer.",
        pattern=True,
    )
    moe_ffn_hidden_size: int = weights(0, "Width of each expert. The default is --ffn-hidden-size.", below=2**24)
    moe_shared_expert_intermediate_size: int = weights(
        0, "Width of a shared expert, which every token passes through.", below=2**24
    )
    moe_shared_expert_gate: bool = weights(False, "Multiply the shared expert's output by a learned sigmoid gate.")
    moe_router_topk: int = weights(2, "Number of experts that each token is routed to.")
    moe_router_score_function: str = weights(
        "softmax", "The function that turns the router's logits into scores.", choices=("softmax", "sigmoid")
    )
    moe_router_pre_softmax: bool = weights(False, "Take the softmax over all experts, not over the chosen ones.")
    moe_router_topk_scaling_factor: float | None = weights(
        None, "Multiply the routed experts' output by this.", least=1e-30
    )
    moe_router_num_groups: int = weights(0, "Divide the experts into this many groups.")
    moe_router_group_topk: int = weights(0, "Choose a token's experts from this many of its best groups.")
    moe_router_group_score_topk: int = weights(
        0, "Score a group by the sum of this many of its best experts. The default is top-k over group top-k."
    )
    moe_router_bias: bool = weights(False, "Add a learned bias to the router's logits.")
    moe_router_enable_expert_bias: bool = weights(False, "Balance the load with a bias on the choice of experts.")


@dataclass(frozen=True)
class MupFlags:
    use_mup: bool = weights(False, "Use muP, under which a narrow model's learning rate suits a wide one.")
    mup_base_hidden_size: int = weights(
        0, "Hidden size of the model that the settings were tuned on. The default is --hidden-size.", below=2**20
    )
    mup_width_mult: float = of_model(
        1.0, "Accepted for Megatron-LM's scripts. It is always the hidden size over the base's.", least=1e-30
    )
    mup_embedding_mult: float = weights(1.0, "Multiply the embedding's output by this.", least=1e-30)
    mup_output_mult: float = weights(
        1.0, "Multiply the logits by this. 1 stands for the base's hidden size over --hidden-size.", least=1e-30
    )
    mup_base_head_dim: float | None = weights(
        None, "Multiply the attention logits by the root of this, so that heads this wide keep their scale.", least=1
    )
    mup_attn_scale_power: float = weights(
        1.0, "Divide the attention logits by the head width to this power. Without muP it is 0.5.", below=4
    )


@dataclass(frozen=True)
class RandomnessFlags:
    seed: int = of_model(1234, "The seed of the initial weights, the data order and dropout.", least=0)
    init_method_std: float = of_model(
        0.02,
        "Standard deviation of the initial weights. For output projections it is divided by sqrt(residual branches).",
    )
    output_init_method_std: float | None = of_model(
        None, "Standard deviation of the output projections' initial weights, in place of the scaled one."
    )
    attention_dropout: float = of_model(0.1, "Dropout on attention weights.", below=1)
    hidden_dropout: float = of_model(0.1, "Dropout on the embedding and on each residual branch.", below=1)


@dataclass(frozen=True)
class Model(
    RandomnessFlags,
    MupFlags,
    ExpertFlags,
    MLPFlags,
    NormFlags,
    PositionFlags,
    MambaFlags,
    DeltaNetFlags,
    HybridFlags,
    LatentAttentionFlags,
    AttentionFlags,
    SizeFlags,
):
    """A dataclass lists the fields of its last base first."""

    @property
    def tied(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def learned_positions(self) -> bool:
        return self.position_embedding_type == "learned_absolute"

    @property
    def rope(self) -> bool:
        return self.position_embedding_type == "rope"

    @property
    def yarn(self) -> bool:
        return self.rope_type == "yarn" and self.rotary_scaling_factor > 1

    @property
    def has_sinks(self) -> bool:
        return self.softmax_type != "vanilla"

    @property
    def width_mult(self) -> float:
        return self.hidden_size / self.mup_base_hidden_size if self.use_mup and self.mup_base_hidden_size else 1.0

    @property
    def mup_in_words(self) -> str:
        """The end of a line about the model."""
        return f", {self.width_mult:g} times muP's base" if self.use_mup else ""

    @property
    def embedding_mult(self) -> float:
        return self.mup_embedding_mult if self.use_mup else 1.0

    @property
    def output_mult(self) -> float:
        return self.mup_output_mult if self.use_mup and self.mup_output_mult != 1 else 1 / (self.width_mult or 1)

    def attention_mult(self, head_width: int) -> float:
        """What muP multiplies the usual 1 / sqrt(head width) by."""
        if not (self.use_mup and head_width):
            return 1.0
        return math.sqrt((self.mup_base_head_dim or 1) / head_width ** (2 * self.mup_attn_scale_power - 1))


MUP_FLAGS = tuple(field.name for field in fields(MupFlags) if field.name != "use_mup")
