"""The flags that have no effect beside the others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_ext.config.data_flags import CACHE_FLAGS, DATA_FLAGS
from megatron_ext.config.flag import spell
from megatron_ext.config.model_flags import MUP_FLAGS
from megatron_ext.config.patterns import ATTENTION, DELTA_NET, MAMBA, marked_layers
from megatron_ext.config.resolve import PIPELINE_FLAGS
from megatron_ext.config.schema import (
    DELTA_NET_FLAGS,
    EXPERT_FLAGS,
    FLAGS,
    LATENT_FLAGS,
    MAMBA_FLAGS,
    MUON_FLAGS,
    YARN_FLAGS,
    Config,
)

# bf16 keeps 8 bits: a moment that changes by less than 1/256 in a step is rounded back to where it was.
_BF16_SAFE_BETA = 0.99
_OF_MUP_ATTENTION = ("mup_base_head_dim", "mup_attn_scale_power")
_OF_ATTENTION = (
    "softmax_type",
    "softmax_scale",
    "attention_output_gate",
    "window_size",
    "qk_layernorm",
    "qk_layernorm_across_heads",
    "multi_latent_attention",
    "add_qkv_bias",
    *_OF_MUP_ATTENTION,
)


@dataclass(frozen=True)
class Idle:
    applies: object
    names: tuple[str, ...]
    reason: str
    # The flag that would give them their effect, where forgetting it would train another model, or in another way.
    switch: str = ""

    def changed_in(self, given: Mapping[str, Any]) -> list[str]:
        """Those of the names to which `given` gives another value than the default."""
        return [name for name in self.names if name in given and given[name] != FLAGS[name].default]


@dataclass(frozen=True)
class StalledMoment:
    """One of Adam's moments that could not decay."""

    flags: tuple[str, ...]
    problem: str


def _why_unpaired(config: Config) -> str:
    if config.parallel.ep == 1:
        return "without expert parallelism"
    if config.memory.zero_stage > 1:
        return "at ZeRO stages 2 and 3"
    if config.parallel.pp > 1 and config.parallel.vpp == 1:
        return "in a pipeline without --num-virtual-stages-per-pipeline-rank"
    return "with one microbatch in a step"


def idle_flags(config: Config) -> list[Idle]:
    model, memory, precision, schedule = config.model, config.memory, config.precision, config.schedule
    checkpoint = config.checkpoint
    dynamic_scale = ("initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
    wsd = ("lr_wsd_decay_iters", "lr_wsd_decay_samples", "lr_wsd_decay_style")
    rope: tuple[str, ...] = (
        "rotary_base",
        "rotary_percent",
        "use_rope_scaling",
        "rotary_seq_len_interpolation_factor",
        "rope_type",
    )
    rope += ("no_rope_freq", "window_rotary_base")
    # Latent attention scales its logits by the other two under any RoPE.
    ramp = tuple(name for name in YARN_FLAGS if name not in ("rotary_scaling_factor", "mscale_all_dim"))
    groups = ("moe_router_num_groups", "moe_router_group_score_topk")
    balance = config.loss.moe_router_load_balancing_type
    loading = ("no_load_optim", "use_checkpoint_args", "accept_plugins")
    saving: tuple[str, ...] = ("save_interval", "keep_checkpoints", "async_save", "no_save_optim")
    saving += ("save_interval_in_mins", "save_retain_interval", "save_wgrads_interval")
    tasks = ("eval_tasks_interval", "eval_tasks_limit", "eval_tasks_fewshot")
    per_source = ("eval_samples_per_source", "multiple_validation_sets")
    delta_nets = marked_layers("linear_attention_freq", model.linear_attention_freq, model.num_layers)
    only_delta_nets = model.experimental_attention_variant and all(delta_nets)
    lacks_attention = only_delta_nets or (model.hybrid_layer_pattern and ATTENTION not in model.hybrid_layer_pattern)
    may_read_objects = config.data.data_args_path or "://" in str([getattr(config.data, name) for name in DATA_FLAGS])
    rules = [
        Idle(config.parallel.pp == 1, (*PIPELINE_FLAGS, "no_overlap_p2p_communication"), "with one pipeline stage"),
        Idle(config.parallel.tp == 1, ("sequence_parallel", "tp_comm_overlap"), "without tensor parallelism"),
        Idle(
            config.parallel.overlap_moe_expert_parallel_comm and not config.overlaps_ep,
            ("overlap_moe_expert_parallel_comm",),
            _why_unpaired(config),
        ),
        Idle(not config.optimizer.muon, MUON_FLAGS, "without --optimizer muon", "optimizer"),
        Idle(not model.use_mup, MUP_FLAGS, "without --use-mup", "use_mup"),
        Idle(model.use_mup and model.softmax_scale, _OF_MUP_ATTENTION, "with --softmax-scale"),
        Idle(not precision.fp8_format, ("fp8_recipe", "no_fp8_experts"), "without --fp8-format"),
        Idle(precision.fp8_format and not model.num_experts, ("no_fp8_experts",), "without --num-experts"),
        Idle(memory.zero_stage == 0, ("overlap_param_gather", "use_distributed_optimizer"), "at ZeRO stage 0"),
        Idle(memory.zero_stage > 1, ("ddp_bucket_size",), "at ZeRO stages 2 and 3"),
        Idle(not config.parallel.overlap_grad_reduce, ("ddp_bucket_size",), "without --overlap-grad-reduce"),
        Idle(
            not model.group_query_attention,
            ("num_query_groups",),
            "without --group-query-attention",
            "group_query_attention",
        ),
        Idle(not model.rope, rope, "without --position-embedding-type rope", "position_embedding_type"),
        Idle(
            model.rope_type != "yarn" and not model.multi_latent_attention,
            YARN_FLAGS,
            "without --rope-type yarn",
            "rope_type",
        ),
        Idle(model.rope_type != "yarn" and model.multi_latent_attention, ramp, "without --rope-type yarn"),
        Idle(
            not model.window_size,
            ("window_attn_skip_freq", "window_rotary_base"),
            "without --window-size",
            "window_size",
        ),
        Idle(model.activation not in ("", "geglu"), ("gelu_form",), f"with --activation {model.activation}"),
        Idle(
            not (model.rope and model.use_rope_scaling),
            ("rope_scaling_factor",),
            "without --use-rope-scaling",
            "use_rope_scaling",
        ),
        Idle(model.swiglu, ("gelu_form",), "with --swiglu"),
        Idle(not model.num_experts, EXPERT_FLAGS, "without --num-experts"),
        Idle(model.moe_router_score_function == "sigmoid", ("moe_router_pre_softmax",), "with sigmoid scores"),
        Idle(not model.moe_router_enable_expert_bias, ("moe_router_bias_update_rate",), "without the experts' bias"),
        Idle(
            model.num_experts and not model.moe_router_group_topk,
            groups,
            "without --moe-router-group-topk",
            "moe_router_group_topk",
        ),
        Idle(not model.moe_shared_expert_intermediate_size, ("moe_shared_expert_gate",), "without a shared expert"),
        Idle(balance == ("none",), ("moe_aux_loss_coeff",), "with --moe-router-load-balancing-type none"),
        Idle(
            not model.multi_latent_attention, LATENT_FLAGS, "without --multi-latent-attention", "multi_latent_attention"
        ),
        Idle(model.multi_latent_attention, ("kv_channels", "rotary_percent", "add_qkv_bias"), "with latent attention"),
        Idle(
            not (model.experimental_attention_variant or model.hybrid_layer_pattern),
            ("linear_attention_freq", *DELTA_NET_FLAGS),
            "without --experimental-attention-variant gated_delta_net",
            "experimental_attention_variant",
        ),
        Idle(
            model.hybrid_layer_pattern and DELTA_NET not in model.hybrid_layer_pattern,
            DELTA_NET_FLAGS,
            "without a G in --hybrid-layer-pattern",
        ),
        Idle(
            MAMBA not in model.hybrid_layer_pattern,
            MAMBA_FLAGS,
            "without an M in --hybrid-layer-pattern",
            "hybrid_layer_pattern",
        ),
        Idle(
            model.experimental_attention_variant and not any(delta_nets),
            ("linear_attention_freq", *DELTA_NET_FLAGS),
            "where every layer attends",
        ),
        Idle(lacks_attention and not model.mtp_num_layers, _OF_ATTENTION, "without a layer that attends"),
        Idle(
            model.hybrid_layer_pattern,
            ("moe_layer_freq", "linear_attention_freq", "parallel_residual"),
            "with --hybrid-layer-pattern",
        ),
        Idle(not model.mtp_num_layers, ("mtp_loss_scaling_factor",), "without --mtp-num-layers"),
        Idle(not config.optimizer.qk_clip, ("qk_clip_threshold", "qk_clip_alpha"), "without --qk-clip", "qk_clip"),
        Idle(config.parallel.cp == 1, ("cp_comm_type",), "without context parallelism"),
        Idle(not config.data.reset_attention_mask, ("mean_document_length",), "without --reset-attention-mask"),
        Idle(config.data.mock_data, ("data_order",), "with --mock-data"),
        Idle(not may_read_objects, CACHE_FLAGS, "without tokens in an object store"),
        Idle(not precision.bf16, ("grad_reduce_in_bf16",), "without --bf16"),
        Idle(not precision.fp16, ("loss_scale", *dynamic_scale), "without --fp16"),
        Idle(precision.fp16 and precision.loss_scale, dynamic_scale, "with a fixed --loss-scale"),
        Idle(schedule.lr_decay_style != "WSD", wsd, "without --lr-decay-style WSD", "lr_decay_style"),
        Idle(schedule.lr_decay_style == "constant", ("min_lr",), "with --lr-decay-style constant"),
        Idle(schedule.decoupled_lr is None, ("decoupled_min_lr",), "without --decoupled-lr", "decoupled_lr"),
        Idle(
            memory.recompute_granularity != "full",
            ("recompute_method", "recompute_num_layers"),
            "without --recompute-granularity full",
        ),
        Idle(memory.recompute_granularity == "full", ("recompute_activations",), "with --recompute-granularity full"),
        Idle(not (config.data.data_path or config.data.data_args_path), ("split",), "without --data-path"),
        Idle(
            config.parallel.tp > 1 and not config.kernels.backend.overlaps_tp,
            ("tp_comm_overlap",),
            f"with --transformer-impl {config.kernels.transformer_impl}",
        ),
        Idle(not checkpoint.save, saving, "without --save"),
        Idle(
            not (checkpoint.load or checkpoint.pretrained_checkpoint or checkpoint.branch_from),
            loading,
            "without --load",
        ),
        Idle(not config.evaluation.eval_tasks, tasks, "without --eval-tasks"),
        Idle(
            not config.evaluation.eval_iters,
            (*per_source, "eval_samples", "validation_set_names"),
            "with --eval-iters 0",
        ),
        Idle(
            not (config.evaluation.eval_iters or config.evaluation.eval_tasks),
            ("eval_interval",),
            "with --eval-iters 0",
        ),
        Idle(config.evaluation.full_validation, per_source[:1], "with --full-validation"),
        Idle(config.evaluation.multiple_validation_sets, per_source[:1], "with --multiple-validation-sets"),
        Idle(checkpoint.eval_only, ("save",), "with --eval-only"),
        Idle(True, ("no_load_rng",), "here, where no generator's state is stored"),
        Idle(
            not config.logging.profile,
            ("profile_step_start", "profile_step_end", "profile_ranks", "profile_dir"),
            "without --profile",
        ),
        Idle(
            0 < config.batch.train_iters <= config.logging.profile_step_start,
            ("profile",),
            "before --profile-step-start",
        ),
        Idle(not config.faults.spike_factor, ("max_rollbacks",), "without --spike-factor"),
        Idle(
            not config.logging.wandb_project,
            ("wandb_exp_name", "wandb_entity", "wandb_save_dir"),
            "without --wandb-project",
        ),
    ]
    return [rule for rule in rules if rule.applies]


def stalled_moments(config: Config) -> Iterator[StalledMoment]:
    optimizer = config.optimizer
    for dtype, beta in (("exp_avg_dtype", "adam_beta1"), ("exp_avg_sq_dtype", "adam_beta2")):
        if getattr(optimizer, dtype) == "bf16" and getattr(optimizer, beta) > _BF16_SAFE_BETA:
            cause = f"{spell(beta)} {getattr(optimizer, beta):g} is too close to 1 for {spell(dtype)} bf16"
            fix = f"give {spell(beta)} {_BF16_SAFE_BETA} or less, or {spell(dtype)} fp32"
            yield StalledMoment((dtype, beta), f"{cause}, where so slow a decay is rounded away; {fix}")
