"""Makes a request until the store answers it."""

import os
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from megatron_ext.common.objects import library
from megatron_ext.common.objects.failures import NoBucket, Unreachable, WrongCredentials, translated
from megatron_ext.common.objects.library import LONGEST_PAUSE_SECONDS, PATIENCE_SECONDS, Use
from megatron_ext.common.objects.urls import split

T = TypeVar("T")
# For a bucket that has never answered, whose endpoint may well be wrong.
_FIRST_PATIENCE_SECONDS = 8
# Failures that lie further apart belong to two outages.
_GAP_SECONDS = 150


@dataclass
class _Outage:
    """All requests share one patience. Else a failed save and its clearing up would each wait in turn."""

    began: float
    seen: float


_answered: set[str] = set()
_outages: dict[str, _Outage] = {}
# Those under way, by process and bucket. A fork has not its parent's threads.
_probes: dict[tuple[int, str], Future[None]] = {}


def request(url: str, call: Callable[[Any, str], T], guard: Callable[[], None] = lambda: None) -> T:
    """`call` gets obstore's client and the key. `guard` runs before each try, and may raise."""
    bucket, key = split(url)
    if bucket not in _answered:
        _share_a_probe(url, bucket, key)
    return _repeat(url, call, Use.REQUEST, PATIENCE_SECONDS, guard)


def once(url: str, call: Callable[[], T]) -> T:
    try:
        return call()
    except Exception as error:
        failure = translated(error, url)
    raise failure  # outside the handler, so that it does not carry the original


def _share_a_probe(url: str, bucket: str, key: str) -> None:
    """Threads that come while one asks take its answer."""
    name, own = (os.getpid(), bucket), Future[None]()
    if (probe := _probes.setdefault(name, own)) is own:
        try:
            if bucket not in _answered:
                _probe(url, bucket, key)
            own.set_result(None)
        except BaseException as error:
            own.set_exception(error)
        del _probes[name]
    probe.result()


def _probe(url: str, bucket: str, key: str) -> None:
    """A GET, since the answer to a HEAD has no body that tells a missing bucket from a missing object."""
    library.require(url)

    def get(client: Any, _: str) -> None:
        client.get(key or "any", options={"range": (0, 1)})

    try:
        _repeat(url, get, Use.PROBE, _FIRST_PATIENCE_SECONDS, lambda: None)
    except (Unreachable, NoBucket, WrongCredentials):
        raise
    except OSError:
        pass
    _answered.add(bucket)


def _repeat(url: str, call: Callable[[Any, str], T], use: Use, patience: float, guard: Callable[[], None]) -> T:
    (bucket, key), pause = split(url), 0.1
    while True:
        guard()
        started = time.monotonic()
        try:
            result = once(url, lambda: call(library.own().client(bucket, use), key))
        except Unreachable:
            if note_outage(bucket, started) > patience:
                raise
        except OSError:
            _outages.pop(bucket, None)
            raise
        else:
            _outages.pop(bucket, None)
            return result
        time.sleep(random.SystemRandom().uniform(pause / 2, pause))
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def note_outage(bucket: str, started: float) -> float:
    """Of a request that has just failed. Returns how long the outage has lasted."""
    now, outage = time.monotonic(), _outages.get(bucket)
    began = min(outage.began, started) if outage and started - outage.seen < _GAP_SECONDS else started
    _outages[bucket] = _Outage(began, now)
    return now - began
