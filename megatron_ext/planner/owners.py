"""The matrices that a rule such as Muon updates whole: which fall to one owner, and the memory that they take."""

import math
from collections.abc import Iterator

from megatron_ext.architecture import Weight
from megatron_ext.architecture.matrix_jobs import Work, batches_of
from megatron_ext.architecture.update import is_updated_whole
from megatron_ext.architecture.usage import BYTES
from megatron_ext.config.schema import Config
from megatron_ext.planner.stages import StageShare


def _jobs(config: Config, stage: StageShare) -> Iterator[tuple[Weight, int, int]]:
    """Each kind of job that gets an owner: its weight, the matrices of that shape in a job, and the number of jobs."""
    for weight, _, count in stage.weights if config.optimizer.rule != "adamw" else ():
        if is_updated_whole(weight, config.optimizer):
            batches = batches_of(weight, config.parallel.ep)
            yield weight, len(batches[0]), count * len(batches)


def dealt_jobs(config: Config, stage: StageShare, of_experts: bool) -> Iterator[tuple[Weight, int, int, int]]:
    """The same, costliest first, and then how many of those jobs fall to the first owner, who has the most work."""
    owners, dealt = config.grid.expert_copies if of_experts else config.grid.tp * config.grid.weight_copies, 0
    work, jobs = Work(config), [job for job in _jobs(config, stage) if job[0].of_experts == of_experts]
    for weight, together, count in sorted(jobs, key=lambda job: -job[1] * work.cost(job[0])):
        yield weight, together, count, math.ceil((dealt + count) / owners) - math.ceil(dealt / owners)
        dealt += count


def state_bytes(config: Config, stage: StageShare) -> int:
    """That of a plugin's update rule."""
    if config.optimizer.rule != "plugin":
        return 0
    work, jobs = Work(config), (job for of_experts in (False, True) for job in dealt_jobs(config, stage, of_experts))
    return sum(4 * work.state_size(weight) * together * own for weight, together, _, own in jobs)


def workspace_bytes(config: Config, stage: StageShare) -> int:
    """An owner holds its matrix as it arrives, joined, and before and after an iteration, with two Gram matrices.

    A plugin's rule is taken to need as much, beside the weights if it reads them, and its state if that is offloaded.
    """
    work = Work(config)

    def elements(weight: Weight) -> int:
        uploaded = work.state_size(weight) if config.memory.cpu_offload else 0
        return (1 + 2 * work.trips) * math.prod(weight.shape[-2:]) + uploaded

    largest = max((elements(weight) * together for weight, together, _ in _jobs(config, stage)), default=0)
    return largest * BYTES[work.precision]
