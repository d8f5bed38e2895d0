"""Named sums that share a step's one all-reduce. They stay on the device until then."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.runtime import device as devices


@dataclass(frozen=True)
class _Field:
    span: slice
    # A row for each layer that has the value, or just one.
    shape: tuple[int, ...]
    rows: dict[int | None, int]
    largest: bool


class Totals:
    """The sums over all ranks. Each has a row for each of its layers, or else one row."""

    def __init__(self, fields: dict[str, _Field], values: Tensor) -> None:
        self._fields, self._on_device = fields, values
        # The one point of a step at which the host waits for the device.
        self._on_host = values.to(devices.HOST).numpy()

    def __getitem__(self, name: str) -> float:
        return float(self.table(name).sum())

    def table(self, name: str) -> np.ndarray:
        return self._on_host[self._fields[name].span].reshape(self._fields[name].shape)

    def on_device(self, name: str) -> Tensor:
        return self._on_device[self._fields[name].span].view(self._fields[name].shape)


class StepMetrics:
    def __init__(self, device: torch.device) -> None:
        self._device, self._size = device, 0
        self._fields: dict[str, _Field] = {}
        self._numbers: dict[str, float] = {}
        self._tensors: dict[str, dict[int | None, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def declare(self, name: str, *shape: int, layers: Sequence[int | None] = (None,), largest: bool = False) -> None:
        """All ranks declare the same values in the same order, whether or not they add to them.

        With `largest` it is the maximum of 0 and all that is added, which takes an all-reduce of its own.
        """
        if name not in self._fields:
            start, self._size = self._size, self._size + len(layers) * math.prod(shape)
            rows = {layer: row for row, layer in enumerate(layers)}
            self._fields[name] = _Field(slice(start, self._size), (len(layers), *shape), rows, largest)

    def add(self, name: str, value: Tensor, layer: int | None = None) -> None:
        """Where the value has a row for each layer, a rank adds equally often to each of its own."""
        self._tensors[name][layer if layer in self._fields[name].rows else None].append(value.detach())

    def give(self, name: str, number: float) -> None:
        """This rank's share of a value that the host knows. Every rank gives one."""
        self.declare(name)
        self._numbers[name] = number

    def clear(self) -> None:
        self._numbers.clear()
        self._tensors.clear()

    def reduce(self) -> Totals:
        """A collective."""
        on_host = np.zeros(self._size)
        for name, number in self._numbers.items():
            on_host[self._fields[name].span] = number
        values = devices.upload(torch.from_numpy(on_host), self._device)
        targets, sums = [], []
        for name, by_layer in self._tensors.items():
            if (field := self._fields[name]).largest:
                continue
            table = values[field.span].view(field.shape)
            targets += [table[field.rows[layer]] for layer in by_layer]
            sums += _sums(list(by_layer.values()))
        if targets:
            torch._foreach_add_(targets, sums)
        if dist.get_world_size() > 1:
            dist.all_reduce(values)
        for name, field in self._fields.items():
            if field.largest:
                self._put_largest(values[field.span].view(field.shape), field, self._tensors[name])
        return Totals(self._fields, values)

    @staticmethod
    def _put_largest(table: Tensor, field: _Field, by_layer: dict[int | None, list[Tensor]]) -> None:
        for layer, tensors in by_layer.items():
            table[field.rows[layer], : len(tensors[0])] = torch.stack(tensors).amax(0).clamp(min=0)
        if dist.get_world_size() > 1:
            dist.all_reduce(table, dist.ReduceOp.MAX)


def _sums(lists: list[list[Tensor]]) -> list[Tensor]:
    """Of each list, in float64, in a number of launches that does not grow with the layers."""
    values = [value for one in lists for value in one]
    if len(values) == 1:
        return [values[0].double()]
    return list(torch.stack(values).unflatten(0, (len(lists), -1)).sum(1, dtype=torch.float64))
