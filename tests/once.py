"""What many tests need is made once in a session, by whichever worker asks first."""

import fcntl
import hashlib
import json
import os
import pickle
from pathlib import Path

import pytest

_VARIABLE = "MEGATRON_EXT_TESTS_SHARE"


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    os.environ[_VARIABLE] = str(own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)


def once(key, make):
    """The result of `make(folder)`, which gets an empty folder that lasts through the session."""
    name = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:12]
    stem = Path(os.environ[_VARIABLE], f"once-{name}")
    with open(stem.with_suffix(".pickle"), "a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)  # unlike flock's, this lock does not pass to a fork
        if not os.fstat(file.fileno()).st_size:
            stem.mkdir(exist_ok=True)
            file.write(pickle.dumps(make(stem)))
        file.seek(0)
        return pickle.load(file)
