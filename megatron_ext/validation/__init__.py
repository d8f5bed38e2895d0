"""What is wrong with a set of flags. Each check yields messages that name the flags and values that would work."""

from megatron_ext.validation.context import context_problems
from megatron_ext.validation.experts import expert_layout_problems
from megatron_ext.validation.flags import conflicts, missing, schedule_problems
from megatron_ext.validation.kernels import device_problems, gpu_problems
from megatron_ext.validation.layout import (
    layout_problems,
    pipeline_problems,
    tensor_problems,
    world_problems,
)
from megatron_ext.validation.model import MODEL_REQUIRED, model_problems
from megatron_ext.validation.waste import waste_problems

__all__ = [
    "MODEL_REQUIRED",
    "conflicts",
    "context_problems",
    "device_problems",
    "expert_layout_problems",
    "gpu_problems",
    "layout_problems",
    "missing",
    "model_problems",
    "pipeline_problems",
    "schedule_problems",
    "tensor_problems",
    "waste_problems",
    "world_problems",
]
