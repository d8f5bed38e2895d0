import gc
import json
import resource
import sys
import threading
import time
import traceback

import psutil
import torch.distributed as dist

from megatron_ext.faults.watchdog import Watchdog
from megatron_ext.runtime.ranks import Ranks
from tests.processes import Process


def alarmed_store():
    store = dist.HashStore()
    store.set("alarm", "")
    return store


def posted_stack(store):
    while not (stack := json.loads(store.get("beat/0"))["stack"]):
        time.sleep(0.01)
    return stack


def test_the_store_hears_nothing_of_a_rank_until_there_is_an_alarm():
    def watch():
        store, calls = dist.HashStore(), []

        class Counting:
            def __getattr__(self, name):
                calls.append(name)
                return getattr(store, name)

        watchdog = Watchdog(Counting(), Ranks(), 600)
        while "wait" not in calls:
            time.sleep(0.01)
        time.sleep(1.2)
        assert calls == ["set", "check", "wait"]
        store.set("alarm", "")
        assert "in watch" in posted_stack(store)
        watchdog.stop()

    Process(watch).wait()


def test_a_collection_during_a_beat_does_not_deadlock():
    def watch():
        kept = []

        def after_collection(phase, info):
            """Takes the interpreter's lock on its threads, as a thread's start does, and has the next one come soon."""
            threading.local()
            kept.extend([] for _ in range(3))

        store = alarmed_store()
        gc.freeze()
        gc.callbacks.append(after_collection)
        gc.set_threshold(1, 10**6, 10**6)
        watchdog = Watchdog(store, Ranks(), 600)
        assert "in watch" in posted_stack(store)
        watchdog.stop()
        assert gc.isenabled()
        gc.disable()

    Process(watch).wait()


def test_a_beat_survives_the_return_of_the_calls_that_it_lists():
    def watch():
        kept, store = [], alarmed_store()
        may_return, returned = threading.Event(), threading.Event()

        def during_collection(phase, info):
            """Lets the main thread run on, as a finalizer that closes a file does, and has the next one come soon."""
            kept.extend([] for _ in range(3))
            if sys._getframe(1).f_code is traceback.walk_stack.__code__:
                may_return.set()
                returned.wait()

        def descend(depth):
            """So deep that Python unmaps the memory of these frames when they return."""
            if depth:
                return descend(depth - 1)
            gc.set_threshold(1, 10**6, 10**6)
            watchdog = Watchdog(store, Ranks(), 600)
            may_return.wait(2)
            return watchdog

        gc.freeze()
        gc.callbacks.append(during_collection)
        watchdog = descend(500)
        returned.set()
        assert "test_watchdog.py" in posted_stack(store)
        watchdog.stop()
        gc.disable()

    Process(watch).wait()


def test_a_rank_with_no_room_for_another_thread_still_says_why_it_ends():
    def fail():
        watchdog = Watchdog(dist.HashStore(), Ranks(), 600)
        threading.stack_size(2**30)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
        watchdog.fail("error: out of memory", 3)

    assert Process(fail).wait(3).output == "error: out of memory\n"
