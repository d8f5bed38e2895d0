"""The network interface on which gloo listens.

Left alone, gloo takes the address of the host's name. On many systems that is loopback, which no other node reaches.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from megatron_ext.runtime.ranks import Ranks


def choose(ranks: Ranks, store: dist.Store) -> None:
    """Take the one that leads to the store, unless the user has named one. All ranks must call it."""
    own = theirs = "127.0.0.1"
    if ranks.launcher not in ("none", "nproc"):
        own, theirs = _route(ranks.address, ranks.port)
        if not ipaddress.ip_address(own).is_loopback:
            store.set("route/store address", theirs)
        if store.add("route/ranks", 1) == ranks.size:
            store.compare_set("route/store address", "", theirs)
        if ipaddress.ip_address(own).is_loopback:
            # The store's own node, which must listen where the other nodes have found it.
            own, _ = _route(store.get("route/store address").decode(), ranks.port)
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _route(host: str, port: int) -> tuple[str, str]:
    """This end's address and the other's, on a connection to the store."""
    with socket.create_connection((host, port)) as connection:
        return connection.getsockname()[0], connection.getpeername()[0]
