"""GPT-NeoX and Pythia."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.family import Family, Fields, Flags, Name, refuse


def read(config: Fields) -> Flags:
    refuse({"attention without biases beside an MLP with them": not config.get("attention_bias", True)})
    older = {
        "rope_theta": config.get("rotary_emb_base", 10_000),
        "partial_rotary_factor": config.get("rotary_pct", 0.25),
    }
    flags = fields.read_rope(older | fields.rope_settings(config), may_be_partial=True)
    return (
        flags
        | fields.read_activation(config.get("hidden_act", "gelu"), gated=False)
        | {
            "num_layers": config["num_hidden_layers"],
            "hidden_size": config["hidden_size"],
            "ffn_hidden_size": config["intermediate_size"],
            "num_attention_heads": config["num_attention_heads"],
            "max_position_embeddings": config["max_position_embeddings"],
            "norm_epsilon": config.get("layer_norm_eps", 1e-5),
            "parallel_residual": config.get("use_parallel_residual", True),
            "attention_dropout": config.get("attention_dropout", 0.0),
            "hidden_dropout": config.get("hidden_dropout", 0.0),
        }
    )


def write(model: Model) -> Fields:
    return fields.write_rope(model) | {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "max_position_embeddings": model.max_position_embeddings,
        "hidden_act": fields.write_activation(model, gated=False),
        "layer_norm_eps": model.norm_epsilon,
        "use_parallel_residual": model.parallel_residual,
        "rotary_emb_base": model.rotary_base,
        "rotary_pct": model.rotary_percent,
        "partial_rotary_factor": model.rotary_percent,
        "attention_dropout": model.attention_dropout,
        "hidden_dropout": model.hidden_dropout,
    }


ENDS = (
    Name("gpt_neox.embed_in.", "embedding.word_embeddings."),
    Name("gpt_neox.final_layer_norm.", "decoder.final_layernorm."),
    Name("embed_out.", "output_layer."),
)
LAYER = (
    Name("input_layernorm.", "input_layernorm."),
    # Its rows run head by head, as ours do.
    Name("attention.query_key_value.", "self_attention.linear_qkv."),
    Name("attention.dense.", "self_attention.linear_proj."),
    Name("post_attention_layernorm.", "pre_mlp_layernorm."),
    Name("mlp.dense_h_to_4h.", "mlp.linear_fc1."),
    Name("mlp.dense_4h_to_h.", "mlp.linear_fc2."),
)
FAMILY = Family(
    "gpt_neox",
    "GPT-NeoX",
    "GPTNeoXForCausalLM",
    read,
    write,
    ENDS,
    LAYER,
    layer_prefix="gpt_neox.layers.",
    stores_tied_head=True,
)
