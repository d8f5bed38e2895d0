"""The processes that read and tokenize."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager

from megatron_ext.common.errors import RunError
from megatron_ext.runtime.launcher import die_with_parent


def _start() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def pool_of(workers: int) -> Iterator[ProcessPoolExecutor]:
    # The workers are the parallelism. They are forked before any library has started a thread.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start) as pool:
        try:
            pool.submit(int).result()
            yield pool
        except BrokenExecutor:
            raise RunError("a worker was killed; if memory ran out, lower --workers and run the same again") from None
        finally:
            pool.shutdown(cancel_futures=True)
