"""One rank's batches of a split. A rank that cannot read goes on with blanks, until all ranks know of it."""

from collections.abc import Iterable

import numpy as np

from megatron_ext.checkpoint.progress import Progress
from megatron_ext.common.errors import RunError, describe_os_error
from megatron_ext.data.loader import Rows, load, make_rows
from megatron_ext.data.sampler import Draw, Sampler
from megatron_ext.job import Job
from megatron_ext.training.trainer import Trainer


class Feed:
    def __init__(self, job: Job, trainer: Trainer, sampler: Sampler, sizes: Iterable[int]) -> None:
        self._config, self._world = job.config, trainer.world
        data = job.config.data
        self._batches = load(sampler, sizes, data, self._world.place.dp, job.config.dp, trainer.reads_data)
        self.fault: RunError | None = None

    def next(self, size: int) -> tuple[Draw | None, Rows | None]:
        """After a fault there is no draw. Ending this rank at once would lose all since the last save."""
        try:
            return next(self._batches)
        except RunError as error:
            self.fault = error
        except OSError as error:
            self.fault = RunError(describe_os_error(error))
        blanks = np.zeros((size // self._config.dp, self._config.model.seq_length + 1), np.int64)
        return None, make_rows(blanks, -1, self._config.data)

    def close(self) -> None:
        self._batches.close()


def training_feed(job: Job, trainer: Trainer, progress: Progress, last: int = 0) -> Feed:
    """Up to the iteration `last`, or else to the end."""
    sizes = job.config.sizes(progress.point, last or job.config.end(progress.point).iteration)
    return Feed(job, trainer, Sampler(job.datasets["train"], progress.position), sizes)
