"""The real layers that a shrunk model's few layers stand for, and plugins that build those layers in their place."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron_ext.architecture import Architecture, Block, Part, architecture_of
from megatron_ext.architecture.whole import count_kinds
from megatron_ext.common.errors import InputError
from megatron_ext.config import plugins
from megatron_ext.config.schema import Config

# In a deep model, rounding soon outgrows the tolerances.
_MOST_KINDS = 8


def _form(block: Block) -> tuple[Any, ...]:
    """All but its sizes and other numbers."""

    def of(part: Part) -> tuple[Any, ...]:
        # Its cached properties are no part of it.
        values = [
            value
            for name, value in vars(part).items()
            if not isinstance(getattr(type(part), name, None), cached_property)
        ]
        switches = [value if isinstance(value, bool | str) else value is None for value in values]
        return type(part).__qualname__, *switches, *(weight.name for weight in part.weights())

    return block.parallel, *((name, *map(of, part.nested)) for name, part in block.parts.items())


def real_layers(architecture: Architecture) -> list[int]:
    """The first of each kind. Where a plugin makes many kinds, the first and the last kind of each form."""
    firsts = [architecture.blocks.index(block) for block, _ in count_kinds(architecture.blocks)]
    if len(firsts) <= _MOST_KINDS:
        return firsts
    by_form: dict[tuple[Any, ...], list[int]] = {}
    for layer in firsts:
        by_form.setdefault(_form(architecture.blocks[layer]), []).append(layer)
    return sorted({layers[end] for layers in by_form.values() for end in (0, -1)})


def stand_in(source: str, layers: Sequence[int], depth: int) -> plugins.Plugin:
    """The same plugin, told that the layers are in turn those `layers` of a model that has `depth`."""

    def renumbered(change: Callable[..., Any]) -> Callable[..., Any]:
        return lambda block, layer, flags: change(
            block, layers[layer % len(layers)], SimpleNamespace(**vars(flags) | {"num_layers": depth})
        )

    plugin = copy.copy(plugins.load(source))
    plugin.block_changes = [renumbered(change) for change in plugin.block_changes]
    return plugin


def write(config: Config, folder: Path) -> list[str]:
    """The value of --plugin for the shrunk jobs. Every rank loads its plugins from files, so those go in `folder`."""
    sources, layers = list(config.plugins.sources), real_layers(architecture_of(config))
    for index, (source, plugin) in enumerate(config.plugins.loaded().items()):
        if plugin.block_changes:
            real = os.path.abspath(source) if os.path.isfile(source) else source
            file = folder / f"plugin-{index}" / f"{os.path.basename(source).removesuffix('.py')}.py"
            file.parent.mkdir(exist_ok=True)
            call = f"stand_in({real!a}, {layers}, {config.model.num_layers})"
            file.write_text(f"from {__name__} import stand_in\n\nplugin = {call}\n")
            sources[index] = str(file)
    return sources


def require_the_same_blocks(real: Architecture, small: Architecture) -> None:
    forms = {_form(block) for block, _ in small.kinds}
    for layer in real_layers(real):
        if _form(block := real.blocks[layer]) not in forms:
            parts = " and ".join(type(branch.part).__name__ for branch in block.branches)
            raise InputError(
                f"in the shrunk model, the plugins make no block like layer {layer}, of {parts}, so it would go "
                "untested; let them choose a part by a flag or by the layer's number, and not by a size"
            )
