"""Builds the null device for this Python's torch, and runs a command on it.

python -m tests.dry_run.null_device.build COMMAND...
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

FOLDER = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
INCLUDES = [*(PACKAGES / "nvidia" / name / "include" for name in ("cu13", "cudnn", "nccl")), PACKAGES / "torch/include"]
COMPILER = ["g++", "-std=c++20", "-Wall", "-fPIC", *(f"-isystem{folder}" for folder in INCLUDES)]
# install.sh puts it here.
TRANSFORMER_ENGINE = Path(sys.prefix, "transformer-engine")
# Under the driver's name, by which Triton and torch open it.
LIBRARY = Path(sys.prefix, "null-device", "libcuda.so.1")
IDLE_ENGINE = FOLDER / "idle.cpp"

NVIDIA_CALL = re.compile(r"(_*cuda|cu|cublas|cudnn|nccl)[A-Z]\w+")
# These need no GPU, and their answers matter. The real libraries stay loaded, and give them.
LEFT_REAL = re.compile(r"Get(Cudart)?Version|GetProperty|GetErrorString|GetStatus|(cudnn|nccl)GetLastError")


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def symbols(*options):
    return {line.split("@")[0] for line in output_of("nm", "--just-symbols", *options).splitlines()}


def calls_to_replace():
    """What torch and Transformer Engine link to, and all of the driver: Triton's launchers do not exist yet."""
    libraries = [PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    libraries += [PACKAGES / "torch/lib/libcaffe2_nvrtc.so", *TRANSFORMER_ENGINE.rglob("*.so")]
    names = symbols("--dynamic", "--undefined-only", *libraries)
    names |= set(re.findall(r"\bcu[A-Z]\w+", (INCLUDES[0] / "cuda.h").read_text()))
    return {name for name in names if NVIDIA_CALL.fullmatch(name) and not LEFT_REAL.search(name)}


def is_stale(library, sources):
    return not library.exists() or any(file.stat().st_mtime > library.stat().st_mtime for file in sources)


def build(library, engine):
    """`engine` lists the files that give engine.h its meaning."""
    sources = [*engine, *(file for file in FOLDER.glob("*.*") if file != IDLE_ENGINE)]
    if not is_stale(library, sources):
        return
    library.parent.mkdir(exist_ok=True)
    compiled = library.with_name("device.o")
    output_of(*COMPILER, "-O2", "-r", *(file for file in sources if file.suffix == ".cpp"), "-o", compiled)
    aliases = []
    for name in sorted(calls_to_replace() - symbols("--defined-only", compiled)):
        target = "null_device_unknown_nccl_call" if name.startswith("nccl") else "null_device_succeed"
        aliases.append(f"-Wl,--defsym={name}={target}")
    output_of("g++", "-shared", f"-Wl,-soname,{library.name}", *aliases, compiled, "-o", library)


def environment(library):
    return {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTHONPATH": str(TRANSFORMER_ENGINE),
        # Kernels that were tuned on a device with no clock must never reach a real run.
        "TORCHINDUCTOR_CACHE_DIR": str(library.with_name("inductor")),
        "TRITON_CACHE_DIR": str(library.with_name("triton")),
    }


if __name__ == "__main__":
    build(LIBRARY, [IDLE_ENGINE])
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment(LIBRARY))
