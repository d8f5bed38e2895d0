"""The key-value store in which the ranks meet. It needs neither megatron-core nor a device."""

import os
from datetime import timedelta

import torch.distributed as dist

from megatron_ext.common.errors import RunError
from megatron_ext.config.schema import Config
from megatron_ext.runtime import interface
from megatron_ext.runtime.ranks import Ranks


def group_timeout(config: Config) -> timedelta:
    """Later than the watchdog's, which can say who is at fault."""
    return timedelta(minutes=config.faults.distributed_timeout_minutes + 1)


def connect(config: Config, ranks: Ranks) -> dist.Store:
    store = _open_store(config, ranks)
    interface.choose(ranks, store)
    return store


def rejoin(config: Config, ranks: Ranks, prefix: str) -> dist.Store:
    """For the child of a process that has connected. Under `prefix`, it meets none of an earlier child's keys."""
    store = dist.TCPStore(ranks.address, ranks.port, None, False, group_timeout(config))
    return dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{prefix}", store)


def _open_store(config: Config, ranks: Ranks) -> dist.Store:
    if ranks.size == 1:
        return dist.HashStore()
    timeout = group_timeout(config)
    try:
        if ranks.launcher == "torchrun":
            store, _, _ = next(dist.rendezvous("env://", ranks.rank, ranks.size, timeout=timeout))
            # torchrun keeps its store across restarts of the workers.
            return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        serves = ranks.rank == 0
        listen_fd = ranks.listen_fd if serves else None
        return dist.TCPStore(ranks.address, ranks.port, ranks.size, serves, timeout, master_listen_fd=listen_fd)
    except dist.DistError as error:
        raise RunError(
            f"rank {ranks.rank} on {ranks.host} could not meet the others at {ranks.address}:{ranks.port}: "
            f"{str(error).splitlines()[0]}; set MASTER_ADDR and MASTER_PORT to an address that all nodes reach"
        ) from None
