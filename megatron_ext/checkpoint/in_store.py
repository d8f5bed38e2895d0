"""How a folder of checkpoints changes in an object store, which has no rename. No torch import.

A checkpoint is written under its own name, and its manifest commits it. While one is written or removed, an empty
object beside it marks it. So one listing tells which may be unfinished, and only those are ever cleared: a checkpoint
of Megatron-LM has no manifest either.
"""

import errno
import re
import secrets
from collections.abc import Callable
from contextlib import suppress

from megatron_ext.checkpoint import manifest
from megatron_ext.checkpoint.lease import Lease
from megatron_ext.checkpoint.names import NEXT_TRACKER, TRACKER
from megatron_ext.common import objects
from megatron_ext.common.objects import ObjectPath

_LARGEST_PUT = 2**25


def _mark(name: str) -> str:
    return f".{name}.unfinished"


class InStore:
    def __init__(self, path: ObjectPath) -> None:
        self._path, self._lease = path, Lease(path)

    def lock(self, heartbeat: Callable[[], None]) -> None:
        self._lease.acquire(heartbeat)
        for name in self._marked():
            self._clear(name)
            heartbeat()

    def holder(self) -> str | None:
        return self._lease.holder()

    def unlock(self) -> None:
        self._lease.release()

    def _marked(self) -> set[str]:
        found = (re.fullmatch(r"\.(iter_.+)\.unfinished", path.name) for path in self._path.iterdir())
        return {match[1] for match in found if match}

    def _is_committed(self, name: str) -> bool:
        return (self._path / name / manifest.FILE).is_file()

    def unfinished(self) -> set[str]:
        return {name for name in self._marked() if not self._is_committed(name)}

    def _clear(self, name: str) -> None:
        """Remove a checkpoint's mark, and before them its files, unless it is committed."""
        if not self._is_committed(name):
            files = objects.listing((self._path / name).url, recursive=True).objects
            self._lease.check()
            objects.delete(*(one.url for one in files))
        (self._path / _mark(name)).unlink()

    def write(self, name: str, content: bytes) -> None:
        if len(content) <= _LARGEST_PUT:
            objects.put((self._path / name).url, content, guard=self._lease.check)
        else:
            self._lease.check()
            (self._path / name).write_bytes(content)

    def partial(self, name: str) -> ObjectPath:
        return self._path / name

    def tensor_file(self, rank: int) -> str:
        """A job that has lost the lease may still finish an upload, which must not replace a file of its successor."""
        return f"__{rank}_{secrets.randbelow(10**9)}.distcp"

    def begin(self, name: str) -> None:
        self._lease.check()
        if self._is_committed(name):
            raise FileExistsError(errno.EEXIST, "it holds a checkpoint already", str(self._path / name))
        self.write(_mark(name), b"")

    def discard(self, name: str) -> None:
        with suppress(OSError):
            # If the lease is lost, its next holder may have cleared the mark before this job's last file arrived.
            if not self._is_committed(name) and (self._path / name).is_dir():
                (self._path / _mark(name)).touch()
            self._lease.check()
            self._clear(name)

    def commit(self, name: str, files: dict[str, bytes], iteration: int) -> None:
        for file in sorted(files.keys() - {manifest.FILE}):
            self.write(f"{name}/{file}", files[file])
        self.write(NEXT_TRACKER, str(iteration).encode())
        objects.put((self._path / name / manifest.FILE).url, files[manifest.FILE], new=True, guard=self._lease.check)
        self.write(TRACKER, str(iteration).encode())
        objects.delete((self._path / NEXT_TRACKER).url, (self._path / _mark(name)).url)

    def remove(self, name: str) -> None:
        self.write(_mark(name), b"")
        (self._path / name / manifest.FILE).unlink()
        self._clear(name)

    def copy_share(self, name: str, new_name: str, rank: int, ranks: int, heartbeat: Callable[[], None]) -> None:
        old, new = self._path / name, self._path / new_name
        for one in objects.listing(old.url, recursive=True).objects[rank::ranks]:
            if one.url != (old / manifest.FILE).url:
                objects.copy(one, new.url + one.url.removeprefix(old.url), heartbeat)

    def move(self, name: str, new_name: str) -> None:
        old, new = self._path / name, self._path / new_name
        # What has come since the ranks made their lists, as a branch's mark can, may have shifted their shares too.
        copied = {one.url.removeprefix(new.url) for one in objects.listing(new.url, recursive=True).objects}
        files = objects.listing(old.url, recursive=True).objects
        for one in sorted(files, key=lambda one: one.url == (old / manifest.FILE).url):
            if (file := one.url.removeprefix(old.url)) not in copied:
                objects.copy(one, new.url + file)
        (self._path / _mark(new_name)).unlink()
        self.remove(name)
