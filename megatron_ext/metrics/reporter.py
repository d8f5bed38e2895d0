"""Sends each record to every place that wants it. No failure of one of them stops training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from megatron_ext.common.errors import complain, flush_or_drop_output
from megatron_ext.common.text import printable
from megatron_ext.config.schema import Config
from megatron_ext.metrics.console import Console
from megatron_ext.metrics.records import MetricsFile, Record


class Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class Dashboard(Sink, Protocol):
    """A sink that holds records back, and so must also be closed when the run fails."""

    def abort(self) -> None: ...


class Reporter:
    """On all ranks but rank zero, it does nothing."""

    def __init__(self, config: Config, is_rank_zero: bool, phase: str = "") -> None:
        self._of_the_phase = {"phase": phase} if phase else {}
        self._console = Console(config.logging, config.evaluation.multiple_validation_sets) if is_rank_zero else None
        self._sinks: dict[str, Sink] = {"the terminal": self._console} if self._console else {}
        self._failed: set[str] = set()
        if config.logging.metrics_file:
            self.add("--metrics-file", lambda: MetricsFile(config.logging.metrics_file))

    def add(self, name: str, make: Callable[[], Sink]) -> None:
        if self._console:
            with self._guarded(name):
                self._sinks[name] = make()

    def say(self, text: str) -> None:
        if self._console:
            with self._guarded("the terminal"):
                self._console.say(text)

    def write(self, record: Record) -> None:
        for name, sink in self._sinks.items():
            with self._guarded(name):
                sink.write(record | self._of_the_phase)

    def close(self) -> None:
        for name, sink in self._sinks.items():
            with self._guarded(name):
                sink.close()
        flush_or_drop_output()

    def abort(self) -> None:
        """Close the dashboards of a run that has failed. The main thread may be stuck, or may still be logging."""
        sinks, self._sinks = self._sinks, {}
        for name, sink in sinks.items():
            if isinstance(sink, Dashboard):
                with self._guarded(name):
                    sink.abort()

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Said once. The sink is tried again with each record, since a full disk may be cleared.
            if name not in self._failed:
                self._failed.add(name)
                complain(printable(f"warning: logging to {name} failed, and training goes on: {error}"))
