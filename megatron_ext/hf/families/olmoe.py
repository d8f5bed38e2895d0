"""OLMoE: experts in every layer, and norms on queries and keys across all heads."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, qwen3_moe
from megatron_ext.hf.family import Family, Fields, Flags, refuse


def read(config: Fields) -> Flags:
    refuse({"clip_qkv": config.get("clip_qkv")})
    flags = fields.read_decoder(config) | fields.read_biases(config) | fields.read_rope(fields.rope_settings(config))
    # Its norms take a head to be the hidden size over the heads.
    flags |= {"qk_layernorm_across_heads": True, "kv_channels": None}
    flags |= {"moe_router_pre_softmax": not config.get("norm_topk_prob")}
    return flags | fields.read_experts(config, "intermediate_size")


def write(model: Model) -> Fields:
    config = fields.write_decoder(model) | fields.write_rope(model) | fields.write_experts(model, "intermediate_size")
    return config | {"norm_topk_prob": not model.moe_router_pre_softmax}


DEFAULTS = {"rms_norm_eps": 1e-5, "num_experts_per_tok": 8}
FAMILY = Family(
    "olmoe",
    "OLMoE",
    "OlmoeForCausalLM",
    read,
    write,
    llama.ENDS,
    qwen3_moe.LAYER,
    defaults=DEFAULTS,
    needs_whole_heads=True,
    stores_tied_head=True,
)
