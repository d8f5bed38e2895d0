"""The tensors of a `torch_dist` checkpoint, which is PyTorch's distributed checkpoint format.

megatron-core's writer forks helper processes that a stop signal kills, and its reader unpickles whatever it finds.
These write and read the same files from one thread, with a checksum on the way, and run no code from them.
"""

import io
import json
import math
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megatron_ext.architecture import EMBEDDING, OUTPUT, architecture_of
from megatron_ext.checkpoint import pickles
from megatron_ext.checkpoint.folder import INDEX
from megatron_ext.checkpoint.manifest import BOX_CHECKSUMS, Damaged, Manifest
from megatron_ext.checkpoint.megatron_args import HYBRID_MODEL
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note
from megatron_ext.common.objects import StoreError
from megatron_ext.common.places import Place, creating, read_ranges
from megatron_ext.config.schema import Config
from megatron_ext.runtime.device import HOST

# A reader takes a stored box whole, however little of it it needs.
_BOX_BYTES = 2**24

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata TensorProperties MetadataIndex "
        "StorageMeta _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
    "torch.serialization": "_get_layout",
    "torch": "Size float64 float32 float16 bfloat16 int64 int32 uint8 bool",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}
# megatron-core 0.11 to 0.15 also keep their plans for writing in the index. Nothing here looks at them.
_INERT = {"megatron.core.dist_checkpointing.strategies.torch": "MCoreSavePlan MCoreMetadata"}
_NOT_WEIGHTS = re.compile(r"(^|\.)optimizer\.|^rng_state|^rerun_state|_extra_state")


@dataclass(frozen=True)
class StoredBox:
    """Where one box of a tensor lies."""

    key: str
    global_shape: tuple[int, ...]
    dtype: torch.dtype
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    file: str
    start: int
    length: int
    # Only of a box that was saved to a store.
    checksum: str = ""


class _Hashing:
    def __init__(self, file: BinaryIO, each_box: bool) -> None:
        self._file, self.digest, self.size = file, xxhash.xxh3_64(), 0
        self._box = xxhash.xxh3_64() if each_box else None
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        self.digest.update(content)
        if self._box:
            self._box.update(content)
        self.size += len(content)
        # torch.save would turn the error into one about its zip file, or abort in a destructor.
        try:
            if not self.error:
                self._file.write(content)
        except OSError as error:
            self.error = error
        return len(content)

    def flush(self) -> None:
        pass

    def end_box(self) -> str:
        if not self._box:
            return ""
        checksum = self._box.hexdigest()
        self._box.reset()
        return checksum


def _boxes(piece: Piece) -> Iterator[Piece]:
    axis = max(0, piece.data.dim() - 2)
    rows = max(1, _BOX_BYTES * piece.data.shape[axis] // piece.data.nbytes)
    for index, data in enumerate(piece.data.split(rows, axis)):
        offset = list(piece.offset)
        offset[axis] += index * rows
        yield replace(piece, offset=tuple(offset), data=data)


def write_pieces(
    path: Place, pieces: Iterable[Piece], heartbeat: Callable[[], None] = lambda: None
) -> tuple[list[StoredBox], tuple[int, str]]:
    """Write and sync one file. Returns where its boxes lie, and its size and checksum."""
    stored = []
    with creating(path) as file:
        stream: Any = _Hashing(file, each_box=not isinstance(path, Path))
        for box in (box for piece in pieces for box in _boxes(piece)):
            data, start = box.data.to(HOST).contiguous(), stream.size
            # torch.save writes a view's whole storage. By way of NumPy, the view becomes a storage of its own.
            alone = torch.from_numpy(data.view(-1).view(torch.uint8).numpy()).view(data.dtype).view(data.shape)
            torch.save(alone, stream)
            if stream.error:
                raise stream.error
            place = (box.offset, tuple(data.shape), path.name, start, stream.size - start)
            stored.append(StoredBox(box.key, box.global_shape, data.dtype, *place, stream.end_box()))
            heartbeat()
    return stored, (stream.size, stream.digest.hexdigest())


def index_files(stored: Iterable[StoredBox], iteration: int) -> dict[str, bytes]:
    """The small files that make a folder of tensors a checkpoint for megatron-core."""
    tensors: dict[str, Any] = {}
    places = {}
    checksums: dict[str, dict[int, str]] = defaultdict(dict)
    for box in stored:
        empty = dcp.TensorStorageMetadata(dcp.TensorProperties(box.dtype), torch.Size(box.global_shape), [])
        chunks = tensors.setdefault(box.key, empty).chunks
        places[dcp.MetadataIndex(box.key, box.offset, len(chunks))] = _StorageInfo(box.file, box.start, box.length)
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)))
        if box.checksum:
            checksums[box.file][box.start] = box.checksum
    common = io.BytesIO()
    torch.save({"iteration": iteration, "checkpoint_version": 3.0}, common)
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    return {
        INDEX: pickle.dumps(dcp.Metadata(tensors, planner_data={}, storage_data=places)),
        "common.pt": common.getvalue(),
        "metadata.json": json.dumps(backends | {"common_backend": "torch", "common_backend_version": 1}).encode(),
    } | ({BOX_CHECKSUMS: json.dumps(checksums).encode()} if checksums else {})


def _matrices(offset: tuple[int, ...], shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The index of each matrix that a box touches, along all axes but the last two."""
    return product(*(range(start, start + size) for start, size in zip(offset[:-2], shape[:-2], strict=True)))


class Reader:
    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.boxes: dict[str, list[StoredBox]] = defaultdict(list)
        try:
            index = pickles.loads((folder / INDEX).read_bytes(), _ALLOWED, _INERT)
            checksums = json.loads(file.read_bytes()) if (file := folder / BOX_CHECKSUMS).is_file() else None
            for key, tensor in index.state_dict_metadata.items():
                for chunk in getattr(tensor, "chunks", ()):
                    at = index.storage_data[dcp.MetadataIndex(key, chunk.offsets)]
                    place = (
                        tuple(chunk.offsets),
                        tuple(chunk.sizes),
                        Path(at.relative_path).name,
                        at.offset,
                        at.length,
                        checksums[at.relative_path][str(at.offset)] if checksums else "",
                    )
                    self.boxes[key].append(StoredBox(key, tuple(tensor.size), tensor.properties.dtype, *place))
        except StoreError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(
                f"{folder / INDEX} is not a checkpoint's index ({error}); restore it from a copy"
            ) from None
        self._corners = {key: np.array([(b.offset, b.shape) for b in boxes]) for key, boxes in self.boxes.items()}
        # Stacked layers of experts have a box for each layer and expert, too many to compare with every piece.
        self._by_matrix: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
        for key, boxes in self.boxes.items():
            for number, box in enumerate(boxes):
                for matrix in _matrices(box.offset, box.shape):
                    self._by_matrix[key, matrix].append(number)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: boxes[0].global_shape for key, boxes in self.boxes.items() if not _NOT_WEIGHTS.search(key)}

    def slabs(self, key: str) -> Iterator[Piece]:
        """A whole tensor in fp32, a few rows of one matrix at a time. The cuts do not depend on who wrote it."""
        shape = self.boxes[key][0].global_shape
        axis = max(0, len(shape) - 2)
        rows = max(1, _BOX_BYTES // (4 * math.prod(shape[axis + 1 :])))
        for index in np.ndindex(shape[:axis]):
            for first in range(0, shape[axis], rows):
                size = (*(1,) * axis, min(rows, shape[axis] - first), *shape[axis + 1 :])
                offset = (*index, first, 0)[: len(shape)]
                self.fill([slab := Piece(key, shape, offset, torch.empty(size, device=HOST))])
                yield slab

    def check_shapes(self, config: Config, manifest: Manifest | None) -> None:
        """A checkpoint of stock megatron-core has no flags of ours to compare, only shapes.

        A fine-tune may change the vocabulary and the layers for multi-token prediction.
        """
        model = replace(config.model, mtp_num_layers=manifest.flags["mtp_num_layers"] if manifest else 0)
        config = replace(config, model=model, vocab=manifest.vocab if manifest else config.vocab)
        wanted, found = architecture_of(config).shapes, self.weight_shapes()
        if "decoder.final_norm.weight" in found:  # which GPTModel calls final_layernorm
            raise InputError(f"{self.folder} {HYBRID_MODEL}")
        for key in (EMBEDDING, OUTPUT):
            if key in found and found[key][0] > config.vocab:  # padding
                found[key] = (config.vocab, *found[key][1:])
        if wrong := [key for key in wanted | found if wanted.get(key) != found.get(key)]:
            raise InputError(
                *(
                    f"{key} is {list(found.get(key, ())) or 'absent'} in {self.folder}, and "
                    f"{list(wanted.get(key, ())) or 'absent'} by the flags; give those that it was trained with"
                    for key in wrong[:6]
                )
            )

    def padding_notes(self, vocab: int) -> list[Note]:
        extra = self.boxes[EMBEDDING][0].global_shape[0] - vocab
        if extra <= 0:
            return []
        return [Note(f"the last {extra:,} of the embedding's rows are left out as padding; --vocab-size keeps them")]

    def fill(self, pieces: Iterable[Piece], heartbeat: Callable[[], None] = lambda: None) -> None:
        """Copy into each piece what the stored boxes hold of it. Each box that is needed is read once."""
        wanted = defaultdict(list)
        for piece in pieces:
            matrices = _matrices(piece.offset, tuple(piece.data.shape))
            near = np.array(sorted({n for matrix in matrices for n in self._by_matrix[piece.key, matrix]}), int)
            low, size = self._corners[piece.key][near].transpose(1, 0, 2)
            shared = np.minimum(low + size, np.add(piece.offset, piece.data.shape)) - np.maximum(low, piece.offset)
            elements = shared.clip(0).prod(1)
            if elements.sum() != math.prod(piece.data.shape):
                raise InputError(f"{self.folder} lacks a part of {piece.key}; restore it from a copy")
            for number in near[elements > 0]:
                wanted[self.boxes[piece.key][number]].append(piece)
        boxes = sorted(wanted, key=lambda box: (box.file, box.start))
        contents = read_ranges([(self.folder / box.file, box.start, box.length) for box in boxes])
        for box in boxes:
            data = self._decode(box, contents)
            for piece in wanted[box]:
                own, other = piece.overlap(box.offset, box.shape) or ()
                piece.data[own] = data[other]
            heartbeat()

    def _decode(self, box: StoredBox, contents: Iterator[bytes]) -> torch.Tensor:
        try:
            content = next(contents)
            if box.checksum and xxhash.xxh3_64_hexdigest(content) != box.checksum:
                damage = Damaged(f"{box.file} fails its checksum")
                damage.folder = self.folder
                raise damage
            return torch.load(io.BytesIO(content), HOST, weights_only=True).reshape(box.shape)
        except StoreError:
            raise
        except (OSError, EOFError, RuntimeError, ValueError, AttributeError, pickle.UnpicklingError):
            raise InputError(f"{self.folder / box.file}: {box.key} cannot be read; restore it from a copy") from None
