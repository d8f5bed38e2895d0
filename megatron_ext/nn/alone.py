"""What a part needs to run by itself, in one process outside any job."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megatron_ext.architecture import Block
from megatron_ext.backends.choice import backend_of
from megatron_ext.backends.interface import Backend
from megatron_ext.config.layout_flags import Kernels, Memory, Parallel, Precision
from megatron_ext.config.schema import Config
from megatron_ext.data.loader import Rows
from megatron_ext.nn.context import Contexts, ForwardContext
from megatron_ext.nn.inputs import microbatches
from megatron_ext.parallel.groups import Groups


def backend(config: Config, samples: int, device: torch.device) -> Backend:
    """The default one, in fp32."""
    sections = {"parallel": Parallel(), "memory": Memory(), "precision": Precision(), "kernels": Kernels()}
    config = replace(config, world_size=1, batch=replace(config.batch, micro_batch_size=samples), **sections)  # type: ignore[arg-type]
    return backend_of(config, Groups.of_one_process(), device)


def context(
    block: Block, backend: Backend, documents: np.ndarray, attention: Callable[..., Tensor] | None = None
) -> ForwardContext:
    """For the numbers of each sample's documents. `attention` takes the place of the real one."""
    positions = np.tile(np.arange(documents.shape[1]), (len(documents), 1))
    rows = Rows(positions, positions, positions, np.ones(documents.shape, np.float32), documents)
    contexts = Contexts([block], backend)
    if attention:
        contexts.attention = attention
    return contexts.of(microbatches(rows, 1, backend.config, backend.device)[0], training=True).for_block(block)
