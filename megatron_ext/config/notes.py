"""Flags that are valid but do less than a user might think. None is passed over in silence."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron_ext.config.flag import spell
from megatron_ext.config.resolve import PIPELINE_FLAGS
from megatron_ext.config.schema import EXPERT_FLAGS, FLAGS, LATENT_FLAGS, MUON_FLAGS, YARN_FLAGS, Config

# bf16 keeps 8 bits: a moment that changes by less than 1/256 in a step is rounded back to where it was.
_BF16_SAFE_BETA = 0.99


def notes(config: Config, given: Mapping[str, Any]) -> Iterator[str]:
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
    groups = ("moe_router_num_groups", "moe_router_group_score_topk")
    balance = config.loss.moe_router_load_balancing_type
    loading = ("ckpt_step", "no_load_optim", "use_checkpoint_args")
    saving: tuple[str, ...] = ("save_interval", "keep_checkpoints", "async_save", "no_save_optim")
    saving += ("save_retain_interval", "save_wgrads_interval")
    tasks = ("eval_tasks_interval", "eval_tasks_limit", "eval_tasks_fewshot")
    per_source = ("eval_samples_per_source", "multiple_validation_sets")
    idle: list[tuple[object, tuple[str, ...], str]] = [
        (config.parallel.pp == 1, (*PIPELINE_FLAGS, "no_overlap_p2p_communication"), "with one pipeline stage"),
        (config.parallel.tp == 1, ("sequence_parallel", "tp_comm_overlap"), "without tensor parallelism"),
        (not config.optimizer.muon, MUON_FLAGS, "without --optimizer muon"),
        (not precision.fp8_format, ("fp8_recipe",), "without --fp8-format"),
        (memory.zero_stage == 0, ("overlap_param_gather", "use_distributed_optimizer"), "at ZeRO stage 0"),
        (memory.zero_stage > 1, ("ddp_bucket_size",), "at ZeRO stages 2 and 3"),
        (not config.parallel.overlap_grad_reduce, ("ddp_bucket_size",), "without --overlap-grad-reduce"),
        (not model.group_query_attention, ("num_query_groups",), "without --group-query-attention"),
        (not model.rope, rope, "without RoPE"),
        (model.rope_type != "yarn", YARN_FLAGS, "without --rope-type yarn"),
        (not model.window_size, ("window_attn_skip_freq", "window_rotary_base"), "without --window-size"),
        (model.activation not in ("", "geglu"), ("gelu_form",), f"with --activation {model.activation}"),
        (not (model.rope and model.use_rope_scaling), ("rope_scaling_factor",), "without --use-rope-scaling"),
        (model.swiglu, ("gelu_form",), "with --swiglu"),
        (not model.num_experts, EXPERT_FLAGS, "without --num-experts"),
        (model.moe_router_score_function == "sigmoid", ("moe_router_pre_softmax",), "with sigmoid scores"),
        (not model.moe_router_enable_expert_bias, ("moe_router_bias_update_rate",), "without the experts' bias"),
        (not model.moe_router_group_topk, groups, "without --moe-router-group-topk"),
        (not model.moe_shared_expert_intermediate_size, ("moe_shared_expert_gate",), "without a shared expert"),
        (balance == ("none",), ("moe_aux_loss_coeff",), "with --moe-router-load-balancing-type none"),
        (not model.multi_latent_attention, LATENT_FLAGS, "without --multi-latent-attention"),
        (model.multi_latent_attention, ("kv_channels", "rotary_percent", "add_qkv_bias"), "with latent attention"),
        (config.parallel.cp == 1, ("cp_comm_type",), "without context parallelism"),
        (not config.data.reset_attention_mask, ("mean_document_length",), "without --reset-attention-mask"),
        (not precision.fp16, ("loss_scale", *dynamic_scale), "without --fp16"),
        (precision.fp16 and precision.loss_scale, dynamic_scale, "with a fixed --loss-scale"),
        (schedule.lr_decay_style != "WSD", wsd, "without --lr-decay-style WSD"),
        (schedule.lr_decay_style == "constant", ("min_lr",), "with --lr-decay-style constant"),
        (schedule.decoupled_lr is None, ("decoupled_min_lr",), "without --decoupled-lr"),
        (
            memory.recompute_granularity != "full",
            ("recompute_method", "recompute_num_layers"),
            "without --recompute-granularity full",
        ),
        (memory.recompute_granularity == "full", ("recompute_activations",), "with --recompute-granularity full"),
        (not (config.data.data_path or config.data.data_args_path), ("split",), "without --data-path"),
        (
            config.kernels.te and memory.recompute_granularity == "selective",
            ("recompute_granularity", "recompute_activations"),
            "with Transformer Engine, where only full recomputation saves memory",
        ),
        (not checkpoint.save, saving, "without --save"),
        (
            not (checkpoint.load or checkpoint.pretrained_checkpoint or checkpoint.branch_from),
            loading,
            "without --load",
        ),
        (not config.evaluation.eval_tasks, tasks, "without --eval-tasks"),
        (not config.evaluation.eval_iters, (*per_source, "validation_set_names"), "with --eval-iters 0"),
        (config.evaluation.full_validation, per_source[:1], "with --full-validation"),
        (config.evaluation.multiple_validation_sets, per_source[:1], "with --multiple-validation-sets"),
        (checkpoint.eval_only, ("save",), "with --eval-only"),
        (True, ("no_load_rng",), "here, where no generator's state is stored"),
        (
            not config.logging.profile,
            ("profile_step_start", "profile_step_end", "profile_ranks", "profile_dir"),
            "without --profile",
        ),
        (
            0 < config.batch.train_iters <= config.logging.profile_step_start,
            ("profile",),
            "before --profile-step-start",
        ),
        (not config.faults.spike_factor, ("max_rollbacks",), "without --spike-factor"),
        (
            not config.logging.wandb_project,
            ("wandb_exp_name", "wandb_entity", "wandb_save_dir"),
            "without --wandb-project",
        ),
    ]
    for applies, names, reason in idle:
        changed = [spell(name) for name in names if given.get(name, FLAGS[name].default) != FLAGS[name].default]
        if applies and changed:
            yield f"no effect {reason}: {' '.join(changed)}"
    if config.parallel.cp > 1 and config.parallel.cp_comm_type and not config.parallel.cp_form:
        asked = " ".join(dict.fromkeys(config.parallel.cp_comm_type))
        yield f"--cp-comm-type {asked}: here all layers use a2a, or else allgather, which give the same result"
    if model.num_experts:
        kinds = {kind for kind, weight in zip(balance, config.loss.moe_aux_loss_coeff, strict=False) if weight}
        if "aux_loss" in kinds:
            yield "aux_loss is taken over each sample, as seq_aux_loss is, so that the layout cannot change it"
        if config.loss.moe_router_force_load_balancing:
            yield "warning: with --moe-router-force-load-balancing the routes are random, so the model is of no use"
        elif kinds <= {"none"} and not model.moe_router_enable_expert_bias:
            yield "nothing evens the experts' load; give --moe-aux-loss-coeff or --moe-router-enable-expert-bias"
    if checkpoint.ckpt_format != "torch_dist":
        yield f"--ckpt-format {checkpoint.ckpt_format}: checkpoints here are torch_dist, which loads on any layout"
    if memory.cpu_offload and given.get("zero_stage") != memory.zero_stage:
        yield f"--cpu-offload runs at ZeRO stage {memory.zero_stage}"
    optimizer = config.optimizer
    if optimizer.muon and optimizer.muon_tp_mode == "blockwise":
        yield "--muon-tp-mode blockwise would make the run depend on TP, so matrices are orthogonalized whole"
    if precision.fp8_format:
        yield "under FP8, layouts and microbatch sizes agree only statistically: each rank scales its own tensors"
        if precision.fp8_recipe == "delayed":
            yield "--fp8-recipe delayed runs as tensorwise, which keeps no history and so resumes exactly"
        if model.num_experts:
            yield f"--fp8-format leaves the routed experts in {precision.name}"
    for dtype, beta in (("exp_avg_dtype", "adam_beta1"), ("exp_avg_sq_dtype", "adam_beta2")):
        if getattr(optimizer, dtype) == "bf16" and getattr(optimizer, beta) > _BF16_SAFE_BETA:
            yield (
                f"warning: {spell(beta)} {getattr(optimizer, beta):g} is too close to 1 for {spell(dtype)} bf16, "
                f"where so slow a decay is rounded away; use {_BF16_SAFE_BETA} or less, or fp32"
            )
