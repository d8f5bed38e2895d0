"""A folder that gets its name only when it is whole."""

import glob
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import naming, sync_file, sync_folder, try_lock

_SUFFIX, _LOCK = ".partial", "lock"


def _clear_what_was_killed(output: Path) -> None:
    """Where the file system has no locks, this also ends a live export to the same folder, with an error."""
    for scratch in output.parent.glob(f".{glob.escape(output.name)}.{'[!.]' * 8}{_SUFFIX}"):
        with suppress(FileNotFoundError), open(scratch / _LOCK, "r+b") as lock:
            if try_lock(lock) is False:
                raise InputError(f"--output {output} is being written by another export; wait, or give another folder")
        shutil.rmtree(scratch)


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` if the block ends well."""
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    _clear_what_was_killed(output)
    scratch = Path(tempfile.mkdtemp(_SUFFIX, f".{output.name}.", output.parent))
    try:
        with naming(output), open(scratch / _LOCK, "wb") as lock:
            try_lock(lock)
            (partial := scratch / "model").mkdir()
            yield partial
            for path in filter(Path.is_file, partial.rglob("*")):
                with open(path, "rb") as file:
                    sync_file(file)
            sync_folder(partial)
            partial.replace(output)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
