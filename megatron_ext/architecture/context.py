"""Context parallelism: which of its two forms a run takes, and which tokens of a sample each rank has."""

from megatron_ext.architecture.from_flags import architecture_of
from megatron_ext.config.schema import Config


def heads_divide(config: Config) -> bool:
    """Among TP × CP ranks. A plugin's part that does not tell its `heads` is taken to have one."""
    ranks = config.parallel.tp * config.parallel.cp
    parts = [block.attention for block, _ in architecture_of(config).kinds if block.attention and not block.recurrent]
    return all(getattr(part, "heads", getattr(part.unwrapped, "heads", 1)) % ranks == 0 for part in parts)


def gathers_keys(config: Config) -> bool:
    """Else the ranks trade tokens for heads, which sends no more with more ranks and keeps no whole sample."""
    parallel = config.parallel
    return parallel.cp > 1 and (parallel.cp_form == "allgather" if parallel.cp_form else not heads_divide(config))


def own_runs(config: Config, rank: int) -> list[range]:
    """A late query sees more keys than an early one. So a rank that gathers them has an early run and a late one."""
    cp, length = config.parallel.cp, config.model.seq_length
    numbers = [rank, 2 * cp - 1 - rank] if gathers_keys(config) else [rank]
    size = length // (cp * len(numbers))
    return [range(number * size, (number + 1) * size) for number in numbers]
