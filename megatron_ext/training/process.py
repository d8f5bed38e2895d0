"""One rank's life: join the others, run, and leave; or end the job with the first cause."""

import errno
import re
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist

from megatron_ext.common.errors import InputError, RunError, describe_os_error
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.flag import Flag, Scope
from megatron_ext.config.layout import describe_layout
from megatron_ext.config.schema import FLAGS, Config
from megatron_ext.faults import requeue
from megatron_ext.faults.stopping import Stopping
from megatron_ext.faults.watchdog import Watchdog
from megatron_ext.job import Job
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.parallel.world import World, join
from megatron_ext.planner import hardware
from megatron_ext.planner.advice import advice
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.launcher import NEXT_PHASE
from megatron_ext.runtime.meeting import connect
from megatron_ext.runtime.ranks import Ranks
from megatron_ext.training.loop import Run
from megatron_ext.training.persistence.restore import OfAnEarlierPhase

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|Cannot allocate memory|bad_alloc|ALLOC_FAILED")
_BROKEN_TRANSFER = re.compile(r"gloo|NCCL|Connection (closed|reset)")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE)
# What the dashboards get to close their files in, when the job has failed.
_ABORT_SECONDS = 10
# What a rank does once it has joined the others. Its last argument tells the watchdog that it is alive.
Work = Callable[[Job, World, Reporter, Stopping, Callable[[], None]], int]


def _agree_on_layout(config: Config, ranks: Ranks, store: dist.Store) -> None:
    """Ranks with different layouts would wait for each other forever."""
    own = f"{describe_layout(config)}, microbatch {config.batch.micro_batch_size}"
    if (first := store.compare_set("layout", "", own).decode()) != own:
        raise InputError(
            f"rank {ranks.rank} on {ranks.host} has {own}, and another has {first}; give all nodes the same flags"
        )


def _agree_on_data(job: Job, ranks: Ranks, store: dist.Store) -> None:
    """Each rank has opened the token files by itself, perhaps on a disk of its node's own."""
    if store.compare_set("data", "", job.data_digest).decode() != job.data_digest:
        raise InputError(
            f"rank {ranks.rank} on {ranks.host} has other token files than another rank; give all nodes the same files"
        )


def _agree_on_phase(job: Job, ranks: Ranks, store: dist.Store) -> None:
    """Each rank has read the recipe and the last checkpoint by itself, and a node's cache may be behind."""
    if recipe := job.start.recipe:
        flags = [(name, value) for name, value in job.config.flags().items() if _is_shared(FLAGS[name])]
        own = str(derive_seed(repr((recipe.name, recipe.has_more, job.start.point, flags))))
        if store.compare_set("phase", "", own).decode() != own:
            raise RunError(
                f"rank {ranks.rank} on {ranks.host} sees another recipe or checkpoint than another rank; start again"
            )


def _is_shared(flag: Flag) -> bool:
    return flag.scope is not Scope.START and not flag.path


def _train(job: Job, world: World, reporter: Reporter, stopping: Stopping, heartbeat: Callable[[], None]) -> int:
    try:
        return Run(job, world, reporter, stopping, heartbeat).run()
    except OfAnEarlierPhase:
        return NEXT_PHASE


def run_rank(job: Job, ranks: Ranks, stopping: Stopping, store: dist.Store | None, work: Work = _train) -> int:
    config = job.config
    store = store or connect(config, ranks)
    watchdog = Watchdog(store, ranks, 60 * config.faults.distributed_timeout_minutes, stopping.was_signalled)
    reporter = Reporter(config, ranks.rank == 0, job.start.recipe.name if job.start.recipe else "")
    if config.logging.wandb_project or config.logging.tensorboard_dir:
        watchdog.before_leaving(reporter.abort, _ABORT_SECONDS)
    try:
        _agree_on_phase(job, ranks, store)
        _agree_on_layout(config, ranks, store)
        _agree_on_data(job, ranks, store)
        device = devices.select(config, ranks)
        devices.tune_host_allocator(config, device)
        with join(config, ranks, device, store) as world:
            status = work(job, world, reporter, stopping, watchdog.tick)
            # Twice: no watchdog may stop while a rank still works, and the store may not go while one still runs.
            world.gather(None)
            watchdog.stop()
            world.gather(None)
    except RunError as error:
        if isinstance(error, InputError):
            requeue.report("refused", 0)
        watchdog.fail(error.render(), error.status)
    except Exception as error:
        if isinstance(error, OSError) and (error.filename or error.errno in _DISK_ERRORS):
            watchdog.fail(RunError(describe_os_error(error)).render(), 1)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
            where = f"rank {ranks.rank} on {ranks.host}"
            gpu = (hardware.detect() or hardware.H100.gpu) if devices.uses_gpus(config) else None
            watchdog.fail(f"error: {where} ran out of memory. {advice(config, hardware.machine_of(gpu, 1))}", 1)
        if isinstance(error, dist.DistError) or _BROKEN_TRANSFER.search(str(error)):
            watchdog.lost_contact(error)
        watchdog.fail(f"error: rank {ranks.rank} on {ranks.host} failed:\n{traceback.format_exc().rstrip()}", 1)
    reporter.close()
    return status
