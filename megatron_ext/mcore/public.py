"""The parts of megatron-core's interface that are used as they are."""

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.tensor_parallel import mappings

__all__ = ["OptimizerParamScheduler", "mappings"]
