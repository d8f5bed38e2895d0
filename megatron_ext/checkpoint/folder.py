"""Megatron's folder of checkpoints: `iter_0000100/` and `latest_checkpointed_iteration.txt`. No torch import."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint import manifest
from megatron_ext.checkpoint.in_store import InStore
from megatron_ext.checkpoint.names import NEXT_TRACKER, TRACKER
from megatron_ext.checkpoint.on_disk import OnDisk
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note, warning
from megatron_ext.common.objects import remembering
from megatron_ext.common.places import Place, place, read_range
from megatron_ext.common.versions import is_readable

# Where each tensor of a checkpoint lies.
INDEX = ".metadata"
RUN_ID_FILE = "run_id.txt"
# In a branch's folder from its first start: the checkpoint that it begins from.
PARENT_FILE = "parent.json"
# Marks what --save-wgrads-interval wrote, which would otherwise pass for weights.
GRADIENTS_FILE = "gradients.json"


def name_of(iteration: int) -> str:
    return f"iter_{iteration:07}"


def iteration_of(path: Place) -> int | None:
    match = re.fullmatch(r"iter_(\d+)", path.name, re.ASCII)
    return int(match[1]) if match else None


def is_checkpoint(path: Place) -> bool:
    return (path / manifest.FILE).exists() or ((path / INDEX).exists() and not _is_unfinished(path))


def _is_unfinished(path: Place) -> bool:
    return (
        not isinstance(path, Path) and path.name.startswith("iter_") and path.name in InStore(path.parent).unfinished()
    )


def is_ours(path: Place) -> bool:
    """Whether megatron-ext wrote this checkpoint, even if its manifest is lost.

    From 0.20 on Megatron-LM also keeps a tokenizer in each checkpoint, but beside a `run_config.yaml`.
    """
    if (path / manifest.FILE).exists():
        return True
    return (path / manifest.TOKENIZER_FOLDER).exists() and not (path / "run_config.yaml").exists()


def other_format(path: Place) -> str | None:
    """What to tell of a checkpoint that is in a format which is not read."""
    if (path / GRADIENTS_FILE).is_file():
        return f"{path} holds gradients, not weights; give the run's --save folder"
    if is_checkpoint(path):
        return None
    convert = "have Megatron-LM convert it, with --ckpt-convert-format torch_dist --ckpt-convert-save DIR"
    if any(path.glob("mp_rank_*/")):
        return f"{path} is in Megatron-LM's `torch` format (mp_rank_*); {convert}, and give DIR with --finetune"
    if any(path.glob("*/.zarray")):
        return f"{path} is in Megatron-LM's `zarr` format; {convert}, and give DIR with --finetune"
    if any(path.glob("*model_states.pt")) or any(path.glob("global_step*/*model_states.pt")):
        return f"{path} is DeepSpeed's; save it as a Hugging Face model, and run `megatron-ext import-hf`"
    if (path / "config.json").is_file() and (any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin"))):
        return f"{path} is a Hugging Face model; turn it into a checkpoint with `megatron-ext import-hf`"
    return None


class Folder:
    def __init__(self, path: str | Place) -> None:
        self.path = place(path)
        self._medium = OnDisk(self.path) if isinstance(self.path, Path) else InStore(self.path)

    def checkpoint(self, iteration: int) -> Place:
        """Its name has seven digits, unless someone has renamed it."""
        usual = self.path / name_of(iteration)
        others = (path for path in self.path.glob(f"iter_*{iteration}") if iteration_of(path) == iteration)
        return usual if usual.exists() else min(others, default=usual, key=str)

    @remembering()
    def iterations(self) -> list[int]:
        """Newest first."""
        unfinished = self._medium.unfinished()
        found = (iteration_of(p) for p in self.path.glob("iter_*") if p.is_dir() and p.name not in unfinished)
        return sorted({iteration for iteration in found if iteration is not None}, reverse=True)

    @remembering()
    def is_used(self) -> bool:
        has_run = self.iterations() or (self.path / TRACKER).exists()
        return bool(has_run or is_checkpoint(self.path) or any(self.path.glob("mp_rank_*")))

    def _tracked(self, name: str) -> str:
        """An iteration's number, where the file has that or a checkpoint's name."""
        content = ""
        with suppress(FileNotFoundError):  # the holder may remove it at any moment
            if (self.path / name).is_file():
                content = read_range(self.path / name, 0, 200).decode("utf-8-sig", "replace").strip()
        match = re.fullmatch(r"(?:iter_)?([0-9]{1,18})/?", content)
        return str(int(match[1])) if match else content

    def parent(self) -> dict[str, Any] | None:
        if not (file := self.path / PARENT_FILE).is_file():
            return None
        with suppress(ValueError, KeyError, TypeError):
            content = json.loads(file.read_bytes())
            if is_readable(content["version"], 1):
                return {key: content[key] for key in ("run_id", "iteration", "path")}
        raise InputError(f"{file} is damaged, or of a later release; remove it, and give --ckpt-step")

    def set_parent(self, parent: dict[str, Any]) -> None:
        self._medium.write(PARENT_FILE, json.dumps(parent | {"version": 1}).encode() + b"\n")

    def tracker_warning(self) -> Note | None:
        """Tells of a tracker that `candidates` cannot follow."""
        iterations, tracked = self.iterations(), self._tracked(TRACKER)
        followed = tracked == "release" or (
            tracked.isascii() and tracked.isdigit() and int(tracked) >= min(iterations or [0])
        )
        if followed or not iterations or not (self.path / TRACKER).exists():
            return None
        return warning(f"{self.path / TRACKER} says {tracked!r}, which is no checkpoint here, so the newest is used")

    @remembering()
    def candidates(self) -> list[Place]:
        """What a load may use, best first. The one that the tracker names is listed even if it is gone."""
        iterations, tracked = self.iterations(), self._tracked(TRACKER)
        if is_checkpoint(self.path):
            return [self.path]
        if (pending := self._tracked(NEXT_TRACKER)) in map(str, iterations):
            tracked = pending
        if tracked == "release":
            return [self.path / tracked]
        if re.fullmatch(r"[0-9]{1,18}", tracked) and (not iterations or int(tracked) >= iterations[-1]):
            iterations = [int(tracked), *(iteration for iteration in iterations if iteration < int(tracked))]
        return [self.checkpoint(iteration) for iteration in iterations]

    def run_id(self) -> str:
        return file.read_text().strip() if (file := self.path / RUN_ID_FILE).is_file() else ""

    def set_run_id(self, run_id: str) -> None:
        self._medium.write(RUN_ID_FILE, f"{run_id}\n".encode())

    def lock(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Become the folder's only writer, and clear what a crash left."""
        self._medium.lock(heartbeat)

    def holder(self) -> str | None:
        """Who holds the lock, if another process does."""
        return self._medium.holder()

    def unlock(self) -> None:
        self._medium.unlock()

    def begin(self, iteration: int) -> None:
        """The holder calls it before any rank writes in `partial`."""
        self._medium.begin(name_of(iteration))

    def partial(self, iteration: int) -> Place:
        """Where a checkpoint's files lie until it is committed."""
        return self._medium.partial(name_of(iteration))

    def tensor_file(self, rank: int) -> str:
        return self._medium.tensor_file(rank)

    def commit(self, iteration: int, files: dict[str, bytes]) -> None:
        """Add the small files, with the manifest, to tensors that are synced, and make that checkpoint the latest."""
        self._medium.commit(name_of(iteration), files, iteration)

    def discard(self, iteration: int) -> None:
        """Clear what has not been committed, as far as that is possible."""
        self._medium.discard(name_of(iteration))

    def amend(self, checkpoint: Place, content: bytes) -> None:
        self._medium.write(f"{checkpoint.name}/{manifest.FILE}", content)

    def remove(self, checkpoint: Place) -> None:
        self._medium.remove(checkpoint.name)

    def rewind(self, iteration: int, damaged: set[Place]) -> dict[Place, Place]:
        """Make `iteration` the latest. Later checkpoints are never deleted. Returns where each is to be set aside."""
        self._medium.write(TRACKER, str(iteration).encode())
        (self.path / NEXT_TRACKER).unlink(missing_ok=True)
        moves = {}
        for later in (self.checkpoint(found) for found in self.iterations() if found > iteration):
            reason = "damaged" if later.name in {path.name for path in damaged} else "superseded"
            names = (later.with_name(f"{later.name}.{reason}" + f"-{n}" * (n > 1)) for n in count(1))
            moves[later] = next(name for name in names if not name.exists())
            self._medium.begin(moves[later].name)
        return moves

    def copy_share(self, later: Place, aside: Place, rank: int, ranks: int, heartbeat: Callable[[], None]) -> None:
        """Each rank calls it before `set_aside`. Where there is no rename, they share the work of a copy."""
        self._medium.copy_share(later.name, aside.name, rank, ranks, heartbeat)

    def set_aside(self, later: Place, aside: Place) -> None:
        self._medium.move(later.name, aside.name)
