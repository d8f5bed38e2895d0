"""Where megatron-core has no public way. `tests/unit/test_patches.py` fails when one is no longer needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state


@contextmanager
def only_needed_groups() -> Iterator[None]:
    """Make one process group for each set of ranks.

    megatron-core makes some twenty kinds of group, most with the same members as another or with one member, and
    every rank takes part in making each group of each other rank. That start-up grows with the cluster.
    """
    create, rank = parallel_state.create_group, dist.get_rank()
    alone = dist.new_group([rank], use_local_synchronization=True)
    made: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def create_own(ranks: list[int], **options: Any) -> dist.ProcessGroup | None:
        if len(ranks) == 1:
            return alone if ranks[0] == rank else None
        if options.get("group_desc") in ("EXPERT_MODEL_PARALLEL_GROUP", "CONTEXT_PARALLEL_GROUP"):
            # A layer waits for its all-to-all, which must not queue behind a transfer that is meant to overlap.
            return create(ranks, **options)
        if tuple(ranks) not in made:
            made[tuple(ranks)] = create(ranks, **options)
        return made[tuple(ranks)]

    parallel_state.create_group = create_own
    try:
        yield
    finally:
        parallel_state.create_group = create


def optimizer_range(optimizer: Any, parameter: torch.Tensor) -> range:
    """The elements of a flattened weight that this rank's `DistributedOptimizer` owns. It has no public accessor."""
    if parameter not in optimizer.model_param_gbuf_map:
        return range(0)
    owned = optimizer._get_model_param_range_map(parameter)["param"]
    return range(owned.start, owned.end)
