"""From a command's flags to a job that can start. Nothing here imports torch."""

from megatron_ext.job.preparation import Job, prepare
from megatron_ext.job.sources import data_table

__all__ = ["Job", "data_table", "prepare"]
