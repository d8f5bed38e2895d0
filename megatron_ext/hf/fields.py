"""Fields of a config.json that most families share, in both directions."""

import math
from collections.abc import Sequence

from megatron_ext.architecture import describe
from megatron_ext.architecture.feed_forward.activations import activation_of, flags_for
from megatron_ext.architecture.rope import Rope, rope_of, yarn_gain
from megatron_ext.config.patterns import write_pattern
from megatron_ext.config.schema import Model
from megatron_ext.hf.family import Fields, Flags, refuse

# megatron-core fixes all of Llama 3.1's scaling but its factor.
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
WINDOWED, FULL, RECURRENT = "sliding_attention", "full_attention", "linear_attention"
# These have our flags' names.
_DELTA_NET = tuple(
    f"linear_{name}"
    for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
)


def read_activation(name: object, gated: bool) -> Flags:
    flags = flags_for(name, gated)
    refuse({f"activation {name!r}": flags is None})
    return dict(flags or {})


def write_activation(model: Model, gated: bool) -> str:
    """For one that the family cannot have, its usual one, which then shows as a difference."""
    activation = activation_of(model)
    if activation.gated == gated and activation.hugging_face:
        return activation.hugging_face[0]
    return "silu" if gated else "gelu"


def read_decoder(config: Fields, activation_field: str = "hidden_act") -> Flags:
    """A model in Llama's manner, without biases and without its RoPE."""
    heads = config["num_attention_heads"]
    groups = config.get("num_key_value_heads") or heads
    return read_activation(config.get(activation_field, "silu"), gated=True) | {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": heads,
        "group_query_attention": groups != heads,
        "num_query_groups": groups,
        "kv_channels": config.get("head_dim"),
        "max_position_embeddings": config["max_position_embeddings"],
        "normalization": "RMSNorm",
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        "disable_bias_linear": True,
        "attention_dropout": config.get("attention_dropout", 0.0),
        "hidden_dropout": 0.0,
    }


def write_decoder(model: Model, activation_field: str = "hidden_act") -> Fields:
    return {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.num_query_groups,
        "head_dim": model.kv_channels,
        "max_position_embeddings": model.max_position_embeddings,
        activation_field: write_activation(model, gated=True),
        "rms_norm_eps": model.norm_epsilon,
        "attention_dropout": model.attention_dropout,
    }


def read_biases(config: Fields, mlp_may_have: bool = False) -> Flags:
    biased = bool(config.get("attention_bias"))
    refuse({"attention_bias that differs from mlp_bias": biased != bool(mlp_may_have and config.get("mlp_bias"))})
    return {"disable_bias_linear": not biased}


def write_biases(model: Model) -> Fields:
    return dict.fromkeys(("attention_bias", "mlp_bias"), not model.disable_bias_linear)


def rope_settings(config: Fields) -> Fields:
    """transformers 4 has the base beside the scaling, and transformers 5 has it within."""
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    outer["original_max_position_embeddings"] = config["max_position_embeddings"]
    return outer | (config.get("rope_scaling") or config.get("rope_parameters") or {})


def read_rope(settings: Fields, may_be_partial: bool = False) -> Flags:
    kind, share = settings.get("rope_type", settings.get("type", "default")), settings.get("partial_rotary_factor", 1)
    flags = {
        "position_embedding_type": "rope",
        "rotary_base": settings.get("rope_theta", 10_000),
        "rotary_percent": share,
    }
    refuse({"partial_rotary_factor for this family": share != 1 and not may_be_partial})
    if kind == "linear":
        return flags | {"rotary_seq_len_interpolation_factor": settings["factor"]}
    if kind == "llama3" and all(settings.get(key) == value for key, value in _LLAMA3_ROPE.items()):
        return flags | {"use_rope_scaling": True, "rope_scaling_factor": settings["factor"]}
    if kind == "yarn" and (settings.get("factor") or 0) > 1:
        return flags | _read_yarn(settings)
    refuse({f"RoPE scaling {kind!r} with these settings": kind != "default"})
    return flags


def _read_yarn(settings: Fields) -> Flags:
    factor, all_dim = settings["factor"], settings.get("mscale_all_dim") or 0
    flags = {
        "rope_type": "yarn",
        "rotary_scaling_factor": factor,
        "yarn_original_max_position_embeddings": settings["original_max_position_embeddings"],
        "yarn_beta_fast": settings.get("beta_fast") or 32,
        "yarn_beta_slow": settings.get("beta_slow") or 1,
        "no_yarn_correction_range_round_to_int": not settings.get("truncate", True),
        "mscale_all_dim": all_dim,
    }
    gain = settings.get("attention_factor")
    if gain is None and all_dim and settings.get("mscale"):
        return flags | {"mscale": settings["mscale"]}
    gain = yarn_gain(factor, 1) if gain is None else gain
    return flags | {"mscale": round((gain * yarn_gain(factor, all_dim) - 1) / (0.1 * math.log(factor)), 9)}


def _scaling(rope: Rope, model: Model) -> Fields | None:
    if rope.linear_factor:
        return {"rope_type": "linear", "factor": rope.linear_factor}
    if rope.llama3_factor:
        return {"rope_type": "llama3", "factor": rope.llama3_factor, **_LLAMA3_ROPE}
    if not (yarn := rope.yarn):
        return None
    fields = {"rope_type": "yarn", "factor": yarn.factor, "original_max_position_embeddings": yarn.original_length}
    fields |= {"beta_fast": yarn.beta_fast, "beta_slow": yarn.beta_slow}
    if (model.mscale, model.mscale_all_dim) != (1, 0):
        # SGLang reads only these two, and transformers reads them only if neither is zero.
        fields |= {"mscale": model.mscale, "mscale_all_dim": model.mscale_all_dim}
        # Beside DeepSeek's two, an attention_factor of 1 would make vLLM drop the factor on the logits.
        fields |= {} if model.mscale and model.mscale_all_dim else {"attention_factor": yarn.gain}
    return fields | ({} if yarn.rounds_bounds else {"truncate": False})


def write_rope(model: Model) -> Fields:
    """In the spelling that transformers 4 and 5 both read."""
    rope = rope_of(model, model.kv_channels, windowed=False)
    return {"rope_theta": float(rope.base), "rope_scaling": _scaling(rope, model)}


def read_partial_rope(config: Fields) -> Flags:
    return read_rope(rope_settings(config), may_be_partial=True)


def write_partial_rope(model: Model) -> Fields:
    return write_rope(model) | {"partial_rotary_factor": model.rotary_percent}


def rope_parameters(model: Model) -> Fields:
    """transformers 5's spelling."""
    fields = write_rope(model)
    return {"rope_type": "default"} | (fields["rope_scaling"] or {}) | {"rope_theta": fields["rope_theta"]}


def read_rope_by_layer_type(config: Fields, windowed_base: float) -> Flags:
    """For a family whose windowed layers have a RoPE of their own, which is never scaled."""
    by_type = config.get("rope_parameters") or {}
    full = rope_settings(config | {"rope_parameters": by_type.get(FULL)})
    windowed = by_type.get(WINDOWED) or {}
    refuse({"RoPE scaling on windowed layers": windowed.get("rope_type", "default") != "default"})
    return read_rope(full) | {"window_rotary_base": windowed.get("rope_theta", windowed_base)}


def write_rope_by_layer_type(model: Model) -> Fields:
    windowed = {"rope_type": "default", "rope_theta": float(model.window_rotary_base or model.rotary_base)}
    return write_rope(model) | {"rope_parameters": {FULL: rope_parameters(model), WINDOWED: windowed}}


def read_window(config: Fields, usual_layers: Sequence[bool]) -> Flags:
    """`usual_layers` says which layers have the window where `layer_types` does not."""
    types = config.get("layer_types")
    refuse({f"layers of the type {kind!r}": kind not in (WINDOWED, FULL) for kind in types or ()})
    windowed = [kind == WINDOWED for kind in types] if types else list(usual_layers)
    if not config.get("sliding_window") or not any(windowed):
        return {}
    # Theirs counts the token itself.
    flags: Flags = {"window_size": (config["sliding_window"] - 1, 0)}
    return (
        flags if all(windowed) else flags | {"window_attn_skip_freq": write_pattern("window_attn_skip_freq", windowed)}
    )


def write_window(model: Model) -> Fields:
    types = [FULL if block.mixer.window is None else WINDOWED for block in describe(model, 0).blocks]
    return {"sliding_window": model.window_size[0] + 1 if WINDOWED in types else None, "layer_types": types}


def read_delta_net(config: Fields, period: int) -> Flags:
    """Where `layer_types` does not say, every `period`th layer attends."""
    layers = range(config["num_hidden_layers"])
    types = config.get("layer_types") or [RECURRENT if (layer + 1) % period else FULL for layer in layers]
    refuse({f"layers of the type {kind!r}": kind not in (RECURRENT, FULL) for kind in types})
    refuse(
        {"gated delta net with another activation than SiLU": config.get("hidden_act", "silu") not in ("silu", "swish")}
    )
    pattern = write_pattern("linear_attention_freq", [kind == RECURRENT for kind in types])
    flags = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": pattern}
    return flags | {name: config[name] for name in _DELTA_NET}


def write_delta_net(model: Model) -> Fields:
    """The convolution shares `hidden_act` with the MLP."""
    recurs = [bool(block.recurrent) for block in describe(model, 0).blocks]
    config = {name: getattr(model, name) for name in _DELTA_NET} | {"hidden_act": "silu"}
    if (pattern := write_pattern("linear_attention_freq", recurs)).isdigit():  # SGLang and llama.cpp read only this
        config["full_attention_interval"] = int(pattern)
    return config | {"layer_types": [RECURRENT if one else FULL for one in recurs]}


def read_experts(config: Fields, width_field: str, routed_layers: Sequence[bool] = ()) -> Flags:
    """The number of experts has three names, by family and by the release of transformers."""
    count = config.get("n_routed_experts") or config.get("num_local_experts") or config["num_experts"]
    flags = {"num_experts": count, "moe_router_topk": config["num_experts_per_tok"]}
    if not all(routed_layers):
        flags["moe_layer_freq"] = write_pattern("moe_layer_freq", list(routed_layers))
    return flags | {"moe_ffn_hidden_size": config[width_field]}


def write_experts(
    model: Model, width_field: str, names: Sequence[str] = ("num_experts", "num_local_experts")
) -> Fields:
    config = {
        "num_experts_per_tok": model.moe_router_topk,
        width_field: model.moe_ffn_hidden_size or model.ffn_hidden_size,
    }
    return config | dict.fromkeys(names, model.num_experts)
