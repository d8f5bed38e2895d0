"""Train a GPT, alone, with --nproc N, or under torchrun or srun."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from megatron_ext.checkpoint.start import Start, after_a_phase
from megatron_ext.common.errors import InputError, complain, exit_status
from megatron_ext.common.notes import Note, warning
from megatron_ext.config.flag import Flag
from megatron_ext.config.parse import parse
from megatron_ext.config.reference import help_text
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Config
from megatron_ext.faults.stopping import Stopping
from megatron_ext.job import Job, prepare, prepare_all
from megatron_ext.job.preparation import NEEDS_SAVE
from megatron_ext.mcore.loading import import_megatron
from megatron_ext.planner.hardware import BOUNDLESS, Machine
from megatron_ext.runtime import open_files
from megatron_ext.runtime.launcher import NEXT_PHASE, launch, run_as_child
from megatron_ext.runtime.ranks import Ranks, from_environment

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")
# What each rank runs, once megatron-core is imported.
RunRank = Callable[[Job, Ranks, Stopping, "Store | None"], int]


def main(argv: Sequence[str]) -> int:
    if not argv or {"-h", "--help"} & set(argv):
        print(f"usage: pretrain_gpt.py FLAGS\n\n{__doc__}\n\n{help_text(_plugin_flags(argv))}")
        return 0 if argv else InputError.status
    ranks, stopping = from_environment(), Stopping()
    # From the first moment, so that an early signal ends in a checkpoint, not in a crash.
    stopping.listen()
    open_files.raise_limit()
    return saving_between_phases(argv, ranks.size, lambda flags: _run_all(flags, ranks, stopping))


def saving_between_phases(argv: Sequence[str], world_size: int, work: Callable[[Sequence[str]], T]) -> T:
    """A recipe can be tried without --save, as any run can. Ranks that a launcher starts may share no folder."""
    try:
        return work(argv)
    except InputError as error:
        if world_size > 1 or not any(problem.endswith(NEEDS_SAVE) for problem in error.problems):
            raise
    complain(str(warning("without --save, the phases' checkpoints lie in a temporary folder, and none is kept")))
    with tempfile.TemporaryDirectory(prefix="megatron-ext-") as folder:
        return work([*argv, "--save", folder])


def _run_all(argv: Sequence[str], ranks: Ranks, stopping: Stopping) -> int:
    jobs = _Jobs(argv, ranks)
    if not (job := jobs.at(None)):
        return InputError.status
    if not (job.start.recipe and len(job.start.recipe.phases) > 1):
        return start(job, ranks, stopping, jobs.store)
    if ranks.size > 1:
        jobs.connect(job.config)
    turns = itertools.count()
    while (status := _run_phase(job, ranks, stopping, next(turns))) == NEXT_PHASE:
        stopping.phase_started = time.perf_counter()
        if not (job := jobs.at(after_a_phase(job.config.checkpoint.save))):
            return InputError.status
    return status


@contextmanager
def told_once(ranks: Ranks) -> Iterator[None]:
    """Of the ranks that meet one input error, most go on after the block in silence, and must then exit."""
    try:
        yield
    except InputError:
        if ranks.rank:
            # Rank 0 says it, and the launcher then ends the job. If not, the fault is this node's alone.
            time.sleep(3 + 3 * bool(ranks.local_rank))
        if not ranks.local_rank:
            raise


class _Jobs:
    """Prepares this rank's job, or one for each phase in its turn. The flags are read anew each time."""

    def __init__(self, argv: Sequence[str], ranks: Ranks) -> None:
        self._ranks, self._prepare = ranks, partial(prepare, argv, ranks.size)
        self.store: Store | None = None
        self._found: tuple[Machine, list[Note]] | None = None

    def at(self, start: Start | None) -> Job | None:
        """None if the flags are wrong, and another rank says why."""
        with told_once(self._ranks):
            job = self._checked(start)
            if not (job.config.parallel.auto_parallel and self._ranks.size > 1):
                return job
            machine, notes = self._machine(job.config)
            job = self._prepare(machine, start=start)
            return replace(job, notes=[*notes, *job.notes])
        return None

    def _checked(self, start: Start | None) -> Job:
        """Rank 0 also looks ahead, so that no later phase is refused after days of training."""
        prepared = partial(self._prepare, BOUNDLESS if self._ranks.size > 1 else None)
        if self._ranks.rank:
            return prepared(start=start)
        jobs = prepare_all(prepared, start)
        if problems := list(open_files.limit_problems(max(job.config.world_size for job in jobs))):
            raise InputError(*problems)
        return jobs[0]

    def connect(self, config: Config) -> "Store":
        _quiet_torch()
        from megatron_ext.runtime.meeting import connect

        self.store = self.store or connect(config, self._ranks)
        return self.store

    def _machine(self, config: Config) -> tuple[Machine, list[Note]]:
        store = self.connect(config)
        from megatron_ext.training.machine import detect_machine

        self._found = self._found or detect_machine(config, self._ranks, store)
        return self._found


def _plugin_flags(argv: Sequence[str]) -> list[Flag]:
    return list(resolve(parse([word for word in argv if word not in ("-h", "--help")]).values).plugins.flags().values())


def _quiet_torch() -> None:
    # When a rank dies, torch would otherwise print a C++ stack for each connection that breaks.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def import_for_cpu_ranks() -> None:
    """Import once, for all the ranks that are forked next."""
    _quiet_torch()
    import_megatron(on_gpu=False)
    import megatron_ext.training.process  # noqa: F401


def _may_fork(job: Job) -> bool:
    """On CPUs it may, and first imports what the ranks need."""
    _quiet_torch()
    from megatron_ext.runtime import device

    if on_cpu := not device.uses_gpus(job.config):
        import_for_cpu_ranks()
    return on_cpu


def _train(job: Job, ranks: Ranks, stopping: Stopping, store: "Store | None") -> int:
    from megatron_ext.training.process import run_rank

    return run_rank(job, ranks, stopping, store)


def start(job: Job, ranks: Ranks, stopping: Stopping, store: "Store | None", run_rank: RunRank = _train) -> int:
    stopping.listen(job.config.faults.exit_signal)
    work = partial(_run, run_rank, job, stopping)
    if job.config.world_size == ranks.size:
        return work(ranks, store)
    return launch(job.config.world_size, work, _may_fork(job), job.config.faults.exit_signal)


def _run_phase(job: Job, ranks: Ranks, stopping: Stopping, turn: int) -> int:
    """In new processes, as a resume is: a layout has settings that CUDA reads only once."""
    stopping.listen(exit_signal := job.config.faults.exit_signal)
    if ranks.size == 1:
        return launch(job.config.world_size, partial(_run, _train, job, stopping), _may_fork(job), exit_signal)
    return run_as_child(ranks, partial(_run, partial(_train_again, turn), job, stopping), _may_fork(job), exit_signal)


def _train_again(turn: int, job: Job, ranks: Ranks, stopping: Stopping, store: "Store | None") -> int:
    """In the store of this rank's parent."""
    from megatron_ext.runtime.meeting import rejoin

    return _train(job, ranks, stopping, rejoin(job.config, ranks, f"turn {turn}"))


def _run(run_rank: RunRank, job: Job, stopping: Stopping, ranks: Ranks, store: "Store | None" = None) -> int:
    stopping.listen(job.config.faults.exit_signal)
    _quiet_torch()
    from megatron_ext.runtime import device

    device.configure(job.config)
    import_megatron(device.uses_gpus(job.config))
    return exit_status(partial(run_rank, job, ranks, stopping, store))
