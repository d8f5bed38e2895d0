"""Two nodes on one machine: network namespaces that reach only each other, over a link that can be throttled."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

from benchmarks.shapes import Flags
from megatron_ext.config.parse import to_argv
from megatron_ext.metrics import records

_ADDRESSES, _DEVICE = ("10.9.0.1", "10.9.0.2"), "wire"


class TwoNodes:
    """It needs root, and Debian's iproute2."""

    def __init__(self) -> None:
        if os.geteuid():
            sys.exit("error: making a network namespace needs root")
        # A namespace lasts as long as its holder, which ends when its input closes.
        hold = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        self._holders = [subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in _ADDRESSES]
        if not all(holder.stdout and holder.stdout.readline() for holder in self._holders):
            sys.exit("error: no network namespace could be made; is iproute2 installed?")
        self._run(0, f"ip link add {_DEVICE} type veth peer name {_DEVICE} netns {self._holders[1].pid}")
        for node, address in enumerate(_ADDRESSES):
            self._run(node, f"ip address add {address}/24 dev {_DEVICE}")
            self._run(node, f"ip link set {_DEVICE} up")
        self._port = 29500

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for holder in self._holders:
            holder.communicate()

    def _enter(self, node: int) -> list[str]:
        return ["nsenter", f"--net=/proc/{self._holders[node].pid}/ns/net"]

    def _run(self, node: int, command: str) -> None:
        subprocess.run([*self._enter(node), *command.split()], check=True)

    def throttle(self, bits_per_s: float) -> None:
        """In each direction. With a burst of 64k or less the kernel cuts up TCP's packets, and that takes the cores."""
        for node in range(len(_ADDRESSES)):
            self._run(node, f"tc qdisc replace dev {_DEVICE} root tbf rate {bits_per_s:.0f}bit burst 80k latency 50ms")

    def train(self, flags: Flags) -> tuple[list[records.Record], str]:
        """Under torchrun, with one rank and one core for each node. Returns the records and the log."""
        self._port += 1
        cores = sorted(os.sched_getaffinity(0))
        env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        torchrun += [f"--master-addr={_ADDRESSES[0]}", f"--master-port={self._port}"]
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("a+") as log:
            metrics = Path(folder, "metrics.jsonl")
            job = ["-m", "megatron_ext", "train", *to_argv(flags | {"metrics_file": metrics})]
            started = []
            for node in range(len(_ADDRESSES)):
                there = [*self._enter(node), "taskset", "--cpu-list", str(cores[node % len(cores)])]
                command = [*there, *torchrun, f"--node-rank={node}", *job]
                started.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            statuses = [process.wait() for process in started]
            log.seek(0)
            if any(statuses):
                raise RuntimeError(f"the nodes ended with {statuses}:\n{log.read()[-4000:]}")
            return list(records.read(metrics)), log.read()

    @property
    def sent_bytes(self) -> int:
        """By the first node, so far."""
        lines = Path(f"/proc/{self._holders[0].pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith(_DEVICE))
