"""A pass that a pipeline's stages make before their first microbatch, all at the same time.

Left to the schedule, each stage would compile only when the stage before it had finished compiling, and a deep
pipeline would outlast the watchdog.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megatron_ext.nn.head import Head
from megatron_ext.nn.inputs import Microbatch
from megatron_ext.nn.stage import Stage
from megatron_ext.parallel.zero.interface import DataParallel


def run_stages_apart(
    stages: list[Stage], weights: DataParallel, batch: Microbatch, heartbeat: Callable[[], None]
) -> None:
    """One pass of each, with zeros in place of what its neighbours would send. It leaves no gradient behind."""
    trains = torch.is_grad_enabled()
    for stage, module in zip(stages, weights.modules, strict=True):
        stage.set_input_tensor([None if stage.is_first else _hidden_states(stage)])
        output = module(batch, partial(Head.loss, scale=1.0) if trains else Head.score)
        heartbeat()
        if trains:
            output.backward(torch.zeros_like(output))
            heartbeat()
    if trains:
        weights.gradients()
        weights.zero_gradients()


def _hidden_states(stage: Stage) -> Tensor:
    config = stage.backend.config
    tokens = config.microbatch_tokens
    if config.parallel.sequence_parallel:
        tokens //= config.parallel.tp
    shape = (tokens, 1, config.model.hidden_size)
    return torch.zeros(shape, dtype=stage.config.pipeline_dtype, device=stage.backend.device, requires_grad=True)
