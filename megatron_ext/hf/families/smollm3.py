"""SmolLM3: Llama with layers that have no RoPE."""

from megatron_ext.architecture import describe
from megatron_ext.config.patterns import write_pattern
from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import llama, qwen2
from megatron_ext.hf.family import Family, Fields, Flags


def read(config: Fields) -> Flags:
    layers, interval = range(config["num_hidden_layers"]), config.get("no_rope_layer_interval", 4)
    # In spite of its name, their list has a 1 for a layer with RoPE.
    rotates = config.get("no_rope_layers") or [(layer + 1) % interval for layer in layers]
    no_rope = [not rotates[layer] for layer in layers]
    window = fields.read_window(config, no_rope) if config.get("use_sliding_window") else {}
    return (
        llama.read(config) | window | {"no_rope_freq": write_pattern("no_rope_freq", no_rope) if any(no_rope) else ""}
    )


def write(model: Model) -> Fields:
    rotates = [int(block.mixer.rope is not None) for block in describe(model, 0).blocks]
    return qwen2.write(model) | fields.write_biases(model) | {"no_rope_layers": rotates}


DEFAULTS = {"rope_theta": 2_000_000, "num_key_value_heads": 4, "tie_word_embeddings": True}
FAMILY = Family("smollm3", "SmolLM3", "SmolLM3ForCausalLM", read, write, llama.ENDS, llama.LAYER, defaults=DEFAULTS)
