"""A microbatch on the device."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from megatron_ext.backends.boundaries import Boundaries
from megatron_ext.config.schema import Config
from megatron_ext.data.loader import Rows
from megatron_ext.runtime.device import upload


@dataclass(frozen=True)
class Microbatch:
    boundaries: Boundaries
    # Tensors of [samples, this rank's tokens]. All are None on a pipeline stage that needs no data.
    tokens: Any = None
    labels: Any = None
    positions: Any = None
    loss_mask: Any = None
    # As in `Rows`.
    filled: Any = None
    # As in `Rows`, on the stage that has the layers for multi-token prediction.
    later_tokens: Any = None
    all_labels: Any = None
    all_loss_masks: Any = None


def cut(rows: Rows, runs: list[range]) -> Rows:
    """A CP rank's tokens. The documents' numbers stay whole, since its queries see the other ranks' keys."""
    fields = {name: array for name, array in vars(rows).items() if name != "documents" and array is not None}
    own = {name: np.hstack([array[:, run.start : run.stop] for run in runs]) for name, array in fields.items()}
    return replace(rows, **own)


def microbatches(rows: Rows | None, count: int, config: Config, device: torch.device) -> list[Microbatch]:
    if rows is None:
        return [Microbatch(Boundaries(config.batch.micro_batch_size, config.model.seq_length, device))] * count
    samples = Boundaries(len(rows.tokens) // count, config.model.seq_length, device)
    arrays = {name: array for name, array in vars(rows).items() if name != "ends" and array is not None}
    fields = {name: upload(torch.from_numpy(array), device).chunk(count) for name, array in arrays.items()}
    boundaries = [samples] * count
    if rows.documents is not None:
        pairs = zip(fields.pop("documents"), np.split(rows.documents, count), strict=True)
        boundaries = [replace(samples, documents=there, documents_on_host=here) for there, here in pairs]
    return [Microbatch(one, **{name: parts[i] for name, parts in fields.items()}) for i, one in enumerate(boundaries)]
