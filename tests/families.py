"""Small models of each Hugging Face family: as `transformers` makes them from a config, and as our flags give them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import harness
from tests.harness import CLAMPED, GPT, HYBRID, LATENT, LLAMA, SINKS

SIZES = {
    "vocab_size": 203,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
SIZES |= {
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPS = {"num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2, "beta_slow": 0.1}
# Patterns with a period of three are cut by the boundary of every pipeline of four layers.
THIRD_IS_FULL = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"],
}
DENSE = {
    "mistral": ("mistral", GROUPS | {"sliding_window": 5, "head_dim": 8}),
    "smollm3": ("smollm3", GROUPS | {"no_rope_layer_interval": 3}),
    "olmo2": ("olmo2", GROUPS),
    "olmo3": ("olmo3", THIRD_IS_FULL | {"rope_scaling": YARN}),
    "gemma3": (
        "gemma3_text",
        THIRD_IS_FULL
        | {"num_key_value_heads": 1, "head_dim": 8, "query_pre_attn_scalar": 20}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "pythia": ("gpt_neox", {"rotary_pct": 0.5}),
    "sequential-neox": ("gpt_neox", {"rotary_pct": 1.0, "use_parallel_residual": False, "hidden_act": "relu2"}),
    "qwen3-windows": (
        "qwen3",
        GROUPS | {"head_dim": 8, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "llama-yarn": (
        "llama",
        {"rope_scaling": YARN | {"attention_factor": 1.3, "truncate": False}, "hidden_act": "quick_gelu"},
    ),
}
ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
LATENTS = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
DEEPSEEK = ROUTED | LATENTS | {"n_routed_experts": 12, "first_k_dense_replace": 1, "num_key_value_heads": 4}
WITH_EXPERTS = {
    "mixtral": ("mixtral", GROUPS | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen3-moe": (
        "qwen3_moe",
        GROUPS | ROUTED | {"num_experts": 8, "head_dim": 8, "norm_topk_prob": True, "mlp_only_layers": [2]},
    ),
    "olmoe": ("olmoe", GROUPS | {"num_experts": 8, "num_experts_per_tok": 3}),
    "deepseek-v3": (
        "deepseek_v3",
        DEEPSEEK
        | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "rms_norm_eps": 1e-5}
        | {"rope_scaling": YARN | {"mscale": 0.8, "mscale_all_dim": 1.2}},
    ),
    "moonlight": ("deepseek_v3", DEEPSEEK | {"n_group": 1, "topk_group": 1, "q_lora_rank": None, "v_head_dim": 12}),
}
GLM = GROUPS | ROUTED | {"n_routed_experts": 12, "head_dim": 20, "n_group": 3, "topk_group": 2}
WITH_EXPERTS |= {
    "glm-4.5": ("glm4_moe", GLM | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}),
    "minimax-m2": (
        "minimax_m2",
        GROUPS | {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 10, "rotary_dim": 6},
    ),
    # Its limit is low enough to act.
    "gpt-oss": (
        "gpt_oss",
        GROUPS
        | {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 10, "sliding_window": 5, "swiglu_limit": 0.7}
        | {"rope_scaling": YARN | {"truncate": False}},
    ),
}
DELTA_NET = {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
# Where a query is at right angles to the keys, the norm after the scan magnifies rounding by 1 / sqrt(epsilon).
QWEN3_5 = GROUPS | DELTA_NET | {"head_dim": 24, "linear_conv_kernel_dim": 3, "rms_norm_eps": 1e-3}
GATED_SHARED = ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 18}
MAMBA = GROUPS | {"head_dim": 10, "mamba_num_heads": 6, "mamba_head_dim": 5, "n_groups": 3, "ssm_state_size": 7}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5 | GATED_SHARED | {"full_attention_interval": 3}),
    "qwen3-next": ("qwen3_next", QWEN3_5 | GATED_SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "olmo-hybrid": ("olmo_hybrid", GROUPS | DELTA_NET),
    "olmo-hybrid-without-rope": ("olmo_hybrid", {"rope_parameters": {"rope_theta": None}}),
    "nemotron-h": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M-*M"}),
    "nemotron-3": (
        "nemotron_h",
        MAMBA
        | ROUTED
        | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 6, "moe_shared_expert_intermediate_size": 18},
    ),
}


def random_model(kind, fields):
    """Gains of one and biases of zero would hide a mix-up, so they are random too."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **copy.deepcopy(SIZES | fields)))
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or name.endswith("_bias"):
            tensor.add_(torch.randn_like(tensor) * 0.1)
        if name.endswith("A_log"):  # else the state would be forgotten from one token to the next
            tensor.sub_(4)
        if name.endswith("o_norm.weight"):  # OLMo Hybrid fixes that epsilon, so here the gain keeps rounding down
            tensor.mul_(0.1)
    return model


# Each family from our own flags, in a form that every server runs.
PLAIN_GPT = GPT | {"num_layers": 2, "num_attention_heads": 4, "seq_length": 64}
PLAIN = LLAMA | {"num_layers": 2, "num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 12, "seq_length": 64}
NEOX = PLAIN_GPT | {"position_embedding_type": "rope", "rotary_percent": 0.5, "parallel_residual": True}
WINDOW = {"window_size": (4, 0)}
QWEN2, QWEN3 = PLAIN | {"add_qkv_bias": True}, PLAIN | {"qk_layernorm": True, "kv_channels": 16}
SMOLLM3 = PLAIN | {"num_layers": 5, "no_rope_freq": "4"}
OLMO2 = PLAIN | {"norm_placement": "post", "qk_layernorm_across_heads": True}
OLMO3 = OLMO2 | WINDOW | {"num_layers": 5, "window_attn_skip_freq": "4", "rotary_base": 500, "window_rotary_base": 500}
FULL_GEMMA3 = QWEN3 | {"swiglu": None, "activation": "geglu", "gelu_form": "tanh", "norm_placement": "sandwich"}
FULL_GEMMA3 |= {"embedding_scale": 48**0.5}
GEMMA3 = FULL_GEMMA3 | WINDOW | {"num_layers": 7, "window_attn_skip_freq": "6", "window_rotary_base": 100}
ROUTERS = {"num_experts": 8, "moe_ffn_hidden_size": 20, "moe_router_load_balancing_type": ("seq_aux_loss",)}
ROUTERS |= {"moe_aux_loss_coeff": (1e-2,)}
MIXTRAL, QWEN3_MOE = PLAIN | ROUTERS, QWEN3 | ROUTERS
OLMOE = MIXTRAL | {"qk_layernorm_across_heads": True, "num_query_groups": 4, "moe_router_pre_softmax": True}
DEEPSEEK_V3 = MIXTRAL | LATENT | {"num_layers": 3, "moe_layer_freq": "[0,1,1]", "moe_router_score_function": "sigmoid"}
DEEPSEEK_V3 |= {"moe_router_enable_expert_bias": True, "moe_router_bias_update_rate": 3e-2, "moe_router_topk": 3}
DEEPSEEK_V3 |= {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_router_group_score_topk": 2}
DEEPSEEK_V3 |= {"moe_router_topk_scaling_factor": 2.5, "moe_shared_expert_intermediate_size": 40}
GLM_4_5 = DEEPSEEK_V3 | QWEN3 | dict.fromkeys(LATENT.keys() - QWEN3.keys()) | {"num_layers": 3, "rotary_percent": 0.5}
GPT_OSS = MIXTRAL | WINDOW | SINKS | CLAMPED | {"window_attn_skip_freq": 2}
QWEN3_5_MOE = QWEN3_MOE | HYBRID | {"num_layers": 3, "rotary_percent": 0.25}
QWEN3_5_MOE |= {"moe_shared_expert_intermediate_size": 24, "moe_shared_expert_gate": True, "linear_norm_epsilon": None}
QWEN3_5_DENSE = QWEN3_5_MOE | {name: None for name in QWEN3_5_MOE if name.startswith(("moe_", "num_experts"))}
MINIMAX_M2 = MIXTRAL | {"qk_layernorm_across_heads": True, "rotary_percent": 0.5}
MINIMAX_M2 |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
QWEN3_NEXT = QWEN3_5_MOE | {"moe_layer_freq": "[0,1,1]"}
NEMOTRON = GLM_4_5 | harness.MAMBA | {"hybrid_layer_pattern": "ME*", "swiglu": None, "activation": "squared-relu"}
NEMOTRON |= dict.fromkeys(("qk_layernorm", "rotary_percent", "moe_layer_freq")) | {"position_embedding_type": "none"}
LINEAR = {"rotary_seq_len_interpolation_factor": 4}
LLAMA3 = {"use_rope_scaling": True, "rotary_base": 500_000}
STRETCHED = {"rope_type": "yarn", "rotary_scaling_factor": 4, "yarn_original_max_position_embeddings": 16}
TRANSFORMERS_ONLY = ("--for", "transformers")
