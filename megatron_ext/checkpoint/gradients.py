"""What --save-wgrads-interval stores: one iteration's gradients, under the names and in the format of a checkpoint."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.architecture import Architecture, Role, whole
from megatron_ext.checkpoint.folder import GRADIENTS_FILE, INDEX
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.tensors import Reader, StoredBox, index_files
from megatron_ext.common import places
from megatron_ext.common.errors import InputError
from megatron_ext.common.places import Place
from megatron_ext.common.versions import is_readable
from megatron_ext.runtime.device import HOST

# Version 2 adds the drift between the ranks' copies of each weight.
VERSION = 2
# A gradient that is zero but for rounding has no relative error. So none counts as smaller than this × the largest.
_FLOOR = 1e-3

Gradients = dict[str, Tensor]


def folder_of(save: str | Place, iteration: int) -> Place:
    return places.place(save) / "wgrads" / f"iter_{iteration:07}"


def partial_of(folder: Place) -> Place:
    """A store has no rename. There `begin` clears the place, and the index, which a reader needs, is written last."""
    return folder.with_name(f".{folder.name}.partial") if isinstance(folder, Path) else folder


def begin(folder: Place) -> None:
    if partial_of(folder) == folder:
        (folder / INDEX).unlink(missing_ok=True)
        places.remove_tree(folder)


def name_of(stored: whole.Stored) -> str:
    return stored.name if stored.layer is None else f"{stored.weight.key} of layer {stored.layer}"


def commit(folder: Place, stored: Iterable[StoredBox], iteration: int, drift: Mapping[str, float]) -> None:
    """The tensors are in the partial folder. An iteration that is run again replaces its gradients."""
    partial = partial_of(folder)
    header = {GRADIENTS_FILE: json.dumps({"version": VERSION, "drift": drift}).encode() + b"\n"}
    files = index_files(stored, iteration) | header
    for name in sorted(files, key=lambda name: name == INDEX):
        (partial / name).write_bytes(files[name])
    if isinstance(partial, Path):
        places.remove_tree(folder)
        partial.rename(str(folder))


def _header(folder: Place) -> dict[str, Any]:
    try:
        header = json.loads((folder / GRADIENTS_FILE).read_bytes())
        version = header["version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder} holds no gradients; run the job again, with --save-wgrads-interval") from None
    if not is_readable(version, VERSION):
        raise InputError(f"{folder} is of a later release; upgrade megatron-ext")
    return header


def read_drift(folder: Place) -> dict[str, float]:
    """For each weight whose copies on the ranks were not equal as the iteration began, their typical difference."""
    return _header(folder).get("drift", {})


def _in_backward_order(architecture: Architecture) -> list[whole.Stored]:
    def depth(stored: whole.Stored) -> float:
        if stored.layer is not None:
            return stored.layer
        return -1 if stored.weight.role in (Role.EMBEDDING, Role.POSITIONS) else math.inf

    return sorted(architecture.all_stored(), key=depth)[::-1]


def read(folder: Place, architecture: Architecture) -> Gradients:
    """In the order of the backward pass. Each layer's and each expert's are apart, so that no fault in one is lost."""
    _header(folder)
    reader = Reader(folder)
    tensors = {key: torch.empty(boxes[0].global_shape, device=HOST) for key, boxes in reader.boxes.items()}
    reader.fill(Piece(key, tuple(one.shape), (0,) * one.dim(), one) for key, one in tensors.items())
    gradients: Gradients = {}
    for stored in _in_backward_order(architecture):
        if stored.weight.role is Role.STATE:
            continue
        name, gradient = name_of(stored), tensors[stored.key][stored.index]
        if stored.weight.of_experts:
            gradients |= {f"{name}, expert {number}": one for number, one in enumerate(gradient)}
        else:
            gradients[name] = gradient
    return gradients


def errors(gradients: Gradients, reference: Gradients) -> dict[str, float]:
    """For each, the norm of the difference over the reference's norm. What is not finite has an infinite error."""
    floor = _FLOOR * torch.stack([expected.norm() for expected in reference.values()]).max()
    ratios = {
        name: float((gradients[name] - expected).norm() / expected.norm().maximum(floor))
        for name, expected in reference.items()
    }
    return {name: ratio if math.isfinite(ratio) else math.inf for name, ratio in ratios.items()}


def worst_error(gradients: Gradients, reference: Gradients) -> tuple[str, float]:
    return max(errors(gradients, reference).items(), key=lambda item: item[1])
