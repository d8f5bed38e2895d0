"""Which rank this process is, from what its launcher left in the environment. No torch import."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from megatron_ext.common.errors import InputError


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # "none", "nproc", "torchrun", "srun" or "mpirun".
    launcher: str = "none"
    address: str = "127.0.0.1"
    port: int = 0
    # Under --nproc, rank 0 serves the store on a socket that its parent has bound.
    listen_fd: int | None = None

    @property
    def host(self) -> str:
        return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def host_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def rank_cores(ranks: Ranks, env: Mapping[str, str] = os.environ) -> int:
    """One rank's share of its node's cores."""
    if ranks.launcher == "srun":
        # The step's, whether or not srun has bound each task to its own.
        return max(1, min(host_cores(), int(env.get("SLURM_CPUS_ON_NODE", host_cores())) // ranks.local_size))
    return max(1, host_cores() // ranks.local_size)


def from_environment(env: Mapping[str, str] = os.environ) -> Ranks:
    try:
        # Enroot's hook sets torchrun's variables from SLURM's, but for LOCAL_WORLD_SIZE.
        hooked = "LOCAL_WORLD_SIZE" not in env and _repeats_slurm(env)
        if "RANK" in env and "WORLD_SIZE" in env and not hooked:
            if int(env["WORLD_SIZE"]) > 1:
                local_rank = int(env.get("LOCAL_RANK", 0))
                local_size = env.get("LOCAL_WORLD_SIZE") or env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or local_rank + 1
                place = int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, int(local_size)
                return Ranks(*place, "torchrun", env["MASTER_ADDR"], int(env["MASTER_PORT"]))
        elif int(env.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
            rank, size, local_rank, local_size = (
                int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
            )
            return Ranks(rank, size, local_rank, local_size, "mpirun", env["MASTER_ADDR"], int(env["MASTER_PORT"]))
        # A batch script has SLURM_PROCID too; only a step that srun started has its own count of tasks.
        elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            return _from_slurm(env)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"the launcher's environment is incomplete or malformed ({error}); start with --nproc, torchrun or srun, "
            "or under mpirun export MASTER_ADDR and MASTER_PORT"
        ) from None
    return Ranks()


def _repeats_slurm(env: Mapping[str, str]) -> bool:
    """Whether torchrun's variables, if any, say what srun's do."""
    pairs = (("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    return all(env.get(torchruns) == env.get(sruns) for torchruns, sruns in pairs)


def _from_slurm(env: Mapping[str, str]) -> Ranks:
    # "2(x3),1" is two tasks on each of three nodes, then one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    # Below the ports that Linux hands out by itself. Jobs that share a node have different ids.
    port = 20_000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env.get("SLURM_STEP_ID", 0))) % 12_000
    return Ranks(
        rank=int(env["SLURM_PROCID"]),
        size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=tasks[int(env["SLURM_NODEID"])],
        launcher="srun",
        address=env.get("MASTER_ADDR") or _first_node_address(env),
        port=int(env.get("MASTER_PORT", port)),
    )


def _first_node_address(env: Mapping[str, str]) -> str:
    name = first_host(env["SLURM_STEP_NODELIST"])
    try:
        socket.getaddrinfo(name, None)
    except OSError:
        # A node's name in SLURM need not be a host's name. A batch script runs srun on the first node.
        return env.get("SLURM_LAUNCH_NODE_IPADDR", name)
    return name


def first_host(nodelist: str) -> str:
    """`gpu[03-05,9],x1` starts with `gpu03`. Inside a container there is no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


@cache
def this_kernel() -> str:
    """It differs between machines, and after each restart."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
