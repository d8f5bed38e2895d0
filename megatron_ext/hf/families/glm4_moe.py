"""GLM-4.5: DeepSeek-V3's experts and multi-token prediction, with grouped queries and partial RoPE."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import deepseek_v3, llama
from megatron_ext.hf.family import Family, Fields, Flags


def read(config: Fields) -> Flags:
    flags = fields.read_decoder(config) | fields.read_partial_rope(config) | deepseek_v3.read_experts(config)
    return flags | {"add_qkv_bias": bool(config.get("attention_bias")), "qk_layernorm": bool(config.get("use_qk_norm"))}


def write(model: Model) -> Fields:
    config = fields.write_decoder(model) | fields.write_partial_rope(model) | deepseek_v3.write_experts(model)
    return config | {"attention_bias": model.add_qkv_bias, "use_qk_norm": model.qk_layernorm}


DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "first_k_dense_replace": 1}
DEFAULTS |= {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
FAMILY = Family(
    "glm4_moe",
    "GLM-4.5",
    "Glm4MoeForCausalLM",
    read,
    write,
    llama.ENDS,
    (*llama.LAYER, *deepseek_v3.EXPERTS),
    defaults=DEFAULTS,
    stores_tied_head=True,
    endings=deepseek_v3.FAMILY.endings,
    predictors=deepseek_v3.PREDICTORS,
)
