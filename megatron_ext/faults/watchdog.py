"""Ends the job when a rank fails, dies or hangs, and has exactly one rank say why.

The ranks meet in the key-value store, from a thread of their own. No collective runs on the error path: the ranks
that it would wait for may be gone. While all is well, each thread only waits for an alarm, and costs the store nothing.
After the alarm every rank that is alive posts its stack at each beat.
"""

import faulthandler
import gc
import itertools
import json
import math
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import NoReturn, TypeVar

import torch.distributed as dist

from megatron_ext.common.errors import complain
from megatron_ext.common.text import ranges
from megatron_ext.parallel import pairing
from megatron_ext.runtime.ranks import Ranks

_BEAT_SECONDS = 0.5
# A rank whose beat stands still this long, once the job is in trouble, is dead or frozen.
_SILENCE_SECONDS = 5 * _BEAT_SECONDS
_BEATS_AFTER_SIGNAL = 20
_FRAMES = 12
# The store takes a timeout in milliseconds, which must fit in 32 bits.
_LONGEST_WAIT = timedelta(days=1)
_WAITING = (
    "torch/distributed/",
    "p2p_communication.py",
    ".wait(",
    ".tolist()",
    "_engine_run_backward",
    # For the sizes of EP's transfers, and on a CPU for the transfers themselves.
    "in read_counts",
    "in _wait_for_tstate_lock",
    "in join",
)

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class _Beat:
    """What a rank last posted. The defaults stand for one that has posted nothing."""

    number: int = 0
    host: str = "an unknown host"
    stack: str = ""


class Watchdog:
    def __init__(
        self, store: dist.Store, ranks: Ranks, timeout_seconds: float, signalled: Callable[[], bool] = bool
    ) -> None:
        self._signalled = signalled
        self._farewell: tuple[Callable[[], None], float] | None = None
        self._ranks, self._timeout = ranks, timeout_seconds
        # Connections of their own: the main thread's may be blocked in a wait.
        own: list[dist.Store] = [store.clone() if ranks.size > 1 else store for _ in range(2)]  # type: ignore[attr-defined]
        self._beat_store, self._store = own
        self._main = threading.get_ident()
        self._idle_beats, self._thawed_at = 0, -math.inf
        self._stopped, self._ending = threading.Event(), threading.Lock()
        self._first_host = ranks.address
        # A rank that crashes cannot answer the alarm, so it prints its own stack.
        faulthandler.enable(2, all_threads=False)
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._beat, self._watch)]
        for thread in self._threads:
            thread.start()

    def tick(self) -> None:
        """Tell that this rank is getting on with its work."""
        self._idle_beats = 0

    def before_leaving(self, action: Callable[[], None], seconds: float) -> None:
        """If the job fails, rank 0 gets this long for `action`. The others wait, as their exit would end it."""
        self._farewell = action, seconds

    def stop(self) -> None:
        self._stopped.set()
        _unless_stuck(self._raise_alarm)  # only that wakes the thread
        for thread in self._threads:
            thread.join(_SILENCE_SECONDS)

    def fail(self, message: str, status: int) -> NoReturn:
        """End the job for a fault of this rank's own."""
        self._end(lambda: message, status)

    def lost_contact(self, error: BaseException) -> NoReturn:
        """End the job after a failed transfer, which is nearly always the echo of another rank's fault."""
        time.sleep(_BEAT_SECONDS)
        own = f"error: rank {self._ranks.rank} on {self._ranks.host} lost contact with the others: {error}"
        self._end(lambda: self._silent_ranks()[0] or own, 1)

    def _raise_alarm(self) -> None:
        self._store.set("alarm", "")

    def _beat(self) -> None:
        with suppress(dist.DistError, RuntimeError):
            self._post(0, "")
            # The store lives in rank 0 and goes with it, so rank 1 keeps its host's name.
            if self._ranks.rank == 1:
                self._first_host = _Beat(**json.loads(self._beat_store.get("beat/0"))).host
            while not self._beat_store.check(["alarm"]):
                with suppress(dist.DistStoreError):  # the wait has timed out
                    self._beat_store.wait(["alarm"], _LONGEST_WAIT)
            for number in itertools.count(1):
                if self._stopped.is_set():
                    return
                self._post(number, _stack_of(pairing.working_thread() or self._main))
                if self._beat_store.check(["status"]) and self._ending.acquire(blocking=False):
                    self._leave(int(self._beat_store.get("status")))
                self._stopped.wait(_BEAT_SECONDS)
        if not self._stopped.wait(_BEAT_SECONDS):
            self._end(self._first_rank_gone, 1)

    def _post(self, number: int, stack: str) -> None:
        beat = asdict(_Beat(number, self._ranks.host, stack))
        self._beat_store.set(f"beat/{self._ranks.rank}", json.dumps(beat))

    def _watch(self) -> None:
        # Beats are counted, not timed, so that a job that was suspended as a whole goes on.
        before = time.monotonic()
        while not self._stopped.wait(_BEAT_SECONDS):
            if time.monotonic() - before > _SILENCE_SECONDS:
                self._thawed_at = time.monotonic()
            before = time.monotonic()
            self._idle_beats += 1
            if self._idle_beats * _BEAT_SECONDS > self._timeout:
                self._end(self._explain_stall, 1)
            # srun answers a rank's death with TERM, and soon after with KILL. NCCL would not notice in time.
            elif self._ranks.rank == 0 and self._signalled() and self._idle_beats == _BEATS_AFTER_SIGNAL:
                silent = _unless_stuck(lambda: self._silent_ranks()[0], 4 * _SILENCE_SECONDS)
                if silent and not self._ending.locked() and not self._store.check(["failures"]):
                    _print(silent)

    def _end(self, explain: Callable[[], str], status: int) -> NoReturn:
        self._ending.acquire()
        first = _unless_stuck(lambda: self._store.add("failures", 1) == 1, 2 * _SILENCE_SECONDS)
        if first:
            _unless_stuck(self._raise_alarm)
            _print(_unless_stuck(explain, 4 * _SILENCE_SECONDS) or self._first_rank_gone())
            _unless_stuck(lambda: self._store.set("status", str(status)))
        elif first is None:
            time.sleep(0 if self._ranks.rank <= 1 else _SILENCE_SECONDS)
            # A rank that wakes from a freeze to find the others gone is the cause, and has been named already.
            if self._ranks.rank <= 1 and time.monotonic() - self._thawed_at > _SILENCE_SECONDS:
                _print(self._first_rank_gone() if self._ranks.rank else explain())
        else:
            status = _unless_stuck(lambda: int(self._store.get("status")), 6 * _SILENCE_SECONDS) or status
        self._leave(status)

    def _leave(self, status: int) -> NoReturn:
        if self._farewell:
            action, seconds = self._farewell
            if self._ranks.rank:
                _unless_stuck(lambda: self._store.wait(["farewell"]), seconds)
            else:
                _unless_stuck(action, seconds)
                _unless_stuck(lambda: self._store.set("farewell", ""))
        # The store must outlast the others' next look at it, or they would take rank 0 for the cause.
        time.sleep(4 * _BEAT_SECONDS if self._ranks.rank == 0 and self._ranks.size > 1 else 0)
        os._exit(status)

    def _first_rank_gone(self) -> str:
        return _dead_or_frozen({0: self._first_host})

    def _beats(self) -> dict[int, _Beat]:
        keys = {rank: f"beat/{rank}" for rank in range(self._ranks.size)}
        posted = {rank: json.loads(self._store.get(key)) for rank, key in keys.items() if self._store.check([key])}
        return {rank: _Beat(**posted.get(rank, {})) for rank in keys}

    def _silent_ranks(self) -> tuple[str, dict[int, _Beat]]:
        self._raise_alarm()
        before = self._beats()
        time.sleep(_SILENCE_SECONDS)
        after = self._beats()
        silent = {rank: beat.host for rank, beat in after.items() if beat.number == before[rank].number}
        return _dead_or_frozen(silent) if silent else "", after

    def _explain_stall(self) -> str:
        message, beats = self._silent_ranks()
        if message:
            return message
        places = defaultdict(list)
        for rank, beat in beats.items():
            places[beat.stack].append(rank)

        def waits(stack: str) -> bool:
            return any(sign in stack[stack.rfind('  File "') :] for sign in _WAITING)

        # A rank that is not in a transfer is the one that the others wait for.
        likeliest = sorted(places, key=lambda stack: (waits(stack), len(places[stack])))
        lines = [f"error: no progress for {self._timeout:g} s (--distributed-timeout-minutes)"]
        for stack in likeliest[:3]:
            first, state = places[stack][0], "waiting" if waits(stack) else "stuck"
            others = f" (as are {ranges(places[stack][1:])})" if places[stack][1:] else ""
            lines.append(f"rank {first} on {beats[first].host} is {state}{others} at:\n{stack.rstrip()}")
        return "\n".join(lines)


def _stack_of(thread: int) -> str:
    """No garbage is collected while the other thread's frames are read.

    Python 3.11 may collect whenever it makes a frame object. Under its lock on the threads it then deadlocks. Later
    in the walk a finalizer can let the thread run on and return, and the new object points to freed memory.
    """
    collects = gc.isenabled()
    gc.disable()
    frame = sys._current_frames().get(thread)
    innermost = list(itertools.islice(traceback.walk_stack(frame), _FRAMES)) if frame else []
    if collects:
        gc.enable()
    return "".join(traceback.StackSummary.extract(reversed(innermost)).format())


def _dead_or_frozen(hosts: dict[int, str]) -> str:
    first, *rest = hosts
    others = f", as are ranks {ranges(rest)}" if rest else ""
    return f"error: rank {first} on {hosts[first]} is dead or frozen{others}"


def _unless_stuck(action: Callable[[], Outcome], seconds: float = _SILENCE_SECONDS) -> Outcome | None:
    """The action's result, or None if the store is gone or does not answer."""
    result = []

    def run() -> None:
        with suppress(dist.DistError, RuntimeError):
            result.append(action())

    thread = threading.Thread(target=run, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the rank has run out of memory, and has none for a thread's stack
        run()
    else:
        thread.join(seconds)
    return result[0] if result else None


def _print(message: str) -> None:
    """On a terminal, below the progress bar."""
    complain(("\n" if os.isatty(2) else "") + message)
