"""Which layers each pipeline stage holds, and a layout in words."""

from megatron_ext.config.layout_flags import Parallel
from megatron_ext.config.schema import Config


def stage_layers(num_layers: int, parallel: Parallel) -> list[list[range]] | None:
    """For each pipeline rank, the layers of each of its chunks. None if the layers do not split that way."""
    pp, vpp = parallel.pp, parallel.vpp
    slots = parallel.slots(num_layers)
    if pp * vpp > slots:
        return None
    ends = {0: parallel.decoder_first_pipeline_num_layers, pp - 1: parallel.decoder_last_pipeline_num_layers}
    fixed = {rank: layers for rank, layers in ends.items() if layers}
    left, others = slots - sum(fixed.values()), pp - len(fixed)
    per_rank = [fixed.get(rank) or left // others for rank in range(pp)]
    if sum(per_rank) != slots or any(layers < 1 or layers % vpp for layers in per_rank):
        return None
    if parallel.num_layers_per_virtual_pipeline_stage not in (0, per_rank[0] // vpp):
        return None
    counts = [layers // vpp for layers in per_rank] * vpp
    if parallel.account_for_embedding_in_pipeline_split:
        counts[0] -= 1
    if parallel.account_for_loss_in_pipeline_split:
        counts[-1] -= 1
    chunks, start = [], 0
    for count in counts:
        chunks.append(range(start, start + count))
        start += count
    return [chunks[rank::pp] for rank in range(pp)]


def describe_layout(config: Config) -> str:
    parallel, memory = config.parallel, config.memory
    tensor = f"TP {parallel.tp} (sequence parallel)" if parallel.sequence_parallel else f"TP {parallel.tp}"
    pipeline = f"PP {parallel.pp} (VPP {parallel.vpp})" if parallel.vpp > 1 else f"PP {parallel.pp}"
    groups = f" in groups of {config.shard_size}" if 1 < config.shard_size < config.grid.weight_copies else ""
    tensor += f" × CP {parallel.cp}" if parallel.cp > 1 else ""
    experts = f", EP {parallel.ep}" if parallel.ep > 1 else ""
    parts = [f"{tensor} × {pipeline} × DP {config.dp}{experts}", f"ZeRO stage {memory.zero_stage}{groups}"]
    if memory.cpu_offload:
        parts.append("offload")
    if memory.recompute_granularity != "none":
        parts.append(f"{memory.recompute_granularity} recomputation")
    return ", ".join(parts)
