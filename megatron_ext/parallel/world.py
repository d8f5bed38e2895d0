"""This rank's place among the others: its device and its process groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_ext.config.grid import Coordinates, Grid
from megatron_ext.config.schema import Config
from megatron_ext.runtime import device as devices
from megatron_ext.mcore import patches
from megatron_ext.runtime.meeting import group_timeout
from megatron_ext.runtime.ranks import Ranks


@dataclass(frozen=True)
class World:
    """This rank, its device, and the groups that it belongs to."""

    ranks: Ranks
    device: torch.device
    tp: dist.ProcessGroup
    pp: dist.ProcessGroup
    # The ranks that hold the same weights, and those that hold the same experts.
    dp: dist.ProcessGroup
    expert_dp: dist.ProcessGroup
    # The first and last stage, which both hold a tied embedding. None elsewhere.
    embedding: dist.ProcessGroup | None
    # All ranks, over gloo, for Python objects: it costs no GPU memory and never waits for the GPU.
    host: dist.ProcessGroup
    grid: Grid

    @property
    def place(self) -> Coordinates:
        return self.grid.coordinates(self.rank)

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def size(self) -> int:
        return self.ranks.size

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints and logs."""
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host)
        return values

    def gather_numbers(self, values: list[float]) -> np.ndarray:
        """A row for each rank. Unlike `gather`, it costs one transfer and no pickling."""
        table = torch.empty(self.size, len(values), dtype=torch.float64, device=devices.HOST)
        dist.all_gather_into_tensor(table, table.new_tensor([values]), group=self.host)
        return table.numpy()

    def sum_numbers(self, values: np.ndarray) -> np.ndarray:
        """Over all ranks, by the host's network."""
        total = torch.tensor(values, dtype=torch.float64, device=devices.HOST)
        if self.size > 1:
            dist.all_reduce(total, group=self.host)
        return total.numpy()

    def broadcast(self, value: Any) -> Any:
        """The leader's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.host)
        return values[0]


@contextmanager
def join(config: Config, ranks: Ranks, device: torch.device, store: dist.Store, backend: str = "") -> Iterator[World]:
    timeout, parallel = group_timeout(config), config.parallel
    devices.prepare_transfers(device)
    dist.init_process_group(
        backend or devices.backend(device), store=store, rank=ranks.rank, world_size=ranks.size, timeout=timeout
    )
    with patches.only_needed_groups():
        parallel_state.initialize_model_parallel(
            parallel.tp,
            parallel.pp,
            parallel.vpp if parallel.vpp > 1 else None,
            distributed_timeout_minutes=timeout.total_seconds() / 60,
            context_parallel_size=parallel.cp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=1 if config.model.num_experts else None,
            create_gloo_process_groups=False,
        )
    yield World(
        ranks,
        device,
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        dp=parallel_state.get_data_parallel_group(with_context_parallel=True),
        expert_dp=parallel_state.get_expert_data_parallel_group(),
        embedding=parallel_state.get_embedding_group(check_initialized=False) if parallel.pp > 1 else None,
        host=dist.new_group(backend=backend or "gloo", timeout=timeout),
        grid=config.grid,
    )
    # Not on the error path, where the other ranks may never get here.
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
