"""The Ray actor of one node. Its ranks are the unchanged trainer, as child processes with torchrun's variables."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.elastic.order import Order
from megatron_ext.runtime.launcher import die_with_parent

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class News:
    # The whole lines that the ranks have written since the last poll.
    output: bytes
    errors: bytes
    # By rank, of those that have ended.
    exits: dict[int, int]
    # The words of the trainer's status file.
    status: list[str]


class Node:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._folder = Path(tempfile.mkdtemp(prefix="megatron-ext-"))
        self._ranks: dict[int, subprocess.Popen] = {}
        self._unread = {"output": 0, "errors": 0}

    def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return probe.getsockname()[1]

    def start(self, order: Order, ranks: range, size: int, address: str, port: int) -> None:
        """The order holds keys. It comes with this call, since Ray's head stores the arguments of a constructor."""
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": len(ranks), "MASTER_ADDR": address, "MASTER_PORT": port}
        env = order.env | {"MEGATRON_EXT_STATUS_FILE": str(self._folder / "status"), "OMP_NUM_THREADS": "1"}
        if self._on_gpu:
            del env["OMP_NUM_THREADS"]  # the trainer shares out the node's cores
        else:
            env["CUDA_VISIBLE_DEVICES"] = ""
        with open(self._folder / "output", "ab") as output, open(self._folder / "errors", "ab") as errors:
            for rank in ranks:
                place = shared | {"RANK": rank, "LOCAL_RANK": rank - ranks.start}
                self._ranks[rank] = subprocess.Popen(
                    [sys.executable, "-m", "megatron_ext", "train", *order.argv],
                    cwd=order.folder,
                    env=env | {name: str(value) for name, value in place.items()},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    start_new_session=True,
                    preexec_fn=die_with_parent,
                )

    def poll(self) -> News:
        time.sleep(_POLL_SECONDS)
        # The exits first, so that all that those ranks wrote comes with them.
        exits = {rank: code for rank, process in self._ranks.items() if (code := process.poll()) is not None}
        status = self._folder / "status"
        words = status.read_text().split() if status.exists() else []
        return News(self._new_lines("output"), self._new_lines("errors"), exits, words)

    def _new_lines(self, name: str) -> bytes:
        with open(self._folder / name, "rb") as file:
            file.seek(self._unread[name])
            written = file.read()
        lines = written[: written.rfind(b"\n") + 1]
        self._unread[name] += len(lines)
        return lines

    def ask_to_save(self) -> None:
        for process in self._ranks.values():
            process.send_signal(signal.SIGUSR1)

    def end(self) -> None:
        """The ranks' own children go too: data loaders and W&B's service."""
        for process in self._ranks.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
