"""A plugin's update rule, without torch: the matrices that it is given, and the state that it keeps for them."""

import functools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from megatron_ext.architecture.weight import Weight
from megatron_ext.common.errors import InputError
from megatron_ext.config.optimizer_flags import Optimizer
from megatron_ext.config.plugins import Plugins, UpdateRule, users_code
from megatron_ext.config.schema import Config, Model

Shape = tuple[int, ...]


class Costs(NamedTuple):
    flops: int
    state_size: int


@dataclass(frozen=True)
class PluginRule:
    source: str
    declared: UpdateRule
    flags: SimpleNamespace
    _costs: dict[tuple[Shape, Shape], Costs] = field(default_factory=dict)

    def state_shapes(self, weight: Weight) -> list[dict[str, Shape]]:
        """For each matrix that the weight, or one expert's, fuses. Raises `InputError` if the plugin fails."""
        with users_code(self.source):
            return [self._shapes(*matrix) for matrix in weight.matrix_shapes]

    def _shapes(self, rows: int, columns: int) -> dict[str, Shape]:
        state = self.declared.state
        shapes: Any = state(rows, columns, self.flags) if callable(state) else dict.fromkeys(state, (rows, columns))
        if not (isinstance(shapes, dict) and all(_is_state(name, shape) for name, shape in shapes.items())):
            raise TypeError(f"a rule's state needs names such as 'momentum', and tuples of sizes above 0, not {shapes}")
        return shapes

    def state_sizes(self, weight: Weight) -> dict[str, int]:
        """By name, the elements for all those matrices together."""
        sizes: dict[str, int] = {}
        for shapes in self.state_shapes(weight):
            sizes |= {name: sizes.get(name, 0) + math.prod(shape) for name, shape in shapes.items()}
        return sizes

    def costs(self, weight: Weight) -> Costs:
        """The planner asks for the same figures thousands of times."""
        if (key := (weight.shape, weight.row_runs)) not in self._costs:
            with users_code(self.source):
                flops = sum(int(self.declared.flops(*one)) for one in weight.matrix_shapes if self.declared.flops)
            self._costs[key] = Costs(flops, sum(self.state_sizes(weight).values()))
        return self._costs[key]


def _is_state(name: object, shape: object) -> bool:
    is_shape = isinstance(shape, tuple) and all(type(size) is int and size > 0 for size in shape)
    return isinstance(name, str) and name.isidentifier() and is_shape


def plugin_rule(config: Config) -> PluginRule | None:
    """The one that --optimizer names, if that is none of ours."""
    return _find(config.model, config.optimizer, config.plugins) if config.optimizer.rule == "plugin" else None


@functools.lru_cache(maxsize=16)
def _find(model: Model, optimizer: Optimizer, plugins: Plugins) -> PluginRule:
    for source, plugin in plugins.loaded().items():
        if declared := plugin.update_rules.get(optimizer.optimizer):
            return PluginRule(source, declared, SimpleNamespace(**vars(model) | vars(optimizer) | dict(plugins.values)))
    raise InputError(f"--optimizer {optimizer.optimizer} is a plugin's; give that --plugin too")
