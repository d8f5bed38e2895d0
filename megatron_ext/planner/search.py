"""Every valid layout of a model on a number of GPUs, best first."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from megatron_ext import validation
from megatron_ext.architecture import architecture_of
from megatron_ext.config.layout import stage_layers
from megatron_ext.config.resolve import ACCOUNTING_FLAGS, END_STAGE_FLAGS, INTERLEAVING_FLAGS, resolve
from megatron_ext.config.schema import Config
from megatron_ext.planner import memory, published, timing
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.layer_timing import head_in_layers
from megatron_ext.planner.stages import StageShare, stages_of

Flags = dict[str, Any]
_MOST_MICRO_BATCH, _MOST_VPP, _MOST_GPUS = 128, 8, 2**17
_CHUNK_LAYERS, _VPP = INTERLEAVING_FLAGS
_EP, _CP = "expert_model_parallel_size", "context_parallel_size"
EP_OVERLAP = "overlap_moe_expert_parallel_comm"
_MOST_CP, _FEWEST_CP_TOKENS = 256, 4096
_SPLIT_FLAGS = (*END_STAGE_FLAGS, *ACCOUNTING_FLAGS)
# All that the planner chooses, unless it is given.
LAYOUT_FLAGS: tuple[str, ...] = (
    "tensor_model_parallel_size",
    "sequence_parallel",
    _CP,
    _EP,
    "pipeline_model_parallel_size",
)
LAYOUT_FLAGS += (*INTERLEAVING_FLAGS, *_SPLIT_FLAGS, "micro_batch_size", "zero_stage", "zero_shard_size")
LAYOUT_FLAGS += ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather", "cpu_offload")
LAYOUT_FLAGS += (
    EP_OVERLAP,
    "recompute_granularity",
    "recompute_activations",
    "recompute_method",
    "recompute_num_layers",
)
# About the planner's error between two layouts of one modelled job. Within it, speed decides nothing.
TIE = 0.04
# Free memory counts in steps of a twentieth of the card, and three are enough.
_HEADROOM_STEP, _ENOUGH_STEPS = 0.05, 3


@dataclass(frozen=True)
class Plan:
    config: Config
    # What the planner chose: with the user's own flags, they give `config`.
    flags: Flags
    memory: memory.MemoryUse
    time: timing.Time
    fits: bool
    # What `time` was multiplied by, to promise no more than the best published run of this job.
    held_back: float = 1.0

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return (
            self.config.batch.global_batch_size
            * self.config.model.seq_length
            / self.time.total
            / self.config.world_size
        )


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _splits(config: Config) -> Iterator[Flags]:
    """Ways to size the end stages, simplest first. The last stage also has the output layer to compute."""
    layers, pp, vpp = config.model.num_layers, config.parallel.pp, config.parallel.vpp
    first, last, embedding, loss = _SPLIT_FLAGS
    yield from ({}, {loss: True}, {embedding: True, loss: True})
    even = -(-layers // (pp * vpp)) * vpp
    for middle in range(even, even + 8 * vpp, vpp):
        if (rest := layers - middle * (pp - 1)) > 0:
            yield {last: rest}
        elif pp > 2:
            rest += middle
            yield from ({first: rest - n, last: n} for n in range(vpp, rest // 2 + 1, vpp) if rest - n <= middle)
    if pp > 2 and 0 < (rest := layers - (even - vpp) * (pp - 2)) <= 4 * even:
        yield from ({first: rest - n, last: n} for n in range(vpp, rest // 2 + 1, vpp))


def _best_split(config: Config, machine: Machine) -> Flags | None:
    head = head_in_layers(replace(config, batch=replace(config.batch, micro_batch_size=4)), machine)
    best, least = None, math.inf
    for split in _splits(config):
        if layers := stage_layers(config.model.num_layers, replace(config.parallel, **split)):
            counts = [sum(map(len, chunks)) for chunks in layers]
            if (slowest := max(*counts[:-1], counts[-1] + head)) < 0.98 * least:
                best, least = split, slowest
    return best


def _model_layouts(
    given: Mapping[str, Any], base: Config, machine: Machine, wide_tp: bool
) -> Iterator[tuple[Flags, Config]]:
    """The choices of TP, PP, VPP and EP, under the CP of `base`."""
    model, gpus, cp = base.model, base.world_size, base.parallel.cp

    def choices(name: str, free: list[int]) -> list[int]:
        return [given[name]] if name in given else free

    for tp in choices(
        "tensor_model_parallel_size", _divisors(gpus, model.num_attention_heads if wide_tp else machine.gpus_per_node)
    ):
        flags: Flags = {"tensor_model_parallel_size": tp}
        if tp > 1 and model.seq_length % (tp * cp) == 0:
            flags["sequence_parallel"] = given.get("sequence_parallel", True)
        if gpus % tp or any(
            validation.tensor_problems(model, resolve({**given, **flags}, gpus).parallel, base.plugins)
        ):
            continue
        for pp in choices("pipeline_model_parallel_size", _divisors(gpus // (tp * cp), model.num_layers)):
            dp, spare = divmod(gpus, tp * cp * pp)
            if spare or base.batch.global_batch_size % dp:
                continue
            free_vpp = pp > 1 and not any(name in given for name in INTERLEAVING_FLAGS)
            for vpp in range(1, min(_MOST_VPP, (model.num_layers + 2) // pp) + 1) if free_vpp else [1]:
                chosen = flags | {"pipeline_model_parallel_size": pp} | ({_VPP: vpp} if vpp > 1 else {})
                if dp * cp > 1:
                    chosen["overlap_grad_reduce"] = given.get("overlap_grad_reduce", True)
                config = resolve({**given, **chosen}, gpus, base.vocab)
                if (cp > 1 or config.precision.fp8_format) and not _has_kernels(config, machine):
                    break
                if pp > 1 and not any(name in given for name in (_CHUNK_LAYERS, *_SPLIT_FLAGS)):
                    if (split := _best_split(config, machine)) is None:
                        continue
                    chosen, config = chosen | split, replace(config, parallel=replace(config.parallel, **split))
                if not any(validation.pipeline_problems(model.num_layers, config.parallel)):
                    yield from _expert_layouts(given, chosen, config)


def _has_kernels(config: Config, machine: Machine) -> bool:
    return not (any(validation.context_problems(config)) or any(validation.device_problems(config, machine.on_gpu)))


def _context_layouts(
    given: Mapping[str, Any], base: Config, machine: Machine, wide_tp: bool
) -> Iterator[tuple[Flags, Config]]:
    """CP leaves a rank few tokens of a sample only where nothing else can use all the ranks."""
    length, found = base.model.seq_length, False
    free = _divisors(math.gcd(base.world_size, length), _MOST_CP)
    for cp in [given[_CP]] if _CP in given else free:
        if found and length // cp < _FEWEST_CP_TOKENS:
            return
        flags = {_CP: cp} if cp > 1 else {}
        held = {**given, **flags}
        for chosen, config in _model_layouts(held, resolve(held, base.world_size, base.vocab), machine, wide_tp):
            found = True
            yield chosen | flags, config


def _expert_layouts(given: Mapping[str, Any], flags: Flags, config: Config) -> Iterator[tuple[Flags, Config]]:
    experts, ranks = config.model.num_experts, config.grid.ranks_per_stage
    for ep in [given[_EP]] if _EP in given else _divisors(math.gcd(experts or 1, ranks), ranks):
        trial = replace(config, parallel=replace(config.parallel, expert_model_parallel_size=ep))
        if ranks % ep == 0 and not any(validation.expert_layout_problems(trial)):
            yield flags | ({_EP: ep} if experts else {}), trial


def _memory_choices(given: Mapping[str, Any], config: Config, offload: bool) -> Iterator[Flags]:
    stages = [0, 1, 2, 3] if (copies := config.grid.weight_copies) > 1 else [0]
    offloads = [False] + [True] * offload
    if "zero_stage" in given or given.get("use_distributed_optimizer") or given.get("cpu_offload"):
        stages = [config.memory.zero_stage]
    elif copies == 1 and offload:
        stages.append(3)
    if "cpu_offload" in given:
        offloads = [given["cpu_offload"]]
    fixed = "recompute_granularity" in given or given.get("recompute_activations")
    recomputes = [config.memory.recompute_granularity] if fixed else ["none", "selective", "full"]
    for stage, offloaded, recompute in product(stages, offloads, recomputes):
        # Left to choose, it offloads only at stage 3, and on one rank has no other use for that stage.
        if len(stages) > 1 and (offloaded != (stage == 3) if copies == 1 else offloaded and stage < 3):
            continue
        if stage < 2 and (offloaded or config.memory.zero_shard_size):
            continue
        yield {"zero_stage": stage, "cpu_offload": offloaded, "recompute_granularity": recompute}


def layouts(
    given: Mapping[str, Any], vocab: int, gpus: int, machine: Machine, offload: bool = True, wide_tp: bool = False
) -> Iterator[Plan]:
    """Flags in `given` are held fixed. TP stays inside a node, unless `wide_tp`."""
    for flags, config in _context_layouts(given, resolve(given, gpus, vocab), machine, wide_tp):
        if config.grid.weight_copies % (config.memory.zero_shard_size or 1):
            continue
        rounds = config.dp * (config.parallel.pp if config.parallel.vpp > 1 else 1)
        share, spare = divmod(math.gcd(config.batch.global_batch_size, *config.batch.rampup_batch_size[:2]), rounds)
        micros = [given["micro_batch_size"]] if "micro_batch_size" in given else _divisors(share, _MOST_MICRO_BATCH)
        batches = [
            replace(config.batch, micro_batch_size=micro) for micro in micros if not spare and share % micro == 0
        ]
        stages = stages_of(config)
        for choice in _memory_choices(given, config, offload) if batches else ():
            chosen, parallel = flags | choice, config.parallel
            if choice["zero_stage"] == 1 and config.grid.weight_copies > 1:
                chosen["overlap_param_gather"] = given.get("overlap_param_gather", True)
                parallel = replace(parallel, overlap_param_gather=chosen["overlap_param_gather"])
            saving = replace(config.memory, **choice)
            paired = replace(parallel, overlap_moe_expert_parallel_comm=given.get(EP_OVERLAP, True))
            for batch in batches:
                trial = replace(config, parallel=paired, memory=saving, batch=batch)
                if not (overlap := {EP_OVERLAP: True} if trial.overlaps_ep else {}):
                    trial = replace(trial, parallel=parallel)
                yield _assess(trial, chosen | overlap | {"micro_batch_size": batch.micro_batch_size}, stages, machine)


def _assess(config: Config, flags: Flags, stages: list[StageShare], machine: Machine) -> Plan:
    needs = (memory.estimate(config, stage, machine) for stage in stages)
    need = max(needs, key=lambda need: need.with_room)
    fits = need.with_room <= machine.usable_bytes and need.host <= machine.gpu.host_memory_gib * 2**30
    return Plan(config, flags, need, timing.step_time(config, machine, stages), fits)


def headroom(plan: Plan, machine: Machine) -> int:
    return min(_ENOUGH_STEPS, int((1 - plan.memory.with_room / machine.usable_bytes) / _HEADROOM_STEP))


def complexity(plan: Plan) -> int:
    """How many things there are to go wrong."""
    parallel, saving = plan.config.parallel, plan.config.memory
    kinds = sum(size > 1 for size in (parallel.tp, parallel.cp, parallel.ep, parallel.pp, parallel.vpp))
    return kinds + min(saving.zero_stage, 2) + saving.cpu_offload + (saving.recompute_granularity != "none")


def ranked(given: Mapping[str, Any], vocab: int, gpus: int, machine: Machine, wide_tp: bool = False) -> list[Plan]:
    """Those that fit come first. Ties with the fastest go by headroom and simplicity, and the rest by speed."""

    def standing(plan: Plan) -> tuple[bool, bool]:
        return not plan.fits, plan.config.parallel.tp > machine.gpus_per_node

    plans = sorted(layouts(given, vocab, gpus, machine, wide_tp=wide_tp), key=lambda p: (standing(p), p.time.total))
    if not plans or not plans[0].fits:
        return plans
    fastest = plans[0]
    tied = [p for p in plans if standing(p) == standing(fastest) and p.time.total <= (1 + TIE) * fastest.time.total]
    plans[: len(tied)] = sorted(tied, key=lambda plan: (-headroom(plan, machine), complexity(plan)))
    factor = fastest.tokens_per_s_per_gpu / published.best_speed(fastest.config, machine.gpu)
    return [replace(plan, time=plan.time.times(factor), held_back=factor) for plan in plans] if factor > 1 else plans


def fewest_gpus(given: Mapping[str, Any], vocab: int, gpus: int, machine: Machine) -> int | None:
    """More than `gpus`, and without offload: any number within a node, then whole nodes in growing steps."""
    node = machine.gpus_per_node
    least = 12 * architecture_of(resolve(given, vocab=vocab)).parameters / machine.usable_bytes
    nodes = sorted({factor * 2**power for factor in (1, 3, 5, 7) for power in range(18)})
    for count in [*range(1, node), *(node * n for n in nodes)]:
        if max(gpus, least) < count <= _MOST_GPUS and any(
            plan.fits for plan in layouts(given, vocab, count, machine, False)
        ):
            return count
    return None
