"""How a folder of checkpoints changes in a file system, where a rename makes each change whole. No torch import."""

import shutil
from collections.abc import Callable
from pathlib import Path

from megatron_ext.checkpoint import manifest
from megatron_ext.checkpoint.lock import Lock
from megatron_ext.checkpoint.names import NEXT_TRACKER, TRACKER
from megatron_ext.common.files import sync_folder, write_atomically
from megatron_ext.common.places import creating


class OnDisk:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock: Lock | None = None

    def lock(self, heartbeat: Callable[[], None]) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = Lock(self._path)
        self._lock.acquire(heartbeat)
        # First, since what a crash left may be what has filled the disk.
        for path in [*self._path.glob(".iter_*.partial"), *self._path.glob(".iter_*.removed")]:
            shutil.rmtree(path, ignore_errors=True)
        self._lock.take_lease()

    def holder(self) -> str | None:
        return Lock(self._path).holder()

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def unfinished(self) -> set[str]:
        return set()

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self._path / name, content)

    def partial(self, name: str) -> Path:
        return self._path / f".{name}.partial"

    def tensor_file(self, rank: int) -> str:
        return f"__{rank}_0.distcp"

    def begin(self, name: str) -> None:
        pass

    def discard(self, name: str) -> None:
        shutil.rmtree(self.partial(name), ignore_errors=True)

    def commit(self, name: str, files: dict[str, bytes], iteration: int) -> None:
        partial = self.partial(name)
        folders = {partial, partial / manifest.TOKENIZER_FOLDER, *((partial / file).parent for file in files)}
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for file_name, content in files.items():
            with creating(partial / file_name) as file:
                file.write(content)
        for folder in sorted(folders, reverse=True):
            sync_folder(folder)
        if self._lock:
            self._lock.check()
        with creating(self._path / NEXT_TRACKER) as file:
            file.write(str(iteration).encode())
        partial.rename(self._path / name)
        sync_folder(self._path)
        (self._path / NEXT_TRACKER).replace(self._path / TRACKER)
        sync_folder(self._path)

    def remove(self, name: str) -> None:
        # Renamed first, so that a crash cannot leave half a checkpoint under a checkpoint's name.
        shutil.rmtree((self._path / name).rename(self._path / f".{name}.removed"))

    def copy_share(self, name: str, new_name: str, rank: int, ranks: int, heartbeat: Callable[[], None]) -> None:
        pass

    def move(self, name: str, new_name: str) -> None:
        (self._path / name).rename(self._path / new_name)
