"""Megatron's folder of checkpoints: `iter_0000100/` and `latest_checkpointed_iteration.txt`. No torch import."""

import os
import re
import shutil
import socket
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO

from megatron_ext.checkpoint import manifest
from megatron_ext.errors import InputError
from megatron_ext.files import sync_file, sync_folder, try_lock, write_atomically

TRACKER = "latest_checkpointed_iteration.txt"
# The tracker's next content. It is written before a checkpoint gets its name, so a crash between the two loses nothing.
_NEXT_TRACKER = f".{TRACKER}.next"
_LOCK_WAIT_SECONDS = 2


def iteration_of(path: Path) -> int | None:
    match = re.fullmatch(r"iter_(\d+)", path.name, re.ASCII)
    return int(match[1]) if match else None


def is_checkpoint(path: Path) -> bool:
    return any((path / name).exists() for name in (manifest.FILE, ".metadata"))


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock: IO[str] | None = None

    def checkpoint(self, iteration: int) -> Path:
        return self.path / f"iter_{iteration:07}"

    def partial(self, iteration: int) -> Path:
        return self.path / f".iter_{iteration:07}.partial"

    def iterations(self) -> list[int]:
        """Newest first."""
        found = (iteration_of(path) for path in self.path.glob("iter_*") if path.is_dir())
        return sorted((iteration for iteration in found if iteration is not None), reverse=True)

    def is_used(self) -> bool:
        return bool(self.iterations()) or (self.path / TRACKER).exists() or is_checkpoint(self.path)

    def _tracked(self, name: str) -> str:
        path = self.path / name
        return path.read_text("utf-8-sig", "replace").strip() if path.is_file() else ""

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

    def lock(self) -> bool:
        """Become the folder's only writer, and clear what a crash left. False if the file system has no locks."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = open(self.path / ".lock", "a+")  # noqa: SIM115
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while (locked := try_lock(self._lock)) is False:
            if time.monotonic() > deadline:
                self._lock.seek(0)
                holder = self._lock.read(200).strip()
                raise InputError(
                    f"--save {self.path} is in use by another job ({holder}); stop it, or give another folder"
                )
            time.sleep(0.1)
        self._lock.truncate(0)
        self._lock.write(f"process {os.getpid()} on {socket.gethostname()}\n")
        self._lock.flush()
        for path in [*self.path.glob(".iter_*.partial"), *self.path.glob(".iter_*.removed")]:
            shutil.rmtree(path, ignore_errors=True)
        return bool(locked)

    def holder(self) -> str | None:
        """Who holds the lock, if another process does."""
        with suppress(OSError), open(self.path / ".lock", "r+") as file:
            return file.read(200).strip() or "unknown" if try_lock(file) is False else None
        return None

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def publish(self, iteration: int) -> None:
        """Give a whole, synced checkpoint its name, and make it the latest."""
        sync_folder(self.partial(iteration))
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

    def prune(self, keep: int) -> None:
        for iteration in self.iterations()[keep:]:
            # Renamed first, so that a crash cannot leave half a checkpoint under a checkpoint's name.
            shutil.rmtree(self.checkpoint(iteration).rename(self.path / f".iter_{iteration:07}.removed"))
