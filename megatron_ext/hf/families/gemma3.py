"""Gemma 3's text model: norms around each branch, GeGLU, windows with a RoPE of their own, and two scales."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, olmo2
from megatron_ext.hf.family import Family, Fields, Flags, Multimodal, Name, refuse


def read(config: Fields) -> Flags:
    unread = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    refuse({name: config.get(name) for name in unread})
    period = config.get("sliding_window_pattern", 6)
    flags = fields.read_decoder(config, "hidden_activation") | fields.read_biases(config)
    flags |= fields.read_window(config, [(layer + 1) % period != 0 for layer in range(config["num_hidden_layers"])])
    flags |= fields.read_rope_by_layer_type(config, config["rope_local_base_freq"])
    flags |= {"embedding_scale": config["hidden_size"] ** 0.5, "softmax_scale": config["query_pre_attn_scalar"] ** -0.5}
    return flags | {"norm_placement": "sandwich", "qk_layernorm": True, "apply_layernorm_1p": True}


def write(model: Model) -> Fields:
    config = fields.write_decoder(model, "hidden_activation") | fields.write_window(model)
    config |= fields.write_rope_by_layer_type(model)
    if not config["sliding_window"]:
        config["sliding_window_pattern"] = 1  # llama.cpp does not read layer_types
    return config | {
        "rope_local_base_freq": config["rope_parameters"][fields.WINDOWED]["rope_theta"],
        "sliding_window": config["sliding_window"] or model.max_position_embeddings,
        "query_pre_attn_scalar": max(1, round(model.softmax_scale**-2)) if model.softmax_scale else model.kv_channels,
    }


NORMS = (
    Name("input_layernorm.", "input_layernorm."),
    Name("pre_feedforward_layernorm.", "pre_mlp_layernorm."),
    *olmo2.NORMS,
)
DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
FAMILY = Family(
    "gemma3_text",
    "Gemma 3",
    "Gemma3ForCausalLM",
    read,
    write,
    llama.ENDS,
    (*NORMS, *llama.ATTENTION, *llama.MLP),
    defaults=DEFAULTS,
    stores_gain_minus_one=True,
    needs_whole_heads=True,
    multimodal=Multimodal("gemma3", "Gemma3ForConditionalGeneration", ("", "language_model.")),
)
