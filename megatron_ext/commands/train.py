"""Train a GPT, alone, with --nproc N, or under torchrun or srun."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from megatron_ext.common.errors import InputError, exit_status
from megatron_ext.config.flag import Flag
from megatron_ext.config.parse import parse
from megatron_ext.config.reference import help_text
from megatron_ext.config.resolve import resolve
from megatron_ext.faults.stopping import Stopping
from megatron_ext.job import Job, prepare
from megatron_ext.mcore.loading import import_megatron
from megatron_ext.planner.hardware import BOUNDLESS
from megatron_ext.runtime import open_files
from megatron_ext.runtime.launcher import launch
from megatron_ext.runtime.ranks import Ranks, from_environment

if TYPE_CHECKING:
    from torch.distributed import Store


def main(argv: Sequence[str]) -> int:
    if not argv or {"-h", "--help"} & set(argv):
        print(f"usage: pretrain_gpt.py FLAGS\n\n{__doc__}\n\n{help_text(_plugin_flags(argv))}")
        return 0 if argv else InputError.status
    ranks, stopping = from_environment(), Stopping()
    # From the first moment, so that an early signal ends in a checkpoint, not in a crash.
    stopping.listen()
    open_files.raise_limit()
    store = None
    try:
        job = prepare(argv, ranks.size, machine=BOUNDLESS if ranks.size > 1 else None)
        if not ranks.rank and (problems := list(open_files.limit_problems(job.config.world_size))):
            raise InputError(*problems)
        if job.config.parallel.auto_parallel and ranks.size > 1:
            job, store = _plan_together(argv, job, ranks)
    except InputError:
        if ranks.rank:
            # Rank 0 says it, and the launcher then ends the job. If not, the fault is this node's alone.
            time.sleep(3 + 3 * bool(ranks.local_rank))
        if ranks.local_rank:
            return InputError.status
        raise
    return start(job, ranks, stopping, store)


def _plan_together(argv: Sequence[str], checked: Job, ranks: Ranks) -> tuple[Job, "Store"]:
    _quiet_torch()
    from megatron_ext.runtime.meeting import connect
    from megatron_ext.training.machine import detect_machine

    store = connect(checked.config, ranks)
    machine, notes = detect_machine(checked.config, ranks, store)
    job = prepare(argv, ranks.size, machine=machine)
    return replace(job, notes=[*notes, *job.notes]), store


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


def start(job: Job, ranks: Ranks, stopping: Stopping, store: "Store | None") -> int:
    stopping.listen(job.config.faults.exit_signal)
    _quiet_torch()
    from megatron_ext.runtime import device

    if job.config.world_size == ranks.size:
        return _run(job, stopping, ranks, store)
    on_gpu = device.uses_gpus(job.config)
    if not on_gpu:
        import_for_cpu_ranks()
    return launch(job.config.world_size, partial(_run, job, stopping), not on_gpu, job.config.faults.exit_signal)


def _run(job: Job, stopping: Stopping, ranks: Ranks, store: "Store | None" = None) -> int:
    stopping.listen(job.config.faults.exit_signal)
    from megatron_ext.runtime import device

    device.configure(job.config)
    import_megatron(device.uses_gpus(job.config))
    from megatron_ext.training.process import run_rank

    return exit_status(partial(run_rank, job, ranks, stopping, store))
