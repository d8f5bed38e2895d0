"""Train on a Ray cluster, on as many of its GPUs as the job can use, and follow its nodes as they come and go."""

import importlib.util
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from megatron_ext.common.arguments import Parser, positive
from megatron_ext.common.errors import InputError, complain
from megatron_ext.common.objects import is_object_url
from megatron_ext.common.objects.environment import service_of
from megatron_ext.elastic.order import Order
from megatron_ext.elastic.sizes import Sizes
from megatron_ext.job import Job
from megatron_ext.job.layouts import checked_phases

_PASSED_ON = ("WANDB_", "HF_", "NCCL_", "GLOO_")


def main(argv: Sequence[str]) -> int:
    parser = Parser("megatron-ext ray", __doc__)
    parser.add_argument("--address", required=True, metavar="A", help="the head's HOST:PORT, or `auto`")
    parser.add_argument("--min-ranks", type=positive, default=1, metavar="N", help="with fewer, wait for nodes [1]")
    parser.add_argument("--max-ranks", type=positive, metavar="N", help="[all that are free]")
    parser.add_argument("--max-tries", type=positive, default=3, metavar="N", help="starts that may save nothing [3]")
    parser.add_argument("--wait-minutes", type=positive, default=60, metavar="N", help="for enough nodes [60]")
    options, flags = parser.parse_with_flags(argv, "--auto-parallel is implied. Layout flags are held fixed.")
    if not importlib.util.find_spec("ray"):
        raise InputError("megatron-ext ray needs Ray; run `pip install 'megatron-ext[ray]'` on every node")
    if options.max_ranks and options.max_ranks < options.min_ranks:
        raise InputError(f"--max-ranks {options.max_ranks} is below --min-ranks {options.min_ranks}; raise it")
    flags = [*flags, "--auto-parallel"]
    phases = checked_phases(flags, ["global_batch_size"])
    if any("nproc" in phase.flags for phase in phases):
        raise InputError("--nproc starts ranks on one machine, and here Ray starts them; give --max-ranks instead")
    sizes = Sizes(phases, options.min_ranks, options.max_ranks)
    order = Order(f"ray-{uuid.uuid4().hex[:12]}", flags, os.getcwd(), {}, sizes.first_valid())
    job, *later = order.prepare()
    order = replace(order, defaults={name: value for one in (job, *later) for name, value in _passed_on(one).items()})
    if not (job.config.checkpoint.save or job.config.checkpoint.eval_only):
        complain("warning: without --save the job cannot grow, and begins anew when it loses a rank")

    from megatron_ext.elastic import cluster
    from megatron_ext.elastic.driver import Driver

    cluster.connect(options.address)
    with _marked(order, job.config.checkpoint.save):
        return Driver(order, job, sizes, options.max_tries, 60 * options.wait_minutes).run()


def _passed_on(job: Job) -> dict[str, str]:
    """The variables for the nodes. They get a store's credentials only if the job uses that store."""
    splits = [*job.datasets.values(), *(held_out.sources for held_out in job.held_out.values())]
    names = [source.name for split in splits for source in split]
    names += [value for value in asdict(job.config.checkpoint).values() if isinstance(value, str)]
    prefixes = (*_PASSED_ON, *(service_of(name).prefix for name in names if is_object_url(name)))
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


@contextmanager
def _marked(order: Order, save: str) -> Iterator[None]:
    if not save:
        yield
        return
    marker = order.marker(save)
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        yield
    finally:
        with suppress(OSError):
            marker.unlink()
