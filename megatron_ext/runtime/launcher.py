"""`--nproc`: starts ranks on this machine, passes signals on to them, and leaves none behind."""

import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from typing import Any

from megatron_ext.common.errors import complain
from megatron_ext.runtime.ranks import Ranks

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)
# After a rank is killed, the others get this long to report where it was.
_GRACE_SECONDS = 8
_PR_SET_PDEATHSIG = 1
# The status with which all ranks hand a recipe over to the job of another phase. No user ever sees it.
NEXT_PHASE = 75


def stop_signals(exit_signal: str) -> set[signal.Signals]:
    """A hang-up too, unless `nohup` has it ignored."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return {*_STOP_SIGNALS, *hang_up, signal.Signals[exit_signal]}


def launch(count: int, work: Callable[[Ranks], int], fork: bool, exit_signal: str = "SIGTERM") -> int:
    """Forked ranks share the parent's imports and start at once. GPU ranks must start afresh."""
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    with socket.create_server(("127.0.0.1", 0), backlog=4 * count) as server:
        address = server.getsockname()
        ranks = {
            rank: context.Process(target=_rank, args=(work, Ranks(rank, count, rank, count, "nproc", *address), server))
            for rank in range(count)
        }
        _start(ranks.values(), fork, exit_signal)
    return _follow(ranks, exit_signal)


def run_as_child(ranks: Ranks, work: Callable[[Ranks], int], fork: bool, exit_signal: str) -> int:
    """One rank that a launcher has started. All that its work holds, a GPU's memory above all, goes with the child."""
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    _start([process := context.Process(target=_child, args=(work, ranks))], fork, exit_signal)
    return _follow({ranks.rank: process}, exit_signal)


def _start(processes: Iterable[Any], fork: bool, exit_signal: str) -> None:
    """A stop signal waits until each process listens for it. It would kill one that is still importing."""
    if not fork:
        resource_tracker.ensure_running()  # which lets signals through as it starts
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals(exit_signal))
    for process in processes:
        process.start()


def _follow(ranks: dict[int, Any], exit_signal: str) -> int:
    before: dict[int, Any] = {}

    def pass_on(number: int, frame: Any) -> None:
        for process in ranks.values():
            if process.exitcode is None:
                os.kill(process.pid, number)
        # The ranks may be past their last look, and the next phase must then stop.
        if callable(own := before.get(number)) and own is not signal.default_int_handler:
            own(number, frame)

    before |= {number: signal.signal(number, pass_on) for number in stop_signals(exit_signal)}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, before)
    try:
        return _supervise(ranks)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for process in ranks.values():
            process.kill()
            process.join()


def _supervise(ranks: dict[int, Any]) -> int:
    deadline = None
    while running := [process for process in ranks.values() if process.exitcode is None]:
        # A rank's children inherit its sentinel, so the wait alone may miss its end.
        wait([process.sentinel for process in running], 0.2)
        codes = {rank: process.exitcode for rank, process in ranks.items() if process.exitcode != NEXT_PHASE}
        killed = next((rank for rank, code in codes.items() if code and code < 0), None)
        if killed is not None and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
            name = signal.Signals(-codes[killed]).name
            hint = "; if the machine ran out of memory, see docs/memory.md" if name == "SIGKILL" else ""
            complain(f"error: rank {killed} was killed by {name}{hint}")
        if any(code and code > 0 for code in codes.values()) or (deadline and time.monotonic() > deadline):
            break
    ends = [process.exitcode for process in ranks.values()]
    if failures := [code for code in ends if code and code != NEXT_PHASE]:
        return next((code for code in failures if code > 0), 1)
    return NEXT_PHASE if NEXT_PHASE in ends else 0


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _child(work: Callable[[Ranks], int], ranks: Ranks) -> None:
    die_with_parent()
    sys.exit(work(ranks))


def _rank(work: Callable[[Ranks], int], ranks: Ranks, server: socket.socket) -> None:
    die_with_parent()
    listen_fd = server.detach() if ranks.rank == 0 else None
    server.close()
    sys.exit(work(replace(ranks, listen_fd=listen_fd)))
