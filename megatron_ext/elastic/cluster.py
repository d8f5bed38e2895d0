"""The cluster's nodes: which are alive, what they have free, and whether they see the job's files."""

import logging
import socket
import time
from collections.abc import Mapping

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megatron_ext.common.errors import InputError, complain
from megatron_ext.common.text import printable
from megatron_ext.elastic.order import NodeCheck, Order, check_node
from megatron_ext.planner.hardware import GPU

_CONNECT_SECONDS = 10
# A node that could not take part is tried again after this long: its disks may have been mounted since.
_SHUNNED_SECONDS = 30


def connect(address: str) -> None:
    """Ray itself would try an address that does not answer for minutes."""
    host, _, port = address.rpartition(":")
    if address != "auto" and ("/" in host or not host or not port.isdecimal() or int(port) >= 2**16):
        raise InputError(f"--address {address} is neither `auto` nor the HOST:PORT that `ray start --head` printed")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, UnicodeError, RuntimeError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"--address {address}: {reason}; run this on a node of a running Ray cluster") from None


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


class Cluster:
    def __init__(self, order: Order, expected: dict[str, object], may_use_gpus: bool) -> None:
        self._order, self._expected, self._may_use_gpus = order, expected, may_use_gpus
        self._task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(check_node)
        # What a rank takes. The first nodes decide it, for good.
        self.resource = ""
        self.addresses: dict[str, str] = {}
        self.checks: dict[str, NodeCheck] = {}
        self.pending: dict[str, ray.ObjectRef] = {}
        self._shunned_until: dict[str, float] = {}
        # Until the first start, a node that sees other files stops the job. Later it is only left out.
        self.is_strict = True

    def name(self, node: str) -> str:
        address = self.addresses[node]
        return f"{self.checks[node].host} ({address})" if node in self.checks else address

    def slots(self, held: Mapping[str, int]) -> dict[str, int]:
        """The ranks that each sound node has room for, with those that this job holds. It waits for no node."""
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        self.addresses |= {key: node["NodeManagerAddress"] for key, node in alive.items()}
        for resource in ("GPU", "CPU") if self._may_use_gpus else ("CPU",):
            if not self.resource and any(node["Resources"].get(resource) for node in alive.values()):
                self.resource = resource
        self._collect_checks()
        free, slots = available_resources_per_node(), {}
        for key, node in alive.items():
            count = int(free.get(key, {}).get(self.resource, 0)) + held.get(key, 0)
            if not count or key in self.pending or time.monotonic() < self._shunned_until.get(key, 0):
                continue
            if key in self.checks and not self.checks[key].problem:
                slots[key] = min(count, int(node["Resources"][self.resource]))
            else:
                self.pending[key] = self._task.options(scheduling_strategy=on_node(key)).remote(
                    self._order, self._expected
                )
        return slots

    def smallest_gpu(self, nodes: Mapping[str, int]) -> GPU | None:
        cards = [gpu for node in nodes if (gpu := self.checks[node].gpu) and self.resource == "GPU"]
        return min(cards, key=lambda gpu: gpu.memory_gib, default=None)

    def shun(self, node: str) -> None:
        """Ray lists a dead node for some seconds more."""
        self._shunned_until[node] = time.monotonic() + _SHUNNED_SECONDS

    def _collect_checks(self) -> None:
        for node, task in list(self.pending.items()):
            if not ray.wait([task], timeout=0)[0]:
                continue
            del self.pending[node]
            try:
                found = ray.get(task)
            except ray.exceptions.RayTaskError as error:
                reason = str(error).strip().splitlines()[-1]
                found = NodeCheck("a node", None, f"cannot run megatron-ext ({reason})")
            except ray.exceptions.RayError:
                self.shun(node)
                continue
            is_news, self.checks[node] = found != self.checks.get(node), found
            if found.problem:
                problem = f"{self.name(node)} {found.problem}"
                if self.is_strict:
                    raise InputError(
                        f"{problem}; give all nodes the same software, and the same files at the same paths"
                    )
                if is_news:
                    complain(printable(f"warning: {problem}; it is left out until that is mended"))
                self.shun(node)
