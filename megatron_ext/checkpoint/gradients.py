"""What --save-wgrads-interval stores: one iteration's gradients, under the names and in the format of a checkpoint."""

import json
import math
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.architecture import Architecture, Role
from megatron_ext.checkpoint.folder import GRADIENTS_FILE
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.tensors import Reader, Stored, index_files
from megatron_ext.common.errors import InputError
from megatron_ext.common.versions import is_readable
from megatron_ext.runtime.device import HOST

VERSION = 1
# A gradient that is zero but for rounding has no relative error. So none counts as smaller than this × the largest.
_FLOOR = 1e-3

Gradients = dict[str, Tensor]


def folder_of(save: str | Path, iteration: int) -> Path:
    return Path(save, "wgrads", f"iter_{iteration:07}")


def partial_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def commit(folder: Path, stored: Iterable[Stored], iteration: int) -> None:
    """The tensors are in the partial folder. An iteration that is run again replaces its gradients."""
    partial = partial_of(folder)
    version = {GRADIENTS_FILE: json.dumps({"version": VERSION}).encode() + b"\n"}
    for name, content in (index_files(stored, iteration) | version).items():
        (partial / name).write_bytes(content)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def read(folder: Path, architecture: Architecture) -> Gradients:
    """Each layer's and each expert's apart, so that a fault in one is not lost among the others."""
    try:
        version = json.loads((folder / GRADIENTS_FILE).read_bytes())["version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder} holds no gradients; run the job again, with --save-wgrads-interval") from None
    if not is_readable(version, VERSION):
        raise InputError(f"{folder} is of a later release; upgrade megatron-ext")
    reader = Reader(folder)
    tensors = {key: torch.empty(boxes[0].global_shape, device=HOST) for key, boxes in reader.boxes.items()}
    reader.fill(Piece(key, tuple(whole.shape), (0,) * whole.dim(), whole) for key, whole in tensors.items())
    gradients: Gradients = {}
    for stored in architecture.all_stored():
        if stored.weight.role is Role.STATE:
            continue
        name = stored.name if stored.layer is None else f"{stored.weight.key} of layer {stored.layer}"
        gradient = tensors[stored.key][stored.index]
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
