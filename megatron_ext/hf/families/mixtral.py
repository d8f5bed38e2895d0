"""Mixtral: Mistral with experts in every layer, whose chosen scores sum to one."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, mistral
from megatron_ext.hf.family import Family, Fields, Flags, Name, refuse


def read(config: Fields) -> Flags:
    refuse({"router_jitter_noise (set it to 0 in config.json)": config.get("router_jitter_noise")})
    return mistral.read(config) | fields.read_experts(config, "intermediate_size")


def write(model: Model) -> Fields:
    return mistral.write(model) | fields.write_experts(model, "intermediate_size")


LAYER = (
    *llama.NORMS,
    *llama.ATTENTION,
    Name("block_sparse_moe.gate.", "mlp.router."),
    Name("block_sparse_moe.experts.{}.w1.", "mlp.experts.linear_fc1.", "gate"),
    Name("block_sparse_moe.experts.{}.w3.", "mlp.experts.linear_fc1.", "up"),
    Name("block_sparse_moe.experts.{}.w2.", "mlp.experts.linear_fc2."),
)
DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2}
FAMILY = Family(
    "mixtral", "Mixtral", "MixtralForCausalLM", read, write, llama.ENDS, LAYER, defaults=DEFAULTS, stores_tied_head=True
)
