"""OLMo 2: norms on the branches' outputs, and on queries and keys across all heads."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama
from megatron_ext.hf.family import Family, Fields, Flags, Name


def read_block(config: Fields) -> Flags:
    flags = fields.read_decoder(config) | fields.read_biases(config)
    return flags | {"norm_placement": "post", "qk_layernorm_across_heads": True}


def read(config: Fields) -> Flags:
    return read_block(config) | fields.read_rope(fields.rope_settings(config))


def write(model: Model) -> Fields:
    return fields.write_decoder(model) | fields.write_rope(model)


NORMS = (
    Name("post_attention_layernorm.", "post_self_attn_layernorm."),
    Name("post_feedforward_layernorm.", "post_mlp_layernorm."),
)
LAYER = (*NORMS, *llama.ATTENTION, *llama.MLP)
FAMILY = Family(
    "olmo2",
    "OLMo 2",
    "Olmo2ForCausalLM",
    read,
    write,
    llama.ENDS,
    LAYER,
    defaults={"rms_norm_eps": 1e-5},
    stores_tied_head=True,
)
