"""Qwen3.5's text model: three gated delta nets to each layer of gated attention, and multi-token prediction."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama
from megatron_ext.hf.family import Family, Fields, Flags, Multimodal, Name, Predictors, refuse


def read(config: Fields) -> Flags:
    refuse({"attention without its gate in this family": not config.get("attn_output_gate", True)})
    flags = fields.read_decoder(config) | fields.read_biases(config) | fields.read_partial_rope(config)
    flags |= fields.read_delta_net(config, config.get("full_attention_interval", 4))
    return flags | {"attention_output_gate": True, "qk_layernorm": True, "apply_layernorm_1p": True}


def write(model: Model) -> Fields:
    rope = fields.rope_parameters(model) | {"partial_rotary_factor": model.rotary_percent}
    config = fields.write_decoder(model) | fields.write_delta_net(model)
    # SGLang reads the share only at the config's top level.
    return config | {"rope_parameters": rope, "partial_rotary_factor": model.rotary_percent, "attn_output_gate": True}


# All but the first matrix of the gated delta net, which Qwen3-Next cuts in another way.
SHARED = (
    *llama.NORMS,
    *llama.MLP,
    Name("self_attn.q_proj.", "self_attention.linear_qkv.", "qz", by="head"),
    *llama.ATTENTION[1:],
    Name("linear_attn.conv1d.", "self_attention.conv1d.", "qkv"),
    Name("linear_attn.", "self_attention."),
    Name("linear_attn.norm.", "self_attention.out_norm."),
    Name("linear_attn.out_proj.", "self_attention.out_proj."),
)
LAYER = (*SHARED, *(Name(f"linear_attn.in_proj_{x}.", "self_attention.in_proj.", x) for x in ("qkv", "z", "b", "a")))
PREDICTORS = Predictors(
    "mtp_num_hidden_layers",
    "mtp.layers.0.",
    (
        Name("mtp.pre_fc_norm_embedding.", "merge.enorm."),
        Name("mtp.pre_fc_norm_hidden.", "merge.hnorm."),
        Name("mtp.fc.", "merge.eh_proj."),
        Name("mtp.norm.", "final_layernorm."),
    ),
)
DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
PREFIX = ("model.", "model.language_model.")
FAMILY = Family(
    "qwen3_5_text",
    "Qwen3.5",
    "Qwen3_5ForCausalLM",
    read,
    write,
    llama.ENDS,
    LAYER,
    defaults=DEFAULTS,
    stores_gain_minus_one=True,
    predictors=PREDICTORS,
    multimodal=Multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration", PREFIX),
)
