"""Weights that are rounded to FP8 once in a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.backends.local.grouped import Grouped
from megatron_ext.backends.local.linear import Linear
from megatron_ext.backends.local.rounding import Sides, shared_scale, weight_columns, weight_rows
from megatron_ext.config.layout_flags import Precision


def _round(weights: list[Tensor], recipe: str) -> list[Sides]:
    sides = []
    for weight in weights:
        rows = weight_rows(weight, recipe)
        sides.append(Sides(rows, weight_columns(weight, recipe, shared_scale(rows, recipe))))
    return sides


class KeptWeights:
    """Runs a block, whose weights it rounds in the step's first pass. By then ZeRO's hooks have gathered them.

    That happens outside the block's graph, which is therefore the same for every microbatch.
    """

    def __init__(self, block: nn.Module, precision: Precision, compiles: bool) -> None:
        self._block, self._forward, self._recipe = block, block.forward, precision.fp8_scaling
        self._round: Callable[..., list[Sides]] = torch.compile(_round, dynamic=False) if compiles else _round
        # Each layer that multiplies in FP8, and the module that holds its weight.
        self._layers: list[tuple[Linear | Grouped, Any]] = [
            (layer, layer if isinstance(layer, Linear) else parent)
            for parent in block.modules()
            for layer in parent.children()
            if isinstance(layer, Linear) or (isinstance(layer, Grouped) and precision.fp8_experts)
        ]
        self._is_due = True

    def drop(self) -> None:
        self._is_due = True
        for layer, _ in self._layers:
            layer.kept = None

    def __call__(self, *inputs: Any) -> Any:
        if self._is_due and self._block.training:
            weights = [holder.weight.detach().view(layer.shape) for layer, holder in self._layers]
            for (layer, _), sides in zip(self._layers, self._round(weights, self._recipe), strict=True):
                layer.kept = sides
            self._is_due = False
        return self._forward(*inputs)
