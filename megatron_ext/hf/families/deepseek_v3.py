"""DeepSeek-V3: latent attention, and after some dense layers, experts with sigmoid scores, a bias and groups."""

from megatron_ext.architecture import describe
from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, qwen3_moe
from megatron_ext.hf.family import Family, Fields, Flags, Name, Predictors, refuse
from megatron_ext.hf.rescaling import LATENT_EPSILON

_WIDTHS = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
}
# transformers has these built in. The other servers read them.
_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def read_routing(config: Fields) -> Flags:
    """The families that took over this router kept its fields."""
    renormalizes = config["num_experts_per_tok"] > 1
    refuse({f"norm_topk_prob {config['norm_topk_prob']} at this top-k": bool(config["norm_topk_prob"]) != renormalizes})
    return {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": config["routed_scaling_factor"],
        "moe_router_num_groups": config["n_group"],
        "moe_router_group_topk": config["topk_group"],
        "moe_router_group_score_topk": 2 if config["topk_group"] != config["n_group"] else None,
    }


def write_routing(model: Model) -> Fields:
    return fields.write_experts(model, "moe_intermediate_size", ("n_routed_experts",)) | {
        "norm_topk_prob": model.moe_router_topk > 1,
        "routed_scaling_factor": float(model.moe_router_topk_scaling_factor or 1),
        "n_group": model.moe_router_num_groups if model.moe_router_group_topk else 1,
        "topk_group": model.moe_router_group_topk or 1,
    }


def read_experts(config: Fields) -> Flags:
    routed = [layer >= config["first_k_dense_replace"] for layer in range(config["num_hidden_layers"])]
    flags = read_routing(config) | fields.read_experts(config, "moe_intermediate_size", routed)
    shared = (config["n_shared_experts"] or 0) * config["moe_intermediate_size"]
    refuse({"form without a shared expert": not shared})
    return flags | {"moe_shared_expert_intermediate_size": shared}


def write_experts(model: Model) -> Fields:
    config = write_routing(model)
    return config | {
        "first_k_dense_replace": min(describe(model, 0).expert_layers, default=model.num_layers),
        "n_shared_experts": max(1, model.moe_shared_expert_intermediate_size // config["moe_intermediate_size"]),
    }


def read(config: Fields) -> Flags:
    refuse(
        {
            "rope_interleave false": not config["rope_interleave"],
            "attention_bias for this family": config.get("attention_bias"),
        }
        | {f"{key} {config.get(key)!r}": config.get(key, value) != value for key, value in _ROUTING.items()}
    )
    flags = fields.read_decoder(config | {"num_key_value_heads": None, "head_dim": None})
    flags |= fields.read_rope(fields.rope_settings(config)) | {ours: config[name] for name, ours in _WIDTHS.items()}
    # transformers gives the latents' norms this epsilon, whatever the config says.
    flags |= {"multi_latent_attention": True, "qk_layernorm": True, "latent_norm_epsilon": LATENT_EPSILON}
    return flags | read_experts(config)


def write(model: Model) -> Fields:
    config = fields.write_decoder(model) | fields.write_rope(model) | write_experts(model) | _ROUTING
    config |= {name: getattr(model, ours) or None for name, ours in _WIDTHS.items()}
    return config | {"head_dim": model.qk_pos_emb_head_dim, "rope_interleave": True}


EXPERTS = (
    *qwen3_moe.EXPERTS,
    Name("mlp.shared_experts.gate_proj.", "mlp.shared_experts.linear_fc1.", "gate"),
    Name("mlp.shared_experts.up_proj.", "mlp.shared_experts.linear_fc1.", "up"),
    Name("mlp.shared_experts.down_proj.", "mlp.shared_experts.linear_fc2."),
)
_PREFIX = "model.layers.{layer}."
PREDICTORS = Predictors(
    "num_nextn_predict_layers",
    _PREFIX,
    (
        *(Name(f"{_PREFIX}{name}.", f"merge.{name}.") for name in ("enorm", "hnorm", "eh_proj")),
        Name(f"{_PREFIX}shared_head.norm.", "final_layernorm."),
    ),
    most=16,
    copies=(Name(f"{_PREFIX}embed_tokens.weight", "embedding"), Name(f"{_PREFIX}shared_head.head.weight", "output")),
)
LAYER = (
    *llama.NORMS,
    *llama.MLP,
    *EXPERTS,
    Name("self_attn.q_proj.", "self_attention.linear_q_proj."),
    Name("self_attn.q_a_proj.", "self_attention.linear_q_down_proj."),
    Name("self_attn.q_a_layernorm.", "self_attention.q_layernorm."),
    Name("self_attn.q_b_proj.", "self_attention.linear_q_up_proj."),
    Name("self_attn.kv_a_proj_with_mqa.", "self_attention.linear_kv_down_proj."),
    Name("self_attn.kv_a_layernorm.", "self_attention.kv_layernorm."),
    Name("self_attn.kv_b_proj.", "self_attention.linear_kv_up_proj."),
    Name("self_attn.o_proj.", "self_attention.linear_proj."),
)
FAMILY = Family(
    "deepseek_v3",
    "DeepSeek-V3",
    "DeepseekV3ForCausalLM",
    read,
    write,
    llama.ENDS,
    LAYER,
    defaults={"rope_interleave": True, "norm_topk_prob": True},
    stores_tied_head=True,
    endings={"expert_bias": "e_score_correction_bias"},
    predictors=PREDICTORS,
)
