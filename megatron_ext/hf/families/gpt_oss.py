"""gpt-oss: attention sinks, alternating windows, biases everywhere, and experts with a clamped gated activation."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama
from megatron_ext.hf.family import Family, Fields, Flags, Name, refuse

# The slope inside its gate's sigmoid, which makes that the quick GELU.
_ALPHA = 1.702
# What transformers takes where a config.json names no scaling.
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def read(config: Fields) -> Flags:
    refuse({"attention without biases beside experts with them": not config["attention_bias"]})
    refuse({f"swiglu_alpha {config['swiglu_alpha']}": config["swiglu_alpha"] != _ALPHA})
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or _YARN
    flags = fields.read_decoder(config | {"hidden_act": "quick_gelu"}) | fields.read_experts(
        config, "intermediate_size"
    )
    flags |= fields.read_rope(fields.rope_settings(config | {"rope_scaling": scaling}))
    flags |= fields.read_window(config, [layer % 2 == 0 for layer in range(config["num_hidden_layers"])])
    flags |= {"activation_func_clamp_value": config["swiglu_limit"], "glu_linear_offset": 1.0}
    return flags | {"softmax_type": "learnable", "disable_bias_linear": False, "moe_router_bias": True}


def write(model: Model) -> Fields:
    config = fields.write_decoder(model) | fields.write_rope(model) | fields.write_window(model)
    config |= fields.write_experts(model, "intermediate_size", ("num_local_experts",))
    return config | {
        "rope_scaling": config["rope_scaling"] or {"rope_type": "default"},
        "sliding_window": config["sliding_window"] or model.max_position_embeddings,
        "hidden_act": "silu",
        "attention_bias": True,
        "swiglu_limit": model.activation_func_clamp_value or DEFAULTS["swiglu_limit"],
    }


LAYER = (
    *llama.NORMS,
    *llama.ATTENTION,
    Name("self_attn.sinks", "self_attention.sinks"),
    Name("mlp.router.", "mlp.router."),
    Name("mlp.experts.gate_up_proj", "mlp.experts.linear_fc1.weight", "alternating"),
    Name("mlp.experts.gate_up_proj_bias", "mlp.experts.linear_fc1.bias", "alternating"),
    Name("mlp.experts.down_proj", "mlp.experts.linear_fc2.weight"),
    Name("mlp.experts.down_proj_bias", "mlp.experts.linear_fc2.bias"),
)
DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "sliding_window": 128,
}
DEFAULTS |= {"attention_bias": True, "swiglu_alpha": _ALPHA, "swiglu_limit": 7.0, "num_experts_per_tok": 4}
FAMILY = Family(
    "gpt_oss", "gpt-oss", "GptOssForCausalLM", read, write, llama.ENDS, LAYER, defaults=DEFAULTS, stores_tied_head=True
)
