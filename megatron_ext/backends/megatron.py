"""--transformer-impl megatron: megatron-core's column- and row-parallel layers, between our norms and attention."""

import copy
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_ext.architecture import Split, Weight
from megatron_ext.backends.interface import Function
from megatron_ext.backends.local.backend import Local
from megatron_ext.config.schema import Config
from megatron_ext.mcore import patches
from megatron_ext.mcore.config import CoreConfig, core_config
from megatron_ext.mcore.layers import provide_gather_buffer
from megatron_ext.parallel.groups import Groups


@cache
def _compiled(function: Callable[..., Any], dynamic: bool) -> Any:
    return torch.compile(function, dynamic=None if dynamic else False)


class OutputOnly(nn.Module):
    """megatron-core's linear layers take [tokens, 1, inputs], and also return a bias that they have not added."""

    def forward(self, x: Tensor) -> Tensor:
        output, _ = super().forward(x.reshape(-1, 1, x.shape[-1]))
        return output.view(-1, *x.shape[1:-1], output.shape[-1])


class Column(OutputOnly, ColumnParallelLinear):
    pass


class Row(OutputOnly, RowParallelLinear):
    pass


class Megatron(Local):
    column_class: type[nn.Module] = Column
    row_class: type[nn.Module] = Row

    def __init__(self, config: Config, groups: Groups, device: torch.device, **settings: Any) -> None:
        """`settings` are for megatron-core's config."""
        super().__init__(config, groups, device)
        self.core = core_config(config, self.on_gpu, **settings)
        provide_gather_buffer()

    def core_with(self, **changes: Any) -> CoreConfig:
        """Its layers read from a config what may differ here from layer to layer."""
        core = copy.copy(self.core)
        for name, value in changes.items():
            patches.replace(core, name, value)
        return core

    def column_linear(self, weight: Weight, bias: bool) -> nn.Module:
        return self._linear(self.column_class, weight, bias=bias, gather_output=False)

    def row_linear(self, weight: Weight, bias: bool) -> nn.Module:
        return self._linear(self.row_class, weight, bias=bias, input_is_parallel=True)

    def _linear(self, kind: type[nn.Module], weight: Weight, **options: bool) -> nn.Module:
        outputs, inputs = weight.shape
        is_split = weight.split is not Split.NONE
        return kind(
            inputs,
            outputs,
            config=self.core if is_split else self.core_with(sequence_parallel=False),
            init_method=self.core.init_method,
            skip_bias_add=False,
            is_expert=False,
            tp_group=self.groups.tp if is_split else self.groups.alone,
            **options,
        )

    def prepare(self, block: nn.Module) -> None:
        """These layers would break a graph at each collective."""

    def fused(self, function: Function, dynamic: bool = False) -> Function:
        return _compiled(function, dynamic) if self.compiles else function

    def recomputing(self, activate: Callable[..., Tensor], project: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """These layers save their input after their matmul, which a checkpoint around them would repeat.

        So the layer runs as always, and what it saves of the activation's output is only that tensor's place.
        """
        # A fused activation keeps only its inputs anyway.
        keep_inputs = partial(checkpoint, activate, use_reentrant=False, preserve_rng_state=False)
        active = (activate if self.compiles else keep_inputs)(*inputs)
        storage, again = weakref.ref(active.untyped_storage()), cache(torch.no_grad()(lambda: activate(*inputs)))

        def pack(x: Tensor) -> Any:
            return (x.shape, x.stride(), x.storage_offset()) if x.untyped_storage() is storage() else x

        def unpack(saved: Any) -> Tensor:
            return saved if isinstance(saved, Tensor) else again().as_strided(*saved)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return project(active)

    def accumulate_gradients(self, module: nn.Module) -> None:
        """Their way to do so needs apex."""
