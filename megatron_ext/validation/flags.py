"""Flags that are missing, that exclude each other, or that need another."""

from collections.abc import Collection, Iterator

from megatron_ext.config.flag import spell
from megatron_ext.config.schema import Config
from megatron_ext.validation.experts import balance_problems
from megatron_ext.validation.hybrids import clip_problems
from megatron_ext.validation.kernels import backend_problems
from megatron_ext.validation.update import rule_problems


def missing(given: Collection[str], names: Collection[str]) -> Iterator[str]:
    if absent := [spell(name) for name in names if name not in given]:
        yield f"required, but not given: {', '.join(absent)}"


def schedule_problems(config: Config) -> Iterator[str]:
    batch, schedule = config.batch, config.schedule
    if bool(batch.train_iters) == bool(batch.train_samples):
        yield "give the length of the run once: --train-iters, --train-samples or --train-tokens"
        return
    unit, other = ("iters", "samples") if batch.train_iters else ("samples", "iters")
    for stem in ("lr_decay", "lr_warmup", *["lr_wsd_decay"] * (schedule.lr_decay_style == "WSD")):
        if getattr(schedule, f"{stem}_{other}"):
            counted = "a schedule in samples" if batch.train_tokens else f"--train-{unit}"
            yield f"{spell(f'{stem}_{other}')} does not go with {counted}; use {spell(f'{stem}_{unit}')}"
    if 0 < batch.train_samples < (first := (batch.rampup_batch_size or (batch.global_batch_size,))[0]):
        yield f"--train-samples {batch.train_samples} is less than one global batch; use {first} or more"
    warmup, decay = getattr(schedule, f"lr_warmup_{unit}"), getattr(schedule, f"lr_decay_{unit}")
    if warmup and schedule.lr_warmup_fraction is not None:
        yield f"--lr-warmup-{unit} and --lr-warmup-fraction both set the warm-up; give one"
    if 0 < decay <= warmup:
        yield f"--lr-decay-{unit} {decay} includes the warm-up, so it must exceed --lr-warmup-{unit} {warmup}"
    if schedule.lr_decay_style == "WSD" and not getattr(schedule, f"lr_wsd_decay_{unit}"):
        yield f"--lr-decay-style WSD needs --lr-wsd-decay-{unit} above 0; for no decay, use --lr-decay-style constant"
    floor = "min_lr" if schedule.decoupled_min_lr is None else "decoupled_min_lr"
    for low, high in (("min_lr", "lr"), ("lr_warmup_init", "lr"), (floor, "decoupled_lr")):
        if getattr(schedule, high) is not None and getattr(schedule, low) > getattr(schedule, high):
            yield f"{spell(low)} {getattr(schedule, low):g} exceeds {spell(high)} {getattr(schedule, high):g}; lower it"


def conflicts(config: Config, given: Collection[str]) -> Iterator[str]:
    """Flags that exclude each other, or that need another."""
    precision, parallel, memory, optimizer = config.precision, config.parallel, config.memory, config.optimizer
    saving = config.checkpoint
    rules = {
        "give the length of the run once: --train-iters, --train-samples or --train-tokens": (
            config.batch.train_tokens and ("train_iters" in given or "train_samples" in given)
        ),
        "--bf16 and --fp16 exclude each other; give one": precision.bf16 and precision.fp16,
        "--grad-reduce-in-bf16 and --accumulate-allreduce-grads-in-fp32 exclude each other; give one": (
            precision.grad_reduce_in_bf16 and precision.accumulate_allreduce_grads_in_fp32
        ),
        "--fp8-format needs --bf16, for all that lies between the matmuls": precision.fp8_format and not precision.bf16,
        "--tp-comm-overlap needs --sequence-parallel, whose transfers it hides": (
            parallel.tp_comm_overlap and parallel.tp > 1 and not parallel.sequence_parallel
        ),
        "--min-loss-scale exceeds --initial-loss-scale; lower it": (
            precision.fp16 and not precision.loss_scale and precision.min_loss_scale > precision.initial_loss_scale
        ),
        "--exp-avg-dtype and --exp-avg-sq-dtype need --use-precision-aware-optimizer": (
            "bf16" in (optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype)
            and not optimizer.use_precision_aware_optimizer
        ),
        "--num-layers-per-virtual-pipeline-stage and --num-virtual-stages-per-pipeline-rank both set VPP; give one": (
            parallel.num_layers_per_virtual_pipeline_stage and "num_virtual_stages_per_pipeline_rank" in given
        ),
        "--cpu-offload moves sharded state, and --zero-stage 0 has none; use --zero-stage 2 or 3": (
            memory.cpu_offload and not memory.zero_stage
        ),
        "--zero-shard-size needs --zero-stage 2 or 3": memory.zero_shard_size and memory.zero_stage < 2,
        "--override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler exclude each other; give one": (
            config.schedule.override_opt_param_scheduler and config.schedule.use_checkpoint_opt_param_scheduler
        ),
        "--eval-only has nothing to do with --eval-iters 0; raise it": (
            config.checkpoint.eval_only and not (config.evaluation.eval_iters or config.evaluation.eval_tasks)
        ),
        "--mock-data has no end for --full-validation to reach; remove one": (
            config.evaluation.full_validation and config.data.mock_data
        ),
        "--save-retain-interval must be a multiple of --save-interval; give both": (
            saving.save
            and saving.save_retain_interval
            and (not saving.save_interval or saving.save_retain_interval % saving.save_interval)
        ),
        "--profile-step-end must be above --profile-step-start": (
            config.logging.profile and config.logging.profile_step_end <= config.logging.profile_step_start
        ),
    }
    yield from (message for message, broken in rules.items() if broken)
    yield from balance_problems(config)
    yield from clip_problems(config)
    yield from rule_problems(config)
    yield from backend_problems(config)
