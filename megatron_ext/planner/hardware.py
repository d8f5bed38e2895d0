"""The GPUs that are known, and how a YAML file describes any other."""

import dataclasses
import math
import os
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import yaml

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import read_small
from megatron_ext.common.versions import is_readable

VERSION = 1


@dataclass(frozen=True)
class GPU:
    """All from the data sheet, except `matmul_share`. Bandwidths are in GB/s, for one GPU, in one direction."""

    name: str
    memory_gib: float
    # Dense bf16.
    tflops: float
    memory_bandwidth: float
    # To the other GPUs of its node, and to other nodes.
    link_bandwidth: float
    network_bandwidth: float
    # For offload: the link to the host, and one GPU's share of the node's memory.
    host_bandwidth: float = 25
    host_memory_gib: float = 120
    # The share of `tflops` that a large matmul sustains during training, once the card is hot.
    matmul_share: float = 0.78
    # Dense, and 0 for a card that has no FP8.
    fp8_tflops: float = 0
    # The GPUs that `link_bandwidth` joins, where they are more than a node's.
    link_domain: float = 0
    # CUDA's, on which the kernels of attention and FP8 depend. 0 for a card of another maker, or if it is not known.
    compute_capability: float = 0

    @property
    def peak_flops(self) -> float:
        return self.tflops * 1e12


_hopper = partial(GPU, host_bandwidth=50, host_memory_gib=240, fp8_tflops=1979, compute_capability=9)
_blackwell = partial(GPU, compute_capability=10)
_ampere, _ada = partial(GPU, matmul_share=0.72, compute_capability=8), partial(GPU, compute_capability=8.9)
KNOWN = {
    gpu.name: gpu
    for gpu in (
        _hopper("h100-80gb", 79.6, 989, 3350, 450, 50, matmul_share=0.77),
        # The variant with HBM2e, capped at 500 W.
        _hopper("h100-96gb", 95, 989, 2400, 450, 50, matmul_share=0.53),
        _hopper("h200-141gb", 140, 989, 4800, 450, 50, matmul_share=0.77),
        # B200, GB200 and MI300X are taken to keep nine tenths of their best measured matmul.
        _blackwell("b200-180gb", 179, 2250, 8000, 900, 50, 50, 240, matmul_share=0.71, fp8_tflops=4500),
        # In a rack of 72, of which a job's groups fill 64.
        _blackwell("gb200-186gb", 185, 2500, 8000, 900, 50, 200, 220, 0.66, fp8_tflops=5000, link_domain=64),
        _ampere("a100-80gb", 80, 312, 2039, 300, 25, 25, 240),
        _ampere("a100-40gb", 40, 312, 1555, 300, 25),
        _ada("rtx4090-24gb", 24, 165, 1008, 12, 3, 25, 60, matmul_share=0.9, fp8_tflops=330),
        _ada("l40s-48gb", 45, 362, 864, 20, 12.5, 25, 120, matmul_share=0.6, fp8_tflops=733),
        GPU("mi300x-192gb", 192, 1300, 5300, 448, 50, 50, 240, matmul_share=0.47, fp8_tflops=2610),
    )
}
_SHORT_NAMES = {"h100": "h100-80gb", "h200": "h200-141gb", "a100": "a100-80gb", "rtx4090": "rtx4090-24gb"}
_SHORT_NAMES |= {"b200": "b200-180gb", "gb200": "gb200-186gb", "l40s": "l40s-48gb", "mi300x": "mi300x-192gb"}
_SHORT_NAMES["24gb"] = "rtx4090-24gb"


@dataclass(frozen=True)
class Machine:
    gpu: GPU
    gpus_per_node: int = 8
    on_gpu: bool = True

    @property
    def linked_gpus(self) -> int:
        """Those that reach each other without the network."""
        return max(self.gpus_per_node, int(self.gpu.link_domain))

    @property
    def usable_bytes(self) -> float:
        """CUDA and NCCL keep about 1.5 GiB for themselves, and the allocator loses a few percent to gaps."""
        return max(1.0, (self.gpu.memory_gib - 1.5 * self.on_gpu) * 2**30 * 0.95)


# Where a GPU's memory is asked for and no card is named.
H100 = Machine(KNOWN["h100-80gb"])
# For checking a job's flags before its nodes are known: every valid layout fits.
BOUNDLESS = Machine(GPU("a card", 1e9, 312, 2039, 300, 25, host_memory_gib=1e9), 2**10, on_gpu=False)


def detect() -> GPU | None:
    """This machine's GPU, without starting CUDA. An unknown one is given the speeds of an A100."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
        name, mebibytes, capability = (
            subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.split("\n")[0].split(",")
        )
        like = recognize(name) or KNOWN["a100-80gb"]
        return dataclasses.replace(
            like, name=name, memory_gib=int(mebibytes) / 1024, compute_capability=float(capability)
        )
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def machine_of(gpu: GPU | None, ranks_per_node: int) -> Machine:
    """With no GPU, the ranks are processes that share this machine's memory."""
    if gpu:
        return Machine(gpu, ranks_per_node)
    share = psutil.virtual_memory().total // 2**30 / ranks_per_node
    return Machine(GPU("CPU rank", share, 0.1, 10, 1, 1), ranks_per_node, on_gpu=False)


def recognize(device_name: str) -> GPU | None:
    """From the name that CUDA reports. PCIe and NVL cards of the same name have other peaks, and are not known."""
    name = device_name.lower()
    if "a100" in name:
        return KNOWN["a100-40gb" if "40gb" in name else "a100-80gb"]
    if any(variant in name for variant in ("pcie", "nvl", "laptop")):
        return None
    return next(
        (KNOWN[full] for short, full in _SHORT_NAMES.items() if short.removeprefix("rtx") in name.split()), None
    )


def find(name_or_file: str) -> GPU:
    name = _SHORT_NAMES.get(name_or_file.lower(), name_or_file.lower())
    if name in KNOWN:
        return KNOWN[name]
    if not Path(name_or_file).is_file():
        raise InputError(f"--gpu {name_or_file} is neither a YAML file nor one of {', '.join(KNOWN)}")
    return _read(Path(name_or_file))


def _read(path: Path) -> GPU:
    try:
        content = yaml.load(read_small("--gpu", path, 1), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"--gpu {path} is not valid YAML: {' '.join(str(error).split())}") from None
    fields = {field.name: field for field in dataclasses.fields(GPU)[1:]}
    if not isinstance(content, dict):
        raise InputError(f"--gpu {path} must have a line such as `tflops: 312` for each of {', '.join(fields)}")
    given = {key.replace("-", "_"): value for key, value in content.items()}
    name, version = str(given.pop("name", path.stem)), given.pop("version", str(VERSION))
    problems = [f"unknown key {key!r}; the keys are {', '.join(fields)}" for key in given if key not in fields]
    problems += [f"{k} is missing" for k, f in fields.items() if f.default is dataclasses.MISSING and k not in given]
    if not is_readable(version, VERSION):
        problems.append(f"version {version} is for a later release; upgrade megatron-ext")
    for key in given.keys() & fields.keys():
        try:
            given[key] = float(given[key])
        except (TypeError, ValueError):
            given[key] = math.nan
        if not 0 < given[key] <= (1 if key == "matmul_share" else 1e9):
            problems.append(f"{key} must be a plain number above 0" + ", and at most 1" * (key == "matmul_share"))
    if problems:
        raise InputError(*(f"--gpu {path}: {problem}" for problem in problems))
    return GPU(name, **given)
