"""Flags that are valid but do less than a user might think. None is passed over in silence."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron_ext.common.notes import Note, warning
from megatron_ext.config.flag import spell
from megatron_ext.config.idle import idle_flags, stalled_moments
from megatron_ext.config.layout_flags import Kernels, Memory, Parallel, Precision
from megatron_ext.config.schema import Config, names_in


def _without_effect(config: Config, given: Mapping[str, Any]) -> Iterator[Note]:
    for idle in idle_flags(config):
        if changed := idle.changed_in(given):
            yield Note(f"no effect {idle.reason}: {' '.join(map(spell, changed))}")


def layout_notes(config: Config, given: Mapping[str, Any]) -> Iterator[Note]:
    """For a command that judges only how a step is computed."""
    names = names_in(Precision, Parallel, Memory, Kernels)
    return _without_effect(config, {name: given[name] for name in names if name in given})


def notes(config: Config, given: Mapping[str, Any], inherited: Mapping[str, Any]) -> Iterator[Note]:
    model, memory, precision, checkpoint = config.model, config.memory, config.precision, config.checkpoint
    yield from _without_effect(config, given)
    if config.parallel.cp > 1 and config.parallel.cp_comm_type and not config.parallel.cp_form:
        asked = " ".join(dict.fromkeys(config.parallel.cp_comm_type))
        yield Note(f"--cp-comm-type {asked}: here all layers use a2a, or else allgather, which give the same result")
    if model.num_experts:
        balance, weights = config.loss.moe_router_load_balancing_type, config.loss.moe_aux_loss_coeff
        kinds = {kind for kind, weight in zip(balance, weights, strict=False) if weight and kind != "none"}
        if "aux_loss" in kinds:
            yield Note("aux_loss is taken over each sample, as seq_aux_loss is, so that the layout cannot change it")
        if config.loss.moe_router_force_load_balancing:
            yield warning("with --moe-router-force-load-balancing the routes are random, so the model is of no use")
        elif not (kinds or model.moe_router_enable_expert_bias):
            yield Note("nothing evens the experts' load; --moe-aux-loss-coeff or --moe-router-enable-expert-bias would")
        elif kinds and "moe_aux_loss_coeff" not in (*given, *inherited):
            yield Note(
                f"the experts are balanced with --moe-aux-loss-coeff {weights[0]:g}, where Megatron-LM's default is 0"
            )
    if model.use_mup and not model.mup_base_hidden_size:
        yield Note(
            "without --mup-base-hidden-size this is muP's base model, whose rates and initial weights are as usual"
        )
    if model.use_mup and not (model.mup_base_head_dim or model.softmax_scale or "use_mup" in inherited):
        yield Note("without --mup-base-head-dim, muP scales attention's logits down further, in the base model too")
    if model.width_mult != 1 and model.mup_output_mult != 1:
        yield Note(
            f"--mup-output-mult takes the place of 1/{model.width_mult:g}, as in Megatron-LM; to keep the logits' "
            f"size, it must be the base model's multiplier over {model.width_mult:g}"
        )
    if checkpoint.ckpt_format != "torch_dist":
        yield Note(
            f"--ckpt-format {checkpoint.ckpt_format}: checkpoints here are torch_dist, which loads on any layout"
        )
    if memory.cpu_offload and given.get("zero_stage") != memory.zero_stage:
        yield Note(f"--cpu-offload runs at ZeRO stage {memory.zero_stage}")
    optimizer = config.optimizer
    if optimizer.muon and optimizer.muon_tp_mode == "blockwise":
        yield Note("--muon-tp-mode blockwise would make the run depend on TP, so matrices are orthogonalized whole")
    if precision.fp8_format and checkpoint.eval_only:
        yield Note("--eval-only makes no use of --fp8-format, since evaluation leaves FP8 out")
    elif precision.fp8_format:
        yield Note("under FP8, layouts and microbatch sizes agree only statistically: each rank scales its own tensors")
        if precision.fp8_recipe == "delayed":
            yield Note("--fp8-recipe delayed runs as tensorwise, which keeps no history and so resumes exactly")
        where = "routed experts" if model.num_experts and precision.fp8_experts else ""
        where = where if precision.fp8_scaling == "tensorwise" else f"--fp8-recipe {precision.fp8_recipe}"
        if where and precision.fp8_format == "hybrid" and not config.kernels.backend.is_hybrid_everywhere:
            yield Note(f"--fp8-format hybrid runs as e4m3 for {where}, where PyTorch's kernels take no E5M2")
    yield from (warning(moment.problem) for moment in stalled_moments(config))
