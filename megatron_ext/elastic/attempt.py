"""One start of the trainer on a fixed set of nodes."""

import math
import signal
import sys
import time
from contextlib import suppress

import ray
from ray.actor import ActorHandle

from megatron_ext.common.errors import InputError, flush_or_drop_output
from megatron_ext.elastic.cluster import Cluster, on_node
from megatron_ext.elastic.node import News, Node
from megatron_ext.elastic.order import Order

_HIRE_SECONDS, _END_SECONDS = 60, 10
# After a rank or a node is lost, the others get this long to report it and to close their logs.
_GRACE_SECONDS = 15


class Attempt:
    def __init__(self, order: Order, cluster: Cluster, placed: dict[str, int]) -> None:
        self.placed, self.size, self._order, self._cluster = placed, sum(placed.values()), order, cluster
        # As the trainer last reported them.
        self.state, self.saved = "starting", 0
        # The first thing that went wrong.
        self.failure = ""
        self._exits: dict[int, int] = {}
        self._polls: dict[ray.ObjectRef, str] = {}
        self._deadline = math.inf
        self._actors: dict[str, ActorHandle] = {}
        on_gpu = cluster.resource == "GPU"
        for node, count in placed.items():
            resources = {"num_gpus": count, "num_cpus": 0} if on_gpu else {"num_cpus": count}
            actor = ray.remote(Node).options(scheduling_strategy=on_node(node), **resources)
            self._actors[node] = actor.remote(on_gpu)

    def start(self) -> bool:
        """False if a node has gone, or has been taken by another job, since it was counted."""
        ports, deadline = {}, time.monotonic() + _HIRE_SECONDS
        for node, answer in {node: actor.free_port.remote() for node, actor in self._actors.items()}.items():
            try:
                ports[node] = ray.get(answer, timeout=max(1, deadline - time.monotonic()))
            except ray.exceptions.RayError:
                self._cluster.shun(node)
                return False
        leader, first = next(iter(self.placed)), 0
        for node, count in self.placed.items():
            actor, ranks = self._actors[node], range(first, first + count)
            actor.start.remote(self._order, ranks, self.size, self._cluster.addresses[leader], ports[leader])
            self._polls[actor.poll.remote()] = node
            first += count
        return True

    @property
    def is_over(self) -> bool:
        """The trainer's ranks fail together, once the cause is printed. So one failure stands for all."""
        failed = any(code > 0 for code in self._exits.values())
        return failed or len(self._exits) == self.size or not self._polls or time.monotonic() > self._deadline

    @property
    def is_refused(self) -> bool:
        return self.state == "refused" or InputError.status in self._exits.values()

    def follow(self) -> None:
        """Take in what the nodes have to tell, and pass their output on."""
        answered, _ = ray.wait(list(self._polls), num_returns=len(self._polls), timeout=0.5)
        for poll in answered:
            node = self._polls.pop(poll)
            try:
                self._take(node, ray.get(poll))
            except ray.exceptions.RayError:
                self._fail(f"the ranks on {self._cluster.name(node)} were lost")
            else:
                self._polls[self._actors[node].poll.remote()] = node

    def _take(self, node: str, news: News) -> None:
        for stream, lines in ((sys.stdout, news.output), (sys.stderr, news.errors)):
            with suppress(OSError):  # a closed terminal or a full disk must not end the run
                stream.buffer.write(lines)
                stream.flush()
        if news.status and self.state != "refused":
            self.state, self.saved = news.status[0], int(news.status[1])
        self._exits |= news.exits
        for rank, code in news.exits.items():
            if code < 0:
                self._fail(f"rank {rank} on {self._cluster.name(node)} was killed by {signal.Signals(-code).name}")

    def _fail(self, cause: str) -> None:
        self.failure = self.failure or cause
        self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)

    def ask_to_save(self) -> None:
        for actor in self._actors.values():
            actor.ask_to_save.remote()

    def end(self) -> None:
        # Twice: a poll that was on its way may be older than another node's news of the end.
        for _ in range(2):
            if self._polls:
                self.follow()
        ends = [actor.end.remote() for actor in self._actors.values()]
        ray.wait(ends, num_returns=len(ends), timeout=_END_SECONDS)
        for actor in self._actors.values():
            ray.kill(actor)
        flush_or_drop_output()
