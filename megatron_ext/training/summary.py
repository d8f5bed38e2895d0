"""What is printed before the first iteration."""

from collections import defaultdict

from megatron_ext.architecture import architecture_of
from megatron_ext.architecture.context import gathers_keys
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.common import text
from megatron_ext.common.notes import Note, warning
from megatron_ext.common.places import Place
from megatron_ext.config.layout import describe_layout, stage_layers
from megatron_ext.config.schema import Config
from megatron_ext.hf.choice import export_line
from megatron_ext.job import Job, data_table
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.ranks import rank_cores
from megatron_ext.training.trainer import Trainer

_MOST_ROWS = 16
# A GPU rank keeps busy its main thread, autograd's, NCCL's proxy and the loader.
_LEAST_CORES = 4


def summary(job: Job, trainer: Trainer, progress: Progress, origin: Place | None) -> str:
    """A collective: every rank tells what it holds. Only rank 0 gets the text."""
    holdings = _holdings(trainer)
    if not trainer.world.is_rank_zero:
        return ""
    config, model, device = job.config, job.config.model, trainer.world.device
    lines = {
        "model": (
            f"{architecture_of(config).size_in_words()}: {text.plural(model.num_layers, 'layer')}, hidden "
            f"{model.hidden_size}, {model.num_attention_heads} heads, vocabulary {config.vocab:,}{model.mup_in_words}"
        ),
        "device": f"{config.world_size} × {devices.name(device)}, {devices.backend(device)}, {config.precision.name}",
        "kernels": _kernels(config, devices.is_gpu(device)),
        "export": export_line(config, job.tokenizer, job.start),
        "layout": describe_layout(config),
        "batch": (
            f"{config.batch.global_batch_size} samples = {config.batch.micro_batch_size} per microbatch × "
            f"{text.plural(config.microbatches, 'microbatch')} × DP {config.dp}; "
            f"{config.batch.global_batch_size * model.seq_length:,} tokens"
            + (f"; ramped up from {config.batch.rampup_batch_size[0]}" if config.batch.rampup_batch_size else "")
        ),
    }
    # The latest checkpoint may have proved damaged.
    start = [("start", f"{job.start.way.value} {origin}"), *job.origin[1:]] if origin else []
    if recipe := job.start.recipe:
        lines["phase"] = recipe.describe()
    if parent := job.start.parent:
        lines["branch"] = "of run {run_id}, at iteration {iteration:,}".format(**parent)
    notes = list(job.notes)
    if devices.is_gpu(device):
        if (cores := rank_cores(trainer.world.ranks)) < _LEAST_CORES:
            notes.append(
                warning(
                    f"each rank has {text.plural(cores, 'CPU core')}, so its GPU may wait for launches and data; "
                    f"give it {_LEAST_CORES} or more (with sbatch, --cpus-per-task 8)"
                )
            )
        if config.kernels.backend.rounds_to_tf32 and config.precision.name == "fp32":
            notes.append(Note(f"{config.kernels.backend.title} rounds the inputs of its fp32 matmuls to TF32"))
    else:
        if config.parallel.distributed_backend == "nccl":
            notes.append(Note("--distributed-backend nccl: there is no GPU here, so this run uses CPUs and gloo"))
        if config.memory.cpu_offload:
            notes.append(Note("--cpu-offload saves nothing without a GPU: the same code runs, in the same memory"))
    return "\n".join(
        [
            text.table([*lines.items(), *start], ""),
            holdings,
            *data_table(config, job.datasets, progress),
            *map(str, notes),
        ]
    )


def _kernels(config: Config, on_gpu: bool) -> str:
    kernels = config.kernels
    layers = f"{kernels.backend.title} layers, {'compiled' if kernels.compiles_blocks(on_gpu) else 'eager'} blocks"
    if config.precision.fp8_format and not config.checkpoint.eval_only:
        layers += f", {config.precision.fp8_scaling} FP8"
        layers += " except in routed experts" * bool(config.model.num_experts and config.precision.no_fp8_experts)
    if config.parallel.cp > 1:
        layers += f", CP by {'all-gather' if gathers_keys(config) else 'all-to-all'}"
    if config.overlaps_ep:
        layers += ", EP's transfers overlapped"
    if architecture_of(config).recurrent_parts:
        layers += ", fla-core's scan" if on_gpu else ", chunked scan"
    of_matrices = {"adamw": [], "muon": ["Muon"], "plugin": [config.optimizer.optimizer]}[config.optimizer.rule]
    updates = of_matrices + ["fused AdamW"] + ["QK-Clip"] * config.optimizer.qk_clip
    return ", ".join([layers, "chunked loss", *updates])


def _holdings(trainer: Trainer) -> str:
    config, stages = trainer.config, defaultdict(list)
    trainer.measure_state()
    for rank, (stage, held) in enumerate(trainer.world.gather((trainer.world.groups.pp.rank(), trainer.state_bytes))):
        stages[stage].append((rank, held))
    layers = stage_layers(config.model.num_layers, config.parallel) or []
    rows = []
    for stage, members in stages.items():
        parts = [text.ranges([layer + 1 for chunk in layers[stage] for layer in chunk]) or "none"]
        if stage == 0:
            parts.insert(0, "embedding")
        if stage == len(layers) - 1:
            parts += ["multi-token prediction"] * bool(config.model.mtp_num_layers) + ["loss"]
        ranks, held = zip(*members, strict=True)
        rows.append([text.ranges(ranks), ", ".join(parts), text.size(max(held))])
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [["...", "", ""]]
    return text.table([["ranks", "layers", "state per rank"], *rows])
