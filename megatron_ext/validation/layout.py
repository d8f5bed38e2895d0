"""A layout that does not suit the model, the batch or the ranks."""

import math
from collections.abc import Iterator
from dataclasses import replace

from megatron_ext.architecture import Part, describe
from megatron_ext.config.fixes import fixes, multiples, nearest
from megatron_ext.config.flag import spell
from megatron_ext.config.layout import stage_layers
from megatron_ext.config.layout_flags import Parallel
from megatron_ext.config.plugins import Plugins
from megatron_ext.config.resolve import ACCOUNTING_FLAGS, END_STAGE_FLAGS, PIPELINE_FLAGS
from megatron_ext.config.schema import FLAGS, Config, Model
from megatron_ext.validation.context import CP, context_problems
from megatron_ext.validation.experts import EP, expert_layout_problems

TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
_MOST_RAMP_STAGES = 100_000


def tensor_problems(model: Model, parallel: Parallel, plugins: Plugins) -> Iterator[str]:
    parts = [branch.part for block, _ in describe(model, 0, plugins).kinds for branch in block.branches]

    def not_split_by(tp: int) -> dict[str, int]:
        sizes = {
            name: size
            for part in parts
            for name, size in (part.not_split_by(tp) or Part.not_split_by(part, tp)).items()
        }
        if parallel.sequence_parallel and model.seq_length % tp:
            sizes["seq_length"] = model.seq_length
        return sizes

    if not (wrong := not_split_by(parallel.tp)):
        return
    other_sizes = nearest(parallel.tp, lambda n: not not_split_by(n), 256) or "1"
    for name, size in wrong.items():
        because = ", as --sequence-parallel needs" if name == "seq_length" else ""
        if name in FLAGS:
            ways = fixes(tensor_model_parallel_size=other_sizes, **{name: multiples(size, parallel.tp)})
            yield f"{spell(name)} {size} is not divisible by {TP} {parallel.tp}{because}; use {ways}"
        else:
            yield f"a plugin's {name} is split along {size}, not divisible by {TP} {parallel.tp}; use {other_sizes}"


def pipeline_problems(layers: int, parallel: Parallel) -> Iterator[str]:
    uneven = [name for name in END_STAGE_FLAGS if getattr(parallel, name)]
    counted = [name for name in ACCOUNTING_FLAGS if getattr(parallel, name)]
    chunk = parallel.num_layers_per_virtual_pipeline_stage
    if uneven and counted:
        yield f"{spell(uneven[0])} and {spell(counted[0])} both size the end stages; give one"
    elif uneven and chunk:
        yield (
            f"{spell(uneven[0])} makes chunks differ in size; replace --num-layers-per-virtual-pipeline-stage "
            "with --num-virtual-stages-per-pipeline-rank"
        )
    elif stage_layers(layers, parallel) is None:
        interleave = "num_layers_per_virtual_pipeline_stage" if chunk else "num_virtual_stages_per_pipeline_rank"
        knobs = ["pipeline_model_parallel_size", *([interleave] if chunk or parallel.vpp > 1 else []), *uneven]

        def splits(name: str, value: int) -> bool:
            total = value if name == "num_layers" else layers
            trial = parallel if name == "num_layers" else replace(parallel, **{name: value})  # type: ignore[arg-type]
            if chunk:
                chunks = trial.slots(total) // (trial.pp * trial.num_layers_per_virtual_pipeline_stage)
                trial = replace(trial, num_virtual_stages_per_pipeline_rank=max(1, chunks))
            return trial.pp == 1 or stage_layers(total, trial) is not None

        values = {"num_layers": layers} | {name: getattr(parallel, name) for name in knobs}
        ways = fixes(**{k: nearest(v, lambda n, k=k: splits(k, n), 256) for k, v in values.items()})  # type: ignore[misc]
        flags = [f"{spell(name)} {values[name]}" for name in knobs] + [spell(name) for name in counted]
        ways = ", or ".join(filter(None, (_end_stages(layers, parallel), ways))) or f"{PP} 1"
        yield f"--num-layers {layers} does not split evenly under {' and '.join(flags)}; use {ways}"


def _end_stages(layers: int, parallel: Parallel) -> str:
    """Flags that keep the model and the number of stages, with the fewest layers on the fullest stage."""
    pp = parallel.pp
    interleaving = "num_virtual_stages_per_pipeline_rank"
    for vpp in (parallel.vpp, 1):
        if layers % vpp or (chunks := layers // vpp) < pp:
            continue
        splits = [(middle, chunks - middle * (pp - 2)) for middle in (-(-chunks // pp), chunks // pp)]
        _, ends = min((max(middle, -(-ends // 2)), ends) for middle, ends in splits if ends >= 2)
        # The last stage has the loss to compute, so the first takes the larger half.
        sizes = (ends - ends // 2) * vpp, ends // 2 * vpp
        wanted = {} if sizes[0] == sizes[1] == layers / pp else dict(zip(END_STAGE_FLAGS, sizes, strict=True))
        wanted |= {interleaving: vpp} if vpp > 1 or not wanted else {}
        given = [name for name in PIPELINE_FLAGS if getattr(parallel, name) != FLAGS[name].default]
        if parallel.num_layers_per_virtual_pipeline_stage:  # the count of chunks was then worked out from it
            given = [name for name in given if name != interleaving]
        words = " ".join(f"{spell(name)} {value}" for name, value in wanted.items())
        dropped = " and ".join(spell(name) for name in given if name not in wanted)
        return f"{words} in place of {dropped}" if dropped else words
    return ""


def world_problems(config: Config) -> Iterator[str]:
    parallel, world = config.parallel, config.world_size
    if world % (copy := config.grid.ranks_per_batch):
        context = f" × {CP} {parallel.cp}" if parallel.cp > 1 else ""
        yield (
            f"{TP} {parallel.tp}{context} × {PP} {parallel.pp} needs a multiple of {copy} ranks, and there are "
            f"{world}; start {multiples(world, copy)} (on one machine, with --nproc), or lower those sizes"
        )
    elif world % (fewest := config.grid.fewest_ranks):
        stage = config.grid.ranks_per_stage
        yield (
            f"{EP} {parallel.ep} does not divide a stage's {stage} ranks, which are TP × CP × DP; "
            f"start {multiples(world, fewest)} (on one machine, with --nproc), or use "
            f"{EP} {math.gcd(stage, parallel.ep)}"
        )
    elif (copies := config.grid.weight_copies) % config.shard_size:
        ways = fixes(zero_shard_size=nearest(config.shard_size, lambda n: copies % n == 0) or str(copies))
        yield f"--zero-shard-size {config.shard_size} does not divide the {copies} data-parallel ranks; use {ways}"


def batch_problems(config: Config) -> Iterator[str]:
    batch, dp = config.batch, config.dp
    total, micro = batch.global_batch_size, batch.micro_batch_size
    rounds = config.parallel.pp if config.parallel.vpp > 1 else 1
    unit = dp * micro * rounds
    formula = f"DP {dp} × --micro-batch-size {micro}" + (f" × PP {rounds}, as interleaving needs" if rounds > 1 else "")
    if total % unit:
        micros = nearest(micro, lambda n: total % (dp * n * rounds) == 0)
        ways = fixes(global_batch_size=multiples(total, unit), micro_batch_size=micros)
        yield f"--global-batch-size {total} is not divisible by {formula}; use {ways}"
    if not (ramp := batch.rampup_batch_size):
        return
    if len(ramp) != 3 or 0 in ramp[:2]:
        yield "--rampup-batch-size takes START STEP SAMPLES, such as 32 32 1000000"
    elif ramp[0] > total or (total - ramp[0]) % ramp[1]:
        yield (
            f"--rampup-batch-size cannot reach --global-batch-size {total} from {ramp[0]} in steps of {ramp[1]}; "
            f"use a START and STEP such as {unit} {unit}"
        )
    elif (total - ramp[0]) // ramp[1] > _MOST_RAMP_STAGES:
        yield f"--rampup-batch-size grows the batch over {_MOST_RAMP_STAGES:,} times; raise its STEP"
    elif wrong := [value for value in ramp[:2] if value % unit]:
        yield f"--rampup-batch-size: {wrong[0]} is not divisible by {formula}; use {multiples(wrong[0], unit)}"


def layout_problems(config: Config) -> Iterator[str]:
    """Everything that ties the layout to the model, the batch and the ranks."""
    yield from tensor_problems(config.model, config.parallel, config.plugins)
    yield from pipeline_problems(config.model.num_layers, config.parallel)
    yield from context_problems(config)
    yield from expert_layout_problems(config)
    yield from world_problems(config)
    if config.batch.micro_batch_size:
        yield from batch_problems(config)
