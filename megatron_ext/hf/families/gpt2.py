"""GPT-2."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.family import Family, Fields, Flags, Name, refuse


def read(config: Fields) -> Flags:
    refuse(
        {
            "unscaled attention": not config.get("scale_attn_weights", True),
            "attention scaled by the layer's number": config.get("scale_attn_by_inverse_layer_idx"),
            "cross-attention": config.get("add_cross_attention"),
        }
    )
    return fields.read_activation(config.get("activation_function", "gelu_new"), gated=False) | {
        "num_layers": config["n_layer"],
        "hidden_size": config["n_embd"],
        "ffn_hidden_size": config.get("n_inner") or 4 * config["n_embd"],
        "num_attention_heads": config["n_head"],
        "max_position_embeddings": config["n_positions"],
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "attention_dropout": config.get("attn_pdrop", 0.1),
        "hidden_dropout": config.get("resid_pdrop", 0.1),
    }


def write(model: Model) -> Fields:
    return {
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_inner": model.ffn_hidden_size,
        "n_head": model.num_attention_heads,
        "n_positions": model.max_position_embeddings,
        "n_ctx": model.max_position_embeddings,  # for llama.cpp
        "activation_function": fields.write_activation(model, gated=False),
        "layer_norm_epsilon": model.norm_epsilon,
        "attn_pdrop": model.attention_dropout,
        "resid_pdrop": model.hidden_dropout,
        "embd_pdrop": model.hidden_dropout,
    }


ENDS = (
    Name("transformer.wte.", "embedding.word_embeddings."),
    Name("transformer.wpe.", "embedding.position_embeddings."),
    Name("transformer.ln_f.", "decoder.final_layernorm."),
    Name("lm_head.", "output_layer."),
)
LAYER = (
    Name("ln_1.", "input_layernorm."),
    Name("attn.c_attn.", "self_attention.linear_qkv.", "qkv"),
    Name("attn.c_proj.", "self_attention.linear_proj."),
    Name("ln_2.", "pre_mlp_layernorm."),
    Name("mlp.c_fc.", "mlp.linear_fc1."),
    Name("mlp.c_proj.", "mlp.linear_fc2."),
)
FAMILY = Family(
    "gpt2",
    "GPT-2",
    "GPT2LMHeadModel",
    read,
    write,
    ENDS,
    LAYER,
    layer_prefix="transformer.h.",
    defaults={"tie_word_embeddings": True},
    transposed=True,
)
