"""OLMo 3: OLMo 2 with windows. Only its other layers scale their RoPE."""

from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, olmo2
from megatron_ext.hf.family import Family, Fields, Flags


def read(config: Fields) -> Flags:
    window = fields.read_window(config, [(layer + 1) % 4 != 0 for layer in range(config["num_hidden_layers"])])
    return olmo2.read_block(config) | fields.read_rope_by_layer_type(config, config["rope_theta"]) | window


def write(model: Model) -> Fields:
    return fields.write_decoder(model) | fields.write_rope_by_layer_type(model) | fields.write_window(model)


DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 500_000, "sliding_window": 4096}
FAMILY = Family(
    "olmo3",
    "OLMo 3",
    "Olmo3ForCausalLM",
    read,
    write,
    llama.ENDS,
    olmo2.LAYER,
    defaults=DEFAULTS,
    stores_tied_head=True,
)
