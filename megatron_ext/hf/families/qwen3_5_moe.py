"""Qwen3.5 with experts in every layer, and a shared one behind a gate."""

from dataclasses import replace

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import qwen3_5, qwen3_moe
from megatron_ext.hf.family import Fields, Flags, Multimodal, Name, refuse


def read_shared_expert(config: Fields) -> Flags:
    refuse({"form without a shared expert": not (width := config["shared_expert_intermediate_size"])})
    return {"moe_shared_expert_intermediate_size": width, "moe_shared_expert_gate": True}


def write_shared_expert(model: Model) -> Fields:
    return {"shared_expert_intermediate_size": model.moe_shared_expert_intermediate_size or 1}


def read(config: Fields) -> Flags:
    flags = qwen3_5.read(config | {"intermediate_size": config["moe_intermediate_size"]})
    return flags | fields.read_experts(config, "moe_intermediate_size") | read_shared_expert(config)


def write(model: Model) -> Fields:
    config = qwen3_5.write(model) | fields.write_experts(model, "moe_intermediate_size", ("num_experts",))
    del config["intermediate_size"]  # it has no dense layer
    return config | write_shared_expert(model)


EXPERTS = (
    *qwen3_moe.EXPERTS,
    Name("mlp.shared_expert.gate_proj.", "mlp.shared_experts.linear_fc1.", "gate"),
    Name("mlp.shared_expert.up_proj.", "mlp.shared_experts.linear_fc1.", "up"),
    Name("mlp.shared_expert.down_proj.", "mlp.shared_experts.linear_fc2."),
    Name("mlp.shared_expert_gate.weight", "mlp.shared_gate"),
)
FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    title="Qwen3.5-MoE",
    class_name="Qwen3_5MoeForCausalLM",
    read=read,
    write=write,
    layer=(*qwen3_5.LAYER, *EXPERTS),
    defaults=qwen3_5.DEFAULTS | {"num_key_value_heads": 2, "num_experts_per_tok": 8},
    multimodal=Multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", qwen3_5.PREFIX),
)
