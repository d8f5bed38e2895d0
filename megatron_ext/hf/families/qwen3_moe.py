"""Qwen3-MoE: Qwen3 with experts in some layers or in all."""

from megatron_ext.architecture import describe
from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama
from megatron_ext.hf.family import Family, Fields, Flags, Name


def read_experts(config: Fields) -> Flags:
    layers, dense = range(config["num_hidden_layers"]), config.get("mlp_only_layers") or ()
    routed = [layer not in dense and (layer + 1) % config["decoder_sparse_step"] == 0 for layer in layers]
    flags = fields.read_experts(config, "moe_intermediate_size", routed)
    return flags | {"moe_router_pre_softmax": not config.get("norm_topk_prob")}


def write_experts(model: Model) -> Fields:
    dense = [layer for layer, block in enumerate(describe(model, 0).blocks) if not block.experts]
    config = fields.write_experts(model, "moe_intermediate_size") | {"decoder_sparse_step": 1, "mlp_only_layers": dense}
    return config | {"norm_topk_prob": not model.moe_router_pre_softmax}


def read(config: Fields) -> Flags:
    flags = fields.read_decoder(config) | fields.read_biases(config) | fields.read_rope(fields.rope_settings(config))
    if config.get("use_sliding_window"):
        flags |= fields.read_window(config, [True] * config["num_hidden_layers"])
    return flags | {"qk_layernorm": True} | read_experts(config)


def write(model: Model) -> Fields:
    window = fields.write_window(model)["sliding_window"]
    config = fields.write_decoder(model) | fields.write_rope(model) | write_experts(model)
    return config | {"use_sliding_window": bool(window), "sliding_window": window}


EXPERTS = (
    Name("mlp.gate.", "mlp.router."),
    Name("mlp.experts.{}.gate_proj.", "mlp.experts.linear_fc1.", "gate"),
    Name("mlp.experts.{}.up_proj.", "mlp.experts.linear_fc1.", "up"),
    Name("mlp.experts.{}.down_proj.", "mlp.experts.linear_fc2."),
)
LAYER = (*llama.LAYER, *EXPERTS)
DEFAULTS = {"num_key_value_heads": 4, "decoder_sparse_step": 1, "num_experts_per_tok": 8}
FAMILY = Family(
    "qwen3_moe",
    "Qwen3-MoE",
    "Qwen3MoeForCausalLM",
    read,
    write,
    llama.ENDS,
    LAYER,
    defaults=DEFAULTS,
    stores_tied_head=True,
)
