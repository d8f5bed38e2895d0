"""A microbatch on the device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.loader import Rows
from megatron_ext.runtime.device import upload


@dataclass(frozen=True)
class Microbatch:
    """The fields of `Rows`, each [samples, tokens]. All are None on a pipeline stage that needs no data."""

    tokens: Tensor | None = None
    labels: Tensor | None = None
    positions: Tensor | None = None
    loss_mask: Tensor | None = None
    documents: Tensor | None = None


def cut(rows: Rows, runs: list[range]) -> Rows:
    """A CP rank's tokens. The documents' numbers stay whole, since its queries see the other ranks' keys."""
    fields = {name: array for name, array in vars(rows).items() if name != "documents"}
    own = {name: np.hstack([array[:, run.start : run.stop] for run in runs]) for name, array in fields.items()}
    return replace(rows, **own)


def microbatches(rows: Rows | None, count: int, device: torch.device) -> list[Microbatch]:
    if rows is None:
        return [Microbatch()] * count
    fields = {k: upload(torch.from_numpy(v), device).chunk(count) for k, v in vars(rows).items() if v is not None}
    return [Microbatch(**{name: parts[index] for name, parts in fields.items()}) for index in range(count)]
