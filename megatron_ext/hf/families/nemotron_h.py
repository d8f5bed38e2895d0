"""Nemotron-H and Nemotron 3 Nano: layers of one part each, mostly Mamba-2, with no positions and a squared ReLU."""

from dataclasses import replace

from megatron_ext.architecture import describe
from megatron_ext.architecture.mixers.mamba import MAMBA_TAPS
from megatron_ext.config.patterns import ATTENTION, DELTA_NET, DENSE, MAMBA, ROUTED, predictor_letters
from megatron_ext.config.schema import Model
from megatron_ext.hf import fields
from megatron_ext.hf.families import deepseek_v3, llama
from megatron_ext.hf.family import Family, Fields, Flags, Name, Predictors, refuse

_LETTERS = {"mamba": MAMBA, fields.RECURRENT: MAMBA, "attention": ATTENTION, fields.FULL: ATTENTION}
_LETTERS |= {"mlp": DENSE, "moe": ROUTED}
_MAMBA = {"mamba_head_dim": "mamba_head_dim", "n_groups": "mamba_num_groups", "ssm_state_size": "mamba_state_dim"}
_FIXED = {"conv_kernel": MAMBA_TAPS, "mamba_hidden_act": "silu", "use_conv_bias": True}
_FIXED |= dict.fromkeys(("use_bias", "mamba_proj_bias", "mlp_bias", "attention_bias"), False)
# Older names of some fields, which win in transformers.
_OLDER = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_OLDER |= {"mamba_dt_limit": "time_step_limit", "attention_head_dim": "head_dim"}


def _pattern(config: Fields, prefix: str = "") -> str:
    types = config.get(f"{prefix}layers_block_type") or ()
    refuse({f"layers of the type {kind!r}": kind not in _LETTERS for kind in types})
    return "".join(_LETTERS[kind] for kind in types) or config[f"{prefix}hybrid_override_pattern"]


def read(config: Fields) -> Flags:
    config = config | {name: config[older] for older, name in _OLDER.items() if config.get(older) is not None}
    pattern, (least, most) = _pattern(config), config.get("time_step_limit") or (0, None)
    refuse({f"{key} {config.get(key)!r}": config.get(key, value) != value for key, value in _FIXED.items()})
    # Infinity is saved in several ways.
    refuse({"time_step_limit": least or (isinstance(most, int | float) and most < 1e30)})
    refuse({"moe_latent_size": config.get("moe_latent_size")})
    if config.get("num_nextn_predict_layers"):
        ahead = _pattern(config, "mtp_")
        refuse({f"multi-token prediction by the layers {ahead}": ahead != predictor_letters(pattern)})
    flags = fields.read_decoder(
        config | {"num_hidden_layers": len(pattern), "rms_norm_eps": config["layer_norm_epsilon"]}
    )
    flags |= fields.read_activation(config["mlp_hidden_act"], gated=False)
    flags |= {"hybrid_layer_pattern": pattern, "position_embedding_type": "none"}
    if MAMBA in pattern:
        flags |= {ours: config[name] for name, ours in _MAMBA.items()} | {"mamba_num_heads": config["mamba_num_heads"]}
    if ROUTED in pattern:
        refuse({"form without a shared expert": not (shared := config["moe_shared_expert_intermediate_size"])})
        flags |= deepseek_v3.read_routing(config) | fields.read_experts(config, "moe_intermediate_size")
        flags |= {"moe_shared_expert_intermediate_size": shared}
    return flags


def write(model: Model) -> Fields:
    """For what the family lacks, it writes the nearest that it has, which then shows as a difference."""
    pattern = model.hybrid_layer_pattern.replace(DELTA_NET, MAMBA) or MAMBA * model.num_layers
    config = fields.write_decoder(model, "mlp_hidden_act") | _FIXED
    config |= {name: getattr(model, ours) for name, ours in _MAMBA.items()}
    config["mamba_n_groups"] = model.mamba_num_groups  # SGLang reads both names
    config |= {
        "mamba_num_heads": next((part.heads for part in describe(model, 0).recurrent_parts), model.mamba_num_groups)
    }
    config |= {"mlp_hidden_act": fields.write_activation(model, gated=False), "layer_norm_epsilon": model.norm_epsilon}
    config |= {"hybrid_override_pattern": pattern, "mtp_hybrid_override_pattern": predictor_letters(pattern)}
    if ROUTED in pattern:
        config |= deepseek_v3.write_routing(model) | {"n_shared_experts": 1}
        config |= {"moe_shared_expert_intermediate_size": model.moe_shared_expert_intermediate_size or 1}
    return config


ENDS = (
    Name("backbone.embeddings.", "embedding.word_embeddings."),
    Name("backbone.norm_f.", "decoder.final_layernorm."),
    Name("lm_head.", "output_layer."),
)
LAYER = (
    Name("norm.", "input_layernorm."),
    Name("norm.", "pre_mlp_layernorm."),
    *(replace(name, theirs=name.theirs.replace("self_attn", "mixer")) for name in llama.ATTENTION),
    # Their order is the gates, x, B, C and the time steps.
    Name("mixer.in_proj.", "self_attention.in_proj.", "zvkqa"),
    Name("mixer.conv1d.", "self_attention.conv1d.", "vkq"),
    Name("mixer.", "self_attention."),
    Name("mixer.norm.", "self_attention.out_norm."),
    Name("mixer.out_proj.", "self_attention.out_proj."),
    Name("mixer.gate.", "mlp.router."),
    *(
        Name(f"mixer.{theirs}{matrix}_proj.", f"mlp.{ours}linear_fc{number}.")
        for theirs, ours in (("", ""), ("experts.{}.", "experts."), ("shared_experts.", "shared_experts."))
        for number, matrix in enumerate(("up", "down"), 1)
    ),
)
PREDICTORS = Predictors(
    "num_nextn_predict_layers",
    "mtp.layers.0.",
    (
        *(Name(f"mtp.layers.0.{name}.", f"merge.{name}.") for name in ("enorm", "hnorm", "eh_proj")),
        Name("mtp.layers.1.final_layernorm.", "final_layernorm."),
    ),
    feed_forward_prefix="mtp.layers.1.",
)
DEFAULTS: Fields = {"num_key_value_heads": 8, "head_dim": 128, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2"}
DEFAULTS |= {"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
DEFAULTS |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
DEFAULTS |= {"mtp_hybrid_override_pattern": ATTENTION + ROUTED}
FAMILY = Family(
    "nemotron_h",
    "Nemotron-H",
    "NemotronHForCausalLM",
    read,
    write,
    ENDS,
    LAYER,
    layer_prefix="backbone.layers.",
    defaults=DEFAULTS,
    stores_tied_head=True,
    endings=deepseek_v3.FAMILY.endings,
    predictors=PREDICTORS,
    experts_optional=True,
    synonyms={"embedding": "embeddings"},
)
