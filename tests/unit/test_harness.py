"""What the other tests rely on."""

import io
import os
import signal
import threading
from itertools import combinations, product

import pytest
from tqdm import tqdm

from tests import covers
from tests.processes import Process


def test_a_fork_that_is_killed_within_a_progress_bar_does_not_hang_the_next():
    def show_a_bar():
        list(tqdm(range(3), file=io.StringIO()))

    def die_holding_its_lock():
        tqdm.get_lock().acquire()
        os.kill(os.getpid(), signal.SIGKILL)

    show_a_bar()
    Process(die_holding_its_lock).wait(-signal.SIGKILL)
    assert Process(show_a_bar).end() == 0


def test_no_fork_is_made_beside_a_thread():
    (thread := threading.Thread(target=(done := threading.Event()).wait, name="stray")).start()
    try:
        with pytest.raises(pytest.fail.Exception, match=r"threads at a fork.*stray"):
            Process(print)
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("candidates", [4**5, 300], ids=["all", "sampled"])
def test_a_cover_meets_every_pair_that_is_allowed_and_no_other(candidates, monkeypatch):
    def allowed(flags):
        return flags["a"] + flags["b"] + flags["c"] < 7

    def pairs_in(cases):
        return {pair for flags in cases for pair in combinations(flags.items(), 2)}

    monkeypatch.setattr(covers, "_MOST_CANDIDATES", candidates)
    factors = [{f"{name}{value}": {name: value} for value in range(4)} for name in "abcde"]
    cases = [case.values[0] for case in covers.pairwise(factors, allowed)]
    everything = (dict(zip("abcde", values, strict=True)) for values in product(range(4), repeat=5))
    assert pairs_in(cases) == pairs_in(filter(allowed, everything))
    assert all(map(allowed, cases)) and len(cases) < 25
