"""Reasons to stop early. Ranks notice them at different moments, so they share them, in the step's one exchange."""

import os
import signal
import time
from collections.abc import Set
from contextlib import suppress
from enum import Enum
from types import FrameType
from typing import NamedTuple

from megatron_ext.config.run_flags import Faults
from megatron_ext.runtime.launcher import stop_signals


class StopReason(Enum):
    """Each value completes "stopped after iteration N, ..."."""

    SIGNAL = "on a signal"
    EXIT_INTERVAL = "at --exit-interval"
    EXIT_DURATION = "at --exit-duration-in-mins"
    TIME_LIMIT = "before the job's time limit"
    UNREADABLE_DATA = "as its data cannot be read"


class StopRequests(NamedTuple):
    """What one rank has noticed or, after the exchange, what any rank has."""

    signal: bool
    exit_duration: bool
    time_limit: bool
    unreadable_data: bool

    @classmethod
    def among(cls, names: Set[str]) -> "StopRequests":
        return cls(*(field in names for field in cls._fields))


class Stopping:
    def __init__(self) -> None:
        self.started = self.phase_started = time.perf_counter()
        self._signalled: float | None = None
        self._allowed = float("inf")
        with suppress(KeyError, ValueError):
            self._allowed = float(os.environ["SLURM_JOB_END_TIME"]) - time.time()

    def listen(self, exit_signal: str = "SIGTERM") -> None:
        for number in stop_signals(exit_signal):
            signal.signal(number, self._hear)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals(exit_signal))

    def was_signalled(self) -> bool:
        return self._signalled is not None

    def _hear(self, number: int, frame: FrameType | None) -> None:
        now = time.perf_counter()
        if self._signalled is None:
            self._signalled = now
        # One Ctrl-C reaches a rank twice, from the terminal and from its launcher. A later one means "at once".
        elif number == signal.SIGINT and now - self._signalled > 2:
            os._exit(128 + number)

    def requests(self, settings: Faults, step_seconds: float, unreadable_data: bool) -> StopRequests:
        """This rank's, at this moment."""
        elapsed, minutes = time.perf_counter() - self.started, settings.exit_duration_in_mins
        margin = min(60 * settings.exit_margin_in_mins, self._allowed / 4) + step_seconds
        return StopRequests(
            signal=self.was_signalled(),
            exit_duration=bool(minutes and elapsed > 60 * minutes),
            time_limit=elapsed + margin > self._allowed,
            unreadable_data=unreadable_data,
        )


def reason_after_step(requests: StopRequests, iteration: int, settings: Faults) -> StopReason | None:
    if requests.signal:
        return StopReason.SIGNAL
    if requests.exit_duration:
        return StopReason.EXIT_DURATION
    if requests.time_limit:
        return StopReason.TIME_LIMIT
    if settings.exit_interval and iteration % settings.exit_interval == 0:
        return StopReason.EXIT_INTERVAL
    return None
