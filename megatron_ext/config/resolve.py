"""From the flags that were given to a whole `Config`: the defaults that depend on other flags."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.config.batch_flags import Point
from megatron_ext.config.patterns import predictor_letters
from megatron_ext.config.plugins import Plugins
from megatron_ext.config.schema import FLAGS, SECTIONS, Config, names_in

# That of the Switch Transformer.
_BALANCE_WEIGHT = 0.01
_DEFAULTS = {name: flag.default for name, flag in FLAGS.items()}
_NAMES = {name: names_in(section) for name, section in SECTIONS.items()}


def resolve(given: Mapping[str, Any], world_size: int = 1, vocab: int = 0) -> Config:
    """Never fails: `validation` reports what is missing or does not fit."""
    values = _DEFAULTS | dict(given)
    _resolve_model(values)
    _resolve_hybrid(values)
    _resolve_layout(values, world_size)
    _resolve_memory(values, "zero_stage" in given)
    _resolve_run(values)
    sections = {name: _section(name, values) for name in SECTIONS}
    plugins = Plugins(tuple(values["plugin"]))
    own = tuple((name, given.get(name, flag.default)) for name, flag in plugins.flags().items())
    config = Config(**sections, world_size=world_size, vocab=vocab, plugins=replace(plugins, values=own))
    return config.counted_from(Point(), Point()) if values["train_tokens"] else config


def _section(name: str, values: Mapping[str, Any]) -> Any:
    return SECTIONS[name](**{key: values[key] for key in _NAMES[name]})


def _resolve_model(v: dict[str, Any]) -> None:
    hidden, heads = v["hidden_size"], v["num_attention_heads"]
    # Where two flags can say the same thing, the older one does.
    if v["activation"] == "swiglu" or (v["activation"] == "gelu" and not v["swiglu"]):
        v["swiglu"], v["activation"] = v["activation"] == "swiglu", ""
    if v["position_embedding_type"] == "yarn":
        v["position_embedding_type"], v["rope_type"] = "rope", "yarn"
    if v["multi_latent_attention"]:  # as in Megatron-LM, where it has a RoPE of its own
        v["rope_type"] = v["rope_type"] or ("yarn" if v["rotary_scaling_factor"] > 1 else "")
        v["position_embedding_type"] = v["position_embedding_type"].replace("none", "rope")
    v["qk_layernorm"] = v["qk_layernorm"] or v["qk_layernorm_across_heads"]
    for name in ("window_size", "moe_router_load_balancing_type", "moe_aux_loss_coeff", "cp_comm_type"):
        v[name] = tuple(v[name])
    v["ffn_hidden_size"] = v["ffn_hidden_size"] or (8 * hidden // 3 // 64 * 64 if v["swiglu"] else 4 * hidden)
    v["kv_channels"] = v["kv_channels"] or hidden // max(heads, 1)
    v["num_query_groups"] = (v["num_query_groups"] or 1) if v["group_query_attention"] else heads
    v["max_position_embeddings"] = v["max_position_embeddings"] or v["seq_length"]
    v["gelu_form"] = v["gelu_form"] or ("exact" if v["disable_bias_linear"] else "tanh")
    v["add_qkv_bias"] = v["add_qkv_bias"] or not v["disable_bias_linear"]


def _resolve_hybrid(v: dict[str, Any]) -> None:
    v["experimental_attention_variant"] = v["experimental_attention_variant"].replace("gdn", "gated_delta_net")
    # Megatron-LM lists the layers for multi-token prediction too, each after a slash.
    layers, *predictors = v["hybrid_layer_pattern"].split("/")
    if set(predictors) == {predictor_letters(layers)} and v["mtp_num_layers"] in (0, len(predictors)):
        v["hybrid_layer_pattern"], v["mtp_num_layers"] = layers, len(predictors)


def _resolve_layout(v: dict[str, Any], world_size: int) -> None:
    parallel = _section("parallel", v)
    tp, pp = parallel.tp, parallel.pp
    v["global_batch_size"] = v["global_batch_size"] or v["micro_batch_size"] * parallel.grid(world_size).dp
    v["sequence_parallel"] = v["sequence_parallel"] and tp > 1
    if pp == 1:
        # A config written for a pipeline must also run on one process.
        for name in PIPELINE_FLAGS:
            v[name] = _DEFAULTS[name]
    elif chunk := v["num_layers_per_virtual_pipeline_stage"]:
        v["num_virtual_stages_per_pipeline_rank"] = max(1, parallel.slots(v["num_layers"]) // (pp * chunk))


def _resolve_run(v: dict[str, Any]) -> None:
    if v["save_retain_interval"]:  # as in Megatron-LM
        v["keep_checkpoints"] = v["keep_checkpoints"] or 1
    if v["full_validation"]:  # as in Megatron-LM, it wins over --eval-iters 0
        v["eval_iters"] = v["eval_iters"] or 1
    if v["sft"] or v["pack_documents"]:
        v["reset_attention_mask"] = v["reset_position_ids"] = True
    v["grad_reduce_in_bf16"] = v["grad_reduce_in_bf16"] and v["bf16"]
    v["eval_samples"] = v["eval_samples"] or v["eval_iters"] * v["global_batch_size"]
    # With no balancing at all, a few experts soon take every token.
    is_balanced = v["moe_router_enable_expert_bias"] or v["moe_router_force_load_balancing"]
    weight = _BALANCE_WEIGHT if v["num_experts"] and not is_balanced else 0.0
    v["moe_aux_loss_coeff"] = v["moe_aux_loss_coeff"] or (weight,) * len(v["moe_router_load_balancing_type"])


def _resolve_memory(v: dict[str, Any], stage_given: bool) -> None:
    if not stage_given:
        v["zero_stage"] = 3 if v["cpu_offload"] else int(v["use_distributed_optimizer"])
    elif v["cpu_offload"] and v["zero_stage"] == 1:
        v["zero_stage"] = 2
    if not v["recompute_num_layers"]:
        v["recompute_num_layers"] = 1
        v["recompute_granularity"] = v["recompute_granularity"].replace("full", "none")
    if v["recompute_activations"] and v["recompute_granularity"] == "none":
        v["recompute_granularity"] = "selective"


INTERLEAVING_FLAGS = ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
END_STAGE_FLAGS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
ACCOUNTING_FLAGS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
PIPELINE_FLAGS = (*INTERLEAVING_FLAGS, *END_STAGE_FLAGS, *ACCOUNTING_FLAGS)
