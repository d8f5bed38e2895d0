"""The limit on open files, which rank 0 of a large job passes with its sockets. No torch import."""

import resource
from collections.abc import Iterator

# Each rank connects to the store three times, and to rank 0 in two gloo groups.
_FOR_EACH_RANK = 5
# Libraries, logs, token files, CUDA and NCCL.
_FOR_THE_REST = 256
# Containers allow a billion, and some programs that a job starts try to close each of them.
_ENOUGH = 2**20


def raise_limit() -> None:
    """The soft limit is usually 1,024, and any process may raise it as far as the hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH)), hard))


def limit_problems(ranks: int) -> Iterator[str]:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < (needed := _FOR_EACH_RANK * ranks + _FOR_THE_REST):
        yield (
            f"rank 0 of {ranks:,} needs {needed:,} open files, and the hard limit here (`ulimit -Hn`) is {hard:,}; "
            "have it raised on the job's nodes, or use fewer ranks"
        )
