"""Megatron's folder of checkpoints: `iter_0000100/` and `latest_checkpointed_iteration.txt`. No torch import."""

import json
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint import manifest
from megatron_ext.checkpoint.lock import Lock
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import is_url, sync_file, sync_folder, url_refusal, write_atomically
from megatron_ext.common.notes import Note, warning
from megatron_ext.common.versions import is_readable

TRACKER = "latest_checkpointed_iteration.txt"
# The tracker's next content. It is written before a checkpoint gets its name, so a crash between the two loses nothing.
_NEXT_TRACKER = f".{TRACKER}.next"
# Where each tensor of a checkpoint lies.
INDEX = ".metadata"
RUN_ID_FILE = "run_id.txt"
# In a branch's folder from its first start: the checkpoint that it begins from.
PARENT_FILE = "parent.json"
# Marks what --save-wgrads-interval wrote, which would otherwise pass for weights.
GRADIENTS_FILE = "gradients.json"


def iteration_of(path: Path) -> int | None:
    match = re.fullmatch(r"iter_(\d+)", path.name, re.ASCII)
    return int(match[1]) if match else None


def is_checkpoint(path: Path) -> bool:
    return any((path / name).exists() for name in (manifest.FILE, INDEX))


def is_ours(path: Path) -> bool:
    """Whether megatron-ext wrote this checkpoint, even if its manifest is lost.

    From 0.20 on Megatron-LM also keeps a tokenizer in each checkpoint, but beside a `run_config.yaml`.
    """
    has_our_tokenizer = (path / manifest.TOKENIZER_FOLDER).exists() and not (path / "run_config.yaml").exists()
    return has_our_tokenizer or (path / manifest.FILE).exists()


def other_format(path: Path) -> str | None:
    """What to tell of a checkpoint that is in a format which is not read."""
    if (path / GRADIENTS_FILE).exists():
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
    def __init__(self, path: str | Path) -> None:
        if is_url(path):
            raise InputError(url_refusal(path))
        self.path = Path(path)
        self._lock: Lock | None = None

    def checkpoint(self, iteration: int) -> Path:
        """Its name has seven digits, unless someone has renamed it."""
        usual = self.path / f"iter_{iteration:07}"
        others = (path for path in self.path.glob(f"iter_*{iteration}") if iteration_of(path) == iteration)
        return usual if usual.exists() else min(others, default=usual)

    def partial(self, iteration: int) -> Path:
        return self.path / f".iter_{iteration:07}.partial"

    def iterations(self) -> list[int]:
        """Newest first."""
        found = (iteration_of(path) for path in self.path.glob("iter_*") if path.is_dir())
        return sorted({iteration for iteration in found if iteration is not None}, reverse=True)

    def is_used(self) -> bool:
        holds_one = is_checkpoint(self.path) or any(self.path.glob("mp_rank_*"))
        return bool(self.iterations() or (self.path / TRACKER).exists() or holds_one)

    def _tracked(self, name: str) -> str:
        """An iteration's number, where the file has that or a checkpoint's name."""
        if not (self.path / name).is_file():
            return ""
        with open(self.path / name, encoding="utf-8-sig", errors="replace") as file:
            content = file.read(200).strip()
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
        write_atomically(self.path / PARENT_FILE, json.dumps(parent | {"version": 1}).encode() + b"\n")

    def tracker_warning(self) -> Note | None:
        """Tells of a tracker that `candidates` cannot follow."""
        iterations, tracked = self.iterations(), self._tracked(TRACKER)
        followed = tracked == "release" or (
            tracked.isascii() and tracked.isdigit() and int(tracked) >= min(iterations or [0])
        )
        if followed or not iterations or not (self.path / TRACKER).exists():
            return None
        return warning(f"{self.path / TRACKER} says {tracked!r}, which is no checkpoint here, so the newest is used")

    def candidates(self) -> list[Path]:
        """What a load may use, best first. The one that the tracker names is listed even if it is gone."""
        if is_checkpoint(self.path):
            return [self.path]
        iterations, tracked = self.iterations(), self._tracked(TRACKER)
        if (pending := self._tracked(_NEXT_TRACKER)) in map(str, iterations):
            tracked = pending
        if tracked == "release":
            return [self.path / tracked]
        if re.fullmatch(r"[0-9]{1,18}", tracked) and (not iterations or int(tracked) >= iterations[-1]):
            iterations = [int(tracked), *(iteration for iteration in iterations if iteration < int(tracked))]
        return [self.checkpoint(iteration) for iteration in iterations]

    def run_id(self) -> str:
        return file.read_text().strip() if (file := self.path / RUN_ID_FILE).is_file() else ""

    def lock(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Become the folder's only writer, and clear what a crash left."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = Lock(self.path)
        self._lock.acquire(heartbeat)
        # First, since what a crash left may be what has filled the disk.
        for path in [*self.path.glob(".iter_*.partial"), *self.path.glob(".iter_*.removed")]:
            shutil.rmtree(path, ignore_errors=True)
        self._lock.take_lease()

    def holder(self) -> str | None:
        """Who holds the lock, if another process does."""
        return Lock(self.path).holder()

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def commit(self, iteration: int) -> None:
        """Give a whole, synced checkpoint its name, and make it the latest."""
        sync_folder(self.partial(iteration))
        if self._lock:
            self._lock.check()
        with open(self.path / _NEXT_TRACKER, "w") as file:
            file.write(str(iteration))
            sync_file(file)
        self.partial(iteration).rename(self.checkpoint(iteration))
        sync_folder(self.path)
        (self.path / _NEXT_TRACKER).replace(self.path / TRACKER)
        sync_folder(self.path)

    def rewind(self, iteration: int, damaged: set[Path]) -> list[Path]:
        """Make `iteration` the latest. Later checkpoints are renamed, never deleted. Returns their new names."""
        write_atomically(self.path / TRACKER, str(iteration).encode())
        (self.path / _NEXT_TRACKER).unlink(missing_ok=True)
        moved = []
        for later in (self.checkpoint(found) for found in self.iterations() if found > iteration):
            reason = "damaged" if later.name in {path.name for path in damaged} else "superseded"
            names = (later.with_name(f"{later.name}.{reason}" + f"-{n}" * (n > 1)) for n in count(1))
            moved.append(later.rename(next(name for name in names if not name.exists())))
        return moved
