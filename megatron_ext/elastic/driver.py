"""Starts the trainer on the nodes that there are, again and again, until the run is finished."""

import time
from contextlib import suppress

from megatron_ext.checkpoint.folder import Folder
from megatron_ext.common import text
from megatron_ext.common.errors import InputError, RunError
from megatron_ext.elastic.attempt import Attempt
from megatron_ext.elastic.cluster import Cluster
from megatron_ext.elastic.order import Order, view_of
from megatron_ext.elastic.sizes import Sizes
from megatron_ext.faults.stopping import Stopping
from megatron_ext.job import Job

# Nodes come in groups, and Ray is late to count what was freed. So a count must stand this long before it is used.
_SETTLE_SECONDS, _COUNT_SECONDS = 3, 0.5
# How long a start waits for a node's check, when it could do without the node.
_CHECK_SECONDS = 60


def say(message: str) -> None:
    with suppress(OSError):
        print(text.printable(f"ray: {message}"), flush=True)


class Driver:
    def __init__(self, order: Order, job: Job, sizes: Sizes, most_tries: int, wait_seconds: float) -> None:
        self._order, self._config, self._sizes = order, job.config, sizes
        self._most_tries, self._wait_seconds = most_tries, wait_seconds
        self._cluster = Cluster(order, view_of(order, job), job.config.parallel.distributed_backend != "gloo")
        self._stopping = Stopping()
        self._stopping.listen(job.config.faults.exit_signal)
        progress = job.start.manifest.progress if job.start.manifest and not job.start.weights_only else None
        self._saved: int = progress["iteration"] if progress else 0
        # The last count of the cluster, and since when it has stood.
        self._counted: tuple[dict[str, int], float] = {}, time.monotonic()

    def run(self) -> int:
        """Returns the exit status."""
        tries = 0
        while attempt := self._start():
            try:
                self._follow(attempt)
            finally:
                attempt.end()
            tries = 0 if attempt.saved > self._saved else tries + 1
            self._saved = max(self._saved, attempt.saved)
            if attempt.state == "finished":
                say("training is finished")
                return 0
            if attempt.is_refused:
                say("the flags or inputs are wrong, so it is not started again")
                return InputError.status
            if attempt.state == "stopped" and (self._should_stop() or self._is_at_exit_interval()):
                break
            if attempt.state != "stopped":
                say(attempt.failure or "the trainer failed")
                if self._should_stop():
                    raise RunError(f"it failed before it could stop; {self._what_is_saved()}")
            if tries >= self._most_tries:
                raise RunError(f"{text.plural(tries, 'start')} in a row saved nothing new (--max-tries); giving up")
        say(f"stopped; {self._what_is_saved()}")
        return int(not self._config.checkpoint.save and self._stopping.was_signalled())

    def _what_is_saved(self) -> str:
        return (
            f"iteration {self._saved} is saved" if self._saved and self._config.checkpoint.save else "nothing is saved"
        )

    def _should_stop(self) -> bool:
        """--exit-duration-in-mins counts from the driver's start."""
        minutes = self._config.faults.exit_duration_in_mins
        is_late = minutes and time.perf_counter() - self._stopping.started > 60 * minutes
        return self._stopping.was_signalled() or bool(is_late)

    def _is_at_exit_interval(self) -> bool:
        interval = self._config.faults.exit_interval
        return bool(interval) and self._saved % interval == 0

    def _settled(self, held: dict[str, int]) -> dict[str, int] | None:
        """The best use of the cluster, or None while it is still changing."""
        slots = self._cluster.slots(held)
        if slots != self._counted[0]:
            self._counted = slots, time.monotonic()
        stood = time.monotonic() - self._counted[1]
        if stood < (_CHECK_SECONDS if self._cluster.pending and not held else _SETTLE_SECONDS):
            return None
        return self._sizes.place(slots, self._cluster.smallest_gpu(slots))

    def _start(self) -> Attempt | None:
        """None if the job is to stop."""
        since, told = time.monotonic(), ""
        self._counted = {}, since
        while not self._should_stop():
            placed = self._settled({})
            if placed and not self._holder():
                attempt = Attempt(self._order, self._cluster, placed)
                if attempt.start():
                    self._cluster.is_strict = False
                    ranks = text.plural(attempt.size, f"{self._cluster.resource} rank")
                    room = sum(self._counted[0].values())
                    unused = f"; the cluster has room for {room}" if room > attempt.size else ""
                    say(f"starting {ranks} on {text.plural(len(placed), 'node')}{unused}")
                    return attempt
                attempt.end()
            if placed is not None:
                if time.monotonic() - since > self._wait_seconds:
                    raise RunError(f"{self._obstacle(placed)}; gave up waiting (--wait-minutes)")
                if told != (told := self._obstacle(placed)):
                    say(f"waiting, as {told}")
            time.sleep(_COUNT_SECONDS)
        return None

    def _holder(self) -> str | None:
        """A network file system keeps a dead node's lock for a minute or so. At the first start it is another job's."""
        save = self._config.checkpoint.save
        return Folder(save).holder() if save and not self._cluster.is_strict else None

    def _obstacle(self, placed: dict[str, int]) -> str:
        if placed:
            return f"--save is still locked by {holder}" if (holder := self._holder()) else "a node did not answer"
        room = sum(self._counted[0].values())
        lack = f"--min-ranks is {self._sizes.fewest}" if room < self._sizes.fewest else "no layout on them fits"
        return f"the cluster has room for {text.plural(room, 'rank')}, and {lack}"

    def _follow(self, attempt: Attempt) -> None:
        asked, next_count = False, 0.0
        while not attempt.is_over:
            attempt.follow()
            if asked or attempt.failure:
                continue
            if self._should_stop():
                if attempt.state == "starting":  # so there is nothing to save
                    attempt.state = "stopped"
                    return
                say("saving, and then stopping")
                asked = True
            elif attempt.state == "running" and self._config.checkpoint.save and time.monotonic() > next_count:
                next_count = time.monotonic() + _COUNT_SECONDS
                if (more := sum((self._settled(attempt.placed) or {}).values())) > attempt.size:
                    say(f"saving, to grow from {attempt.size} to {more} ranks")
                    asked = True
            if asked:
                attempt.ask_to_save()
