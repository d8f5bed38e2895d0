"""From a command's flags to a job that can start. Nothing here imports torch."""

from megatron_ext.job.job import Job
from megatron_ext.job.phases import prepare_all
from megatron_ext.job.preparation import prepare
from megatron_ext.job.sources import data_table

__all__ = ["Job", "data_table", "prepare", "prepare_all"]
