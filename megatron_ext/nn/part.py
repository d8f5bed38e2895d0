"""The base of each part's module, whose parameters are made from the part's own list of weights."""

import torch
from torch import nn

from megatron_ext.architecture import Part, Split
from megatron_ext.backends.interface import Backend


class PartModule(nn.Module):
    def __init__(self, part: Part, backend: Backend, submodules: dict[str, nn.Module] | None = None) -> None:
        """`submodules` bring their own parameters."""
        super().__init__()
        submodules, weights = submodules or {}, {weight.name: weight for weight in part.weights()}
        for name, weight in weights.items():
            path, _, last = name.rpartition(".")
            if (owner := name.partition(".")[0]) in submodules:
                self.add_module(owner, submodules[owner])
            elif weight.is_plain_matrix and path and last == "weight":
                build = backend.row_linear if weight.split is Split.INPUTS else backend.column_linear
                self._attach(path, build(weight, f"{path}.bias" in weights))
            elif not (last == "bias" and f"{path}.weight" in weights and weights[f"{path}.weight"].is_plain_matrix):
                self._attach(name, nn.Parameter(torch.empty(weight.local_shape(backend.config.parallel.tp))))
        for name, module in submodules.items():  # those without weights
            self.add_module(name, module)

    def _attach(self, path: str, value: nn.Module | nn.Parameter) -> None:
        *parents, last = path.split(".")
        holder: nn.Module = self
        for name in parents:
            if not hasattr(holder, name):
                holder.add_module(name, nn.Module())
            holder = holder.get_submodule(name)
        setattr(holder, last, value)
