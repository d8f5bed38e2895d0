"""Builds the emulated GPU for this Python's torch, and runs a command on it.

python -m tests.dry_run.emulated_gpu.build COMMAND...
"""

import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.dry_run.null_device import build as null_device

FOLDER = Path(__file__).parent
LIBRARY = Path(sys.prefix, "emulated-gpu", "libcuda.so.1")
# Apart from the rest, since it can be loaded only after torch.
OPERATORS = LIBRARY.with_name("operators.so")
# Where NCCL's data waits for the rank that it goes to.
MAIL = LIBRARY.with_name("mail")
_DAY_SECONDS = 24 * 3600


def build_operators():
    source = FOLDER / "operators.cpp"
    if null_device.is_stale(OPERATORS, [source, FOLDER / "engine/emulator.h"]):
        torch = [f"-L{null_device.PACKAGES}/torch/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
        null_device.output_of(*null_device.COMPILER, "-O1", "-shared", source, *torch, "-o", OPERATORS)


def build():
    MAIL.mkdir(parents=True, exist_ok=True)
    # A run that failed has left these behind.
    for letter in MAIL.iterdir():
        if letter.stat().st_mtime < time.time() - _DAY_SECONDS:
            letter.unlink()
    with ThreadPoolExecutor() as beside:
        operators = beside.submit(build_operators)
        null_device.build(LIBRARY, list(FOLDER.glob("engine/*")))
        operators.result()


def environment():
    path = [FOLDER / "startup", FOLDER.parents[2], null_device.TRANSFORMER_ENGINE, os.environ.get("PYTHONPATH")]
    return null_device.environment(LIBRARY) | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "TRITON_INTERPRET": "1",
        # Inductor would time each matmul with and without padding, and this device has no clock.
        "TORCHINDUCTOR_SHAPE_PADDING": "0",
        # Else glibc returns each large block of the interpreter's to the system, and takes it anew.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**28),
        "EMULATED_GPU_MAIL": str(MAIL),
        # As many as PyTorch can address, so that any --nproc has a card for each rank.
        "NULL_DEVICE_GPUS": "120",
    }


if __name__ == "__main__":
    cards = re.findall(r'^    \{"(.+?)"', (null_device.FOLDER / "cards.cpp").read_text(), re.MULTILINE)
    if (card := os.environ.get("NULL_DEVICE_CARD", cards[0])) not in cards:
        sys.exit(f"error: GPU={card} cannot be emulated; give one of {', '.join(cards)}")
    build()
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
