"""MiniMax-M2: Mixtral with sigmoid scores and a bias, partial RoPE, and norms on queries and keys across all heads."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, mixtral
from megatron_ext.hf.family import Family, Fields, Flags, Name, refuse

# transformers has these built in. The other servers read them.
_FIXED = {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "qk_norm_type": "per_layer"}


def read(config: Fields) -> Flags:
    refuse({"router_jitter_noise (set it to 0 in config.json)": config.get("router_jitter_noise")})
    refuse({f"{key} {config.get(key)!r}": config.get(key, value) != value for key, value in _FIXED.items()})
    refuse({"form with one expert for each token, whose weight is always 1": config["num_experts_per_tok"] == 1})
    share = {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]} if config.get("rotary_dim") else {}
    flags = fields.read_decoder(config) | fields.read_partial_rope(share | config)
    flags |= fields.read_experts(config, "intermediate_size") | {"qk_layernorm_across_heads": True}
    return flags | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def write(model: Model) -> Fields:
    config = fields.write_decoder(model) | fields.write_partial_rope(model) | _FIXED
    config |= fields.write_experts(model, "intermediate_size")
    config["num_experts_per_tok"] = max(2, model.moe_router_topk)  # so that a top-k of 1 shows as a difference
    return config | {"rotary_dim": int(model.kv_channels * model.rotary_percent)}


FAMILY = Family(
    "minimax_m2",
    "MiniMax-M2",
    "MiniMaxM2ForCausalLM",
    read,
    write,
    llama.ENDS,
    (*mixtral.LAYER, Name("block_sparse_moe.e_score_correction_bias", "mlp.router.expert_bias")),
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6, "num_experts_per_tok": 8},
    stores_tied_head=True,
)
