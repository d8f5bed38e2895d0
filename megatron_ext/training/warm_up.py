"""What a pipeline's stages do before their first microbatch, all at the same time.

Left to the schedule, each stage would compile only when the stage before it had finished compiling, and a deep
pipeline would outlast the watchdog. Each pair of stages would also connect in mid-schedule, where NCCL can hang.
"""

from collections.abc import Callable

import torch
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from megatron_ext.model.gpt import GPT
from megatron_ext.nn.inputs import Microbatch
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.interface import DataParallel


def connect_stages(chunks: list[GPT], world: World) -> None:
    """Send one number each way between neighbours, by the calls that the schedule will use."""
    core, stage = chunks[0].config, world.groups.pp.rank()
    is_ring = len(chunks) > 1
    has_previous, has_next = is_ring or stage > 0, is_ring or stage < world.groups.pp.size() - 1
    number = torch.zeros(1, dtype=core.pipeline_dtype, device=world.device)
    stages = P2PCommunicator(world.groups.pp, core)
    stages.send_forward_recv_forward(number if has_next else None, has_previous, number.shape)
    stages.send_backward_recv_backward(number if has_previous else None, has_next, number.shape)


def run_chunks_apart(
    chunks: list[GPT], weights: DataParallel, batch: Microbatch, world: World, heartbeat: Callable[[], None]
) -> None:
    """One pass of each chunk, with zeros in place of what its neighbours would send. It leaves no gradient behind."""
    trains = torch.is_grad_enabled()
    for chunk, module in zip(chunks, weights.modules, strict=True):
        chunk.set_input_tensor(None if chunk.pre_process else _hidden_states(chunk, world))
        output = module(batch, 1.0 if trains else None)
        heartbeat()
        if trains:
            output.backward(torch.zeros_like(output))
            heartbeat()
    if trains:
        weights.gradients()
        weights.zero_gradients()


def _hidden_states(chunk: GPT, world: World) -> Tensor:
    config = chunk.run
    tokens = config.microbatch_tokens
    if config.parallel.sequence_parallel:
        tokens //= config.parallel.tp
    shape = (tokens, 1, config.model.hidden_size)
    return torch.zeros(shape, dtype=chunk.config.pipeline_dtype, device=world.device, requires_grad=True)
