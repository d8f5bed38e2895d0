"""The job as the driver hands it to each node, and what a node must see to take part."""

import os
import socket
from dataclasses import dataclass, field
from functools import partial

from megatron_ext.common.errors import InputError, describe_os_error
from megatron_ext.common.places import Place, place
from megatron_ext.common.versions import RELEASE
from megatron_ext.config.parse import parse
from megatron_ext.job import Job, prepare, prepare_all
from megatron_ext.planner import hardware


@dataclass(frozen=True)
class Order:
    id: str
    argv: list[str]
    # The driver's, from which relative paths start.
    folder: str
    # The driver's variables that a node takes unless it has its own. They hold keys, so no message may show them.
    defaults: dict[str, str] = field(repr=False)
    # A number of ranks with a valid layout, for checking the flags.
    valid_ranks: int

    @property
    def env(self) -> dict[str, str]:
        return self.defaults | dict(os.environ) | {"MEGATRON_EXT_JOB_ID": self.id}

    def marker(self, save: str) -> Place:
        """The driver writes it. A node that does not find it has a --save folder of its own."""
        return place(save) / f".{self.id}"

    def prepare(self) -> list[Job]:
        """One for each phase that is left."""
        return prepare_all(partial(prepare, self.argv, self.valid_ranks, hardware.BOUNDLESS))


def view_of(order: Order, job: Job) -> dict[str, object]:
    """What all nodes must agree on, by the words that an error uses for it."""
    return {
        "another version of megatron-ext": RELEASE,
        "another --config file": parse(order.argv).values,
        "another tokenizer": job.tokenizer.fingerprint,
        # A recipe's data changes as the run goes on. Its ranks compare theirs as each phase starts.
        "other token files": None if job.start.recipe else job.data_digest,
    }


@dataclass(frozen=True)
class NodeCheck:
    host: str
    gpu: hardware.GPU | None
    # Why the node cannot take part.
    problem: str


def check_node(order: Order, expected: dict[str, object]) -> NodeCheck:
    """Runs on a node, in a process that ends with it."""
    os.environ.update(order.env)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray hides the GPUs from a task that reserves none
    try:
        problem = _problem(order, expected)
    except InputError as error:
        problem = f"does not see what the driver sees: {'; '.join(error.problems)}"
    except OSError as error:
        problem = f"does not see what the driver sees: {describe_os_error(error)}"
    return NodeCheck(socket.gethostname(), hardware.detect(), problem)


def _problem(order: Order, expected: dict[str, object]) -> str:
    os.chdir(order.folder)
    job = order.prepare()[0]
    if (save := job.config.checkpoint.save) and not order.marker(save).exists():
        return f"does not see the driver's --save {save}"
    return next((f"has {what}" for what, value in view_of(order, job).items() if value != expected.get(what)), "")
