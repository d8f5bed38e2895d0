"""OLMo Hybrid: OLMo 2's layers, with or without RoPE, between gated delta nets that have their norms before them."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, olmo2
from megatron_ext.hf.family import Family, Fields, Flags, Name


def read(config: Fields) -> Flags:
    heads = config["num_attention_heads"]
    usual = {"linear_num_key_heads": heads, "linear_num_value_heads": heads, "linear_conv_kernel_dim": 4}
    config = usual | {name: value for name, value in config.items() if value is not None or name == "rope_theta"}
    config.setdefault("linear_key_head_dim", int(0.75 * config["hidden_size"] / config["linear_num_key_heads"]))
    config.setdefault("linear_value_head_dim", 2 * config["linear_key_head_dim"])
    flags = olmo2.read_block(config) | fields.read_delta_net(config, min(4, config["num_hidden_layers"]))
    rope = {"rope_theta": config.get("rope_theta", 10_000)} | fields.rope_settings(config)
    flags |= {"position_embedding_type": "none"} if rope["rope_theta"] is None else fields.read_rope(rope)
    # transformers gives the output norm this epsilon, whatever the config says.
    flags |= {"linear_norm_placement": "pre", "linear_norm_epsilon": 1e-5}
    return flags | {"linear_allow_neg_eigval": bool(config.get("linear_allow_neg_eigval", True))}


def write(model: Model) -> Fields:
    config = fields.write_decoder(model) | fields.write_delta_net(model)
    if len(set(config["layer_types"])) == 1:  # transformers needs both kinds, so this must read back as another model
        config["layer_types"][0] = fields.FULL if fields.RECURRENT in config["layer_types"] else fields.RECURRENT
    rope = fields.rope_parameters(model) if model.rope else {"rope_type": "default", "rope_theta": None}
    return config | {"rope_parameters": rope, "linear_allow_neg_eigval": model.linear_allow_neg_eigval}


LAYER = (
    *llama.NORMS,
    *olmo2.LAYER,
    *(Name(f"linear_attn.{x}_proj.", "self_attention.in_proj.", x.replace("g", "z")) for x in "qkvabg"),
    *(Name(f"linear_attn.{x}_conv1d.", "self_attention.conv1d.", x) for x in "qkv"),
    Name("linear_attn.", "self_attention."),
    Name("linear_attn.o_norm.", "self_attention.out_norm."),
    Name("linear_attn.o_proj.", "self_attention.out_proj."),
)
FAMILY = Family(
    "olmo_hybrid",
    "OLMo Hybrid",
    "OlmoHybridForCausalLM",
    read,
    write,
    llama.ENDS,
    LAYER,
    stores_tied_head=True,
    synonyms={"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
)
