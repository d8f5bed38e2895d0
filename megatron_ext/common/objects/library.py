"""obstore and its clients, which each process needs for itself.

obstore starts its threads once, and keeps them in a static variable of its compiled module. A fork has that variable
and not the threads, so its first request would hang for good. It therefore loads a copy of the module.
"""

import importlib.machinery
import importlib.util
import os
import shutil
import sys
import threading
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import environment

# With one more request's timeout, this stays below the ten minutes after which the watchdog ends a run.
PATIENCE_SECONDS = 300
LONGEST_PAUSE_SECONDS = 4
_COMPILED = "obstore._obstore"


class Use(Enum):
    PROBE = "the first request, which finds a wrong endpoint soon"
    REQUEST = "one request, which the caller repeats"
    UPLOAD = "the parts of an upload, which only obstore can repeat"


class Library:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._module: Any = None
        self._clients: dict[tuple[str, Use], Any] = {}

    def module(self) -> Any:
        with self._lock:
            self._module = self._module or _load()
        return self._module

    def client(self, bucket: str, use: Use) -> Any:
        with self._lock:
            if (bucket, use) not in self._clients:
                self._clients[bucket, use] = self.module().store.from_url(bucket, **_options(bucket, use))
        return self._clients[bucket, use]


# A parent's stay here, since closing their connections in a fork would close them for the parent.
_by_process: dict[int, Library] = {}


def own() -> Library:
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), Library())


def require(url: str) -> None:
    if not importlib.util.find_spec("obstore"):
        raise InputError(f"{url} needs obstore; run `pip install 'megatron-ext[object-storage]'`")
    environment.check(url)


def _load() -> Any:
    # Threads for the network alone. The default is one for each core, in each rank.
    os.environ.setdefault("TOKIO_WORKER_THREADS", "4")
    if _COMPILED in sys.modules:
        original = next(Path(sys.modules["obstore"].__path__[0]).glob("_obstore.*so"))
        for name in [name for name in sys.modules if name.partition(".")[0] == "obstore"]:
            del sys.modules[name]
        copy = os.memfd_create("obstore")
        with open(original, "rb") as source, open(copy, "wb", closefd=False) as target:
            shutil.copyfileobj(source, target)
        loader = importlib.machinery.ExtensionFileLoader(_COMPILED, f"/proc/self/fd/{copy}")
        spec: Any = importlib.util.spec_from_loader(_COMPILED, loader)
        sys.modules[_COMPILED] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[_COMPILED])
    import obstore

    return obstore


def _options(bucket: str, use: Use) -> dict[str, Any]:
    client = {
        "allow_http": environment.service_of(bucket).endpoint()[1].startswith("http://"),
        "timeout": timedelta(seconds=8 if use is Use.PROBE else 120),
    }
    retries = {
        "max_retries": 10_000 if use is Use.UPLOAD else 0,
        "retry_timeout": timedelta(seconds=PATIENCE_SECONDS),
        "backoff": {"max_backoff": timedelta(seconds=LONGEST_PAUSE_SECONDS)},
    }
    return {"client_options": client, "retry_config": retries}
