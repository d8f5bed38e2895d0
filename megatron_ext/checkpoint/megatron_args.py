"""The model's flags in a checkpoint of Megatron-LM, from the arguments that it stores. No torch import."""

import io
import math
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from megatron_ext.architecture.rope import yarn_gain
from megatron_ext.checkpoint import pickles
from megatron_ext.checkpoint.folder import INDEX
from megatron_ext.common.objects import StoreError
from megatron_ext.common.places import Place, read_range, reading
from megatron_ext.config import schema
from megatron_ext.config.flag import spell
from megatron_ext.config.neutral import asks_for_nothing
from megatron_ext.config.parse import parse, to_argv
from megatron_ext.config.schema import FLAGS, YARN_FLAGS

_MOST_BYTES = 2**26
# Arguments that are stored under another name than their flag's.
_RENAMED = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "wide_residual_num_streams": "wide_residual",
}
_ALSO_TAKEN = ("group_query_attention", "seq_length", "attention_dropout", "hidden_dropout")
# Arguments that make another model of the same tensors, or that add tensors, and that we have no flag for.
_NOT_BUILT = """
    rotary_interleaved qk_l2_norm apply_residual_connection_post_layernorm enable_mhc_connections
    moe_latent_size moe_apply_probs_on_input moe_expert_capacity_factor moe_expert_rank_capacity_factor
    moe_router_topk_limited_devices moe_router_force_biased moe_mlp_glu_interleave_size
    moe_shared_expert_glu_interleave_size spec retro_add_retriever
    attn_logit_softcapping activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear wide_residual
    moe_shortcut_connection moe_num_hash_layers
    heterogeneous_layers_config_path heterogeneous_layers_config_encoded_json
"""
# We have these, but lay their tensors out in another way.
_OTHER_TENSORS = "experimental_attention_variant mtp_num_layers"
_CONVERT = "convert this one to Hugging Face's format and run `megatron-ext import-hf`"
_OF_HYBRID_MODELS = """
    hybrid_layer_pattern hybrid_override_pattern hybrid_attention_ratio hybrid_mlp_ratio is_hybrid_model
"""
HYBRID_MODEL = (
    "holds megatron-core's HybridModel or MambaModel, whose tensors lie otherwise than ours; "
    f"give a checkpoint of its GPTModel, or {_CONVERT}"
)
_OTHER_ROUTERS = ("sinkhorn", "quantile_balancing")
# What its latent attention never reads, since it makes a RoPE of its own.
_NOT_FOR_LATENTS = ("use_rope_scaling", "rotary_seq_len_interpolation_factor", "no_rope_freq")
# Up to 0.19 it trains with this factor whatever it is given. The argument below came with 0.20.
_OLD_ROPE_FACTOR = 8
_SINCE_0_20 = "save_tokenizer_assets"


def read(checkpoint: Place) -> dict[str, Any] | None:
    """The arguments by name, or None if the checkpoint has none that can be read."""
    try:
        if (checkpoint / "common.pt").exists():
            with reading(checkpoint / "common.pt") as file:
                common = _unpickled(file)
        else:
            (common,) = _unpickled(_common_state(checkpoint))
        args = dict(vars(common["args"]))
        if args.get("num_experts") and args.get("add_bias_linear"):  # only in later releases does a router have one
            args["moe_router_bias"] = any(key.fqn.endswith(".router.bias") for key in _places(checkpoint))
        return args
    except StoreError:
        raise
    except Exception:  # a damaged pickle can raise anything
        return None


def _places(checkpoint: Place) -> dict[Any, Any]:
    return pickles.loads((checkpoint / INDEX).read_bytes(), {}).storage_data  # type: ignore[no-any-return]


def _common_state(checkpoint: Place) -> io.BytesIO:
    """From 0.19 on, what `common.pt` held lies among the tensors, in a list of one."""
    (place,) = (place for key, place in _places(checkpoint).items() if key.fqn == "common_state/shard_0_1")
    file = checkpoint / Path(place.relative_path).name
    return io.BytesIO(read_range(file, place.offset, min(place.length, _MOST_BYTES)))


def _unpickled(saved: IO[bytes]) -> Any:
    """What `torch.save` wrote, without its tensors."""
    with zipfile.ZipFile(saved) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            return pickles.loads(file.read(_MOST_BYTES), {"collections": "OrderedDict"})


def _by_flag(args: Mapping[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(name, name): value for name, value in args.items() if value is not None}


def _maybe_unapplied(args: Mapping[str, Any]) -> list[str]:
    """The fused SwiGLU of some releases has no clamp, and none has an offset."""
    is_fused = args.get("swiglu") and args.get("bias_swiglu_fusion", True)
    return [name for name in ("activation_func_clamp_value", "glu_linear_offset") if is_fused and args.get(name)]


def model_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    """Those of our flags that the arguments settle."""
    has_rope_type = "rope_type" in args
    args = _by_flag(args)
    names = [name for name in schema.names_in(schema.Model) if FLAGS[name].defines_weights or name in _ALSO_TAKEN]
    flags = {name: args[name] for name in names if name in args}
    if _SINCE_0_20 not in args:
        flags.pop("rope_scaling_factor", None)
    for name in _maybe_unapplied(args):
        flags.pop(name, None)
    if "add_bias_linear" in args:
        flags["disable_bias_linear"] = not args["add_bias_linear"]
        fused = args["add_bias_linear"] and args.get("bias_gelu_fusion", True)
        flags["gelu_form"] = "tanh" if fused or args.get("use_te_activation_func") else "exact"
    flags |= {name: str(flags[name]) for name in flags if FLAGS[name].pattern}
    for name in ("squared_relu", "quick_geglu"):
        flags |= {"activation": name.replace("_", "-")} if args.get(name) else {}
    if args.get("use_rotary_position_embeddings"):
        flags["position_embedding_type"] = "rope"
    if not flags.get("group_query_attention"):
        flags.pop("num_query_groups", None)
    if flags.get("add_qkv_bias") is False:
        del flags["add_qkv_bias"]  # there too, biases everywhere include this one
    return _with_its_rope(flags, args, has_rope_type)


def _with_its_rope(flags: dict[str, Any], args: Mapping[str, Any], has_rope_type: bool) -> dict[str, Any]:
    """It stores YaRN's arguments whether it reads them or not."""
    if args.get("yarn_correction_range_round_to_int") is False:
        flags["no_yarn_correction_range_round_to_int"] = True
    if not flags.get("multi_latent_attention"):
        unread = () if flags.get("position_embedding_type") == "yarn" else ("rope_type", *YARN_FLAGS)
        return {name: value for name, value in flags.items() if name not in unread}
    flags = {name: value for name, value in flags.items() if name not in _NOT_FOR_LATENTS and "yarn" not in name}
    flags["rotary_scaling_factor"] = factor = max(1, flags.get("rotary_scaling_factor", 1))
    if "original_max_position_embeddings" in args:
        flags["yarn_original_max_position_embeddings"] = args["original_max_position_embeddings"]
    # Up to 0.13, which has no --rope-type, YaRN stretches the longest length, and --mscale scales the logits.
    if factor > 1 and not has_rope_type:
        width = flags.get("qk_head_dim", 128) + flags.get("qk_pos_emb_head_dim", 64)
        flags["yarn_original_max_position_embeddings"] = flags.get("max_position_embeddings")
        flags["softmax_scale"] = yarn_gain(factor, flags.get("mscale", 1)) ** 2 / math.sqrt(width)
    return flags


def parsed_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    parsed = parse(to_argv(model_flags(args)))
    return parsed.values | {name: FLAGS[name].default for name in parsed.turned_off}


def _asked_for(args: Mapping[str, Any], names: str) -> list[str]:
    """Those of the names, spelled as flags, whose stored values turn a feature on."""
    stored = _by_flag(args)
    commands = (to_argv({name: stored[name]}) for name in names.split() if stored.get(name))
    return [flag for flag, *words in commands if not asks_for_nothing(flag.removeprefix("--"), words)]


def doubts(args: Mapping[str, Any], given: Collection[str]) -> Iterator[str]:
    """What the arguments ask for that `model_flags` cannot give."""
    if _asked_for(args, _OF_HYBRID_MODELS):
        yield HYBRID_MODEL
        return
    if other := _asked_for(args, _OTHER_TENSORS):
        yield f"was trained with {' '.join(other)}, whose tensors lie otherwise than ours; {_CONVERT}"
        return
    lacking = _asked_for(args, _NOT_BUILT)
    balancing = str(args.get("moe_router_load_balancing_type")) if args.get("num_experts") else ""
    lacking += [f"--moe-router-load-balancing-type {kind}" for kind in _OTHER_ROUTERS if kind in balancing]
    if args.get("multi_latent_attention") and args.get("rope_type") == "rope" and args.get("rotary_percent", 1) < 1:
        lacking.append("--rotary-percent in latent attention")
    if lacking:
        yield f"was trained with {' '.join(lacking)}, which is not built here, so it would be another model"
    yield from (f"has arguments that do not apply: {problem}" for problem in parse(to_argv(model_flags(args))).problems)
    for flag in (spell(name) for name in _maybe_unapplied(args) if name not in given):
        yield f"names a {flag}, which Megatron-LM's fused SwiGLU may pass over; give the one that it applied, or 0"
    if args.get("use_mup") and args.get("multi_latent_attention") and "softmax_scale" not in given:
        yield (
            "has latent attention under --use-mup, whose logits Megatron-LM scales by --kv-channels and not by the "
            "width of its heads; give --softmax-scale with the factor that it applied"
        )
    factor = args.get("rope_scaling_factor", _OLD_ROPE_FACTOR)
    is_unsure = args.get("use_rope_scaling") and factor != _OLD_ROPE_FACTOR and _SINCE_0_20 not in args
    if is_unsure and "rope_scaling_factor" not in given:
        yield (
            f"names a RoPE scaling factor of {factor}, but Megatron-LM up to 0.19 trains with {_OLD_ROPE_FACTOR} "
            "whatever it is given; give --rope-scaling-factor with the one that it had"
        )
