"""Qwen3-Next: Qwen3.5's parts, with experts in some layers or in all, and other fused matrices."""

from dataclasses import replace

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, qwen3_5, qwen3_5_moe, qwen3_moe
from megatron_ext.hf.family import Family, Fields, Flags, Name


def read(config: Fields) -> Flags:
    return qwen3_5.read(config) | qwen3_moe.read_experts(config) | qwen3_5_moe.read_shared_expert(config)


def write(model: Model) -> Fields:
    config = fields.write_decoder(model) | fields.write_delta_net(model) | qwen3_5_moe.write_shared_expert(model)
    return config | fields.write_partial_rope(model) | qwen3_moe.write_experts(model)


LAYER = (
    *qwen3_5.SHARED,
    *(Name(f"linear_attn.in_proj_{x}.", "self_attention.in_proj.", x, by="group") for x in ("qkvz", "ba")),
    *qwen3_5_moe.EXPERTS,
)
DEFAULTS = {"num_key_value_heads": 2, "decoder_sparse_step": 1, "num_experts_per_tok": 10, "norm_topk_prob": True}
FAMILY = Family(
    "qwen3_next",
    "Qwen3-Next",
    "Qwen3NextForCausalLM",
    read,
    write,
    llama.ENDS,
    LAYER,
    defaults=qwen3_5.DEFAULTS | DEFAULTS,
    stores_gain_minus_one=True,
    stores_tied_head=True,
    predictors=replace(qwen3_5.PREDICTORS, count="num_nextn_predict_layers"),
)
