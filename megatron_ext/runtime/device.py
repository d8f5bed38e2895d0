"""The one place that knows whether this is a GPU or a CPU."""

import ctypes
import os
import resource
import weakref
from contextlib import suppress

import torch

from megatron_ext.common.errors import InputError
from megatron_ext.config.schema import Config
from megatron_ext.runtime.compiler import compiler_problems
from megatron_ext.runtime.ranks import Ranks, rank_cores
from megatron_ext.runtime.recurrent_kernels import missing_kernels, wrong_kernels
from megatron_ext.validation import device_problems
from megatron_ext.validation.kernels import card_problems

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_ALIGNMENT = 64
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
HOST = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def uses_gpus(config: Config) -> bool:
    """Counting devices asks the driver's management library and leaves CUDA unstarted, so a fork stays safe."""
    return config.parallel.distributed_backend != "gloo" and torch.cuda.device_count() > 0


def configure(config: Config) -> None:
    """Settings that CUDA reads as it starts, which importing megatron-core may make it do."""
    # NVIDIA's containers set this, and fp32 matmuls then keep 10 bits. torch may have read it already.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    torch.set_float32_matmul_precision("highest")
    # Triton's own default would do the same to the recurrent layers' kernels.
    if config.precision.name == "fp32":
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    # cuDNN's attention rounds its dropout to sixteenths, and torch 2.11 would take it all the same.
    if 16 * config.model.attention_dropout % 1:
        torch.backends.cuda.enable_cudnn_sdp(False)
    if config.overlaps_ep:
        # Nearly all of Megatron-LM's scripts set this, and a transfer would then queue behind the pass that hides it.
        if os.environ.get(_QUEUES) == "1":
            del os.environ[_QUEUES]
    elif config.parallel.tp > 1 and config.memory.zero_stage < 2:
        # One queue starts a TP transfer before the product that hides it. FSDP needs its streams to run apart.
        os.environ.setdefault(_QUEUES, "1")
    if config.kernels.deterministic_mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("NCCL_ALGO", "Ring")
        os.environ.setdefault("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
        # Else the compiler picks among reduction kernels by timing them, and each sums in its own order.
        os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
        torch.use_deterministic_algorithms(True)


def set_host_allocator(hand_back: bool) -> None:
    """Whether glibc gives large freed blocks back to the system, or keeps them. Other C libraries have no such call."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**20 if hand_back else 2**25)
        # The threshold can be no higher, and a long sample's activations would be mapped anew each time.
        mallopt(_M_MMAP_MAX, 2**16 if hand_back else 0)
        mallopt(_M_TRIM_THRESHOLD, 2**20 if hand_back else 2**31 - 1)


def tune_host_allocator(config: Config, device: torch.device) -> None:
    """On a CPU, have glibc keep freed activations for the next step, as a GPU's allocator does.

    Under ZeRO 2 and 3 it must hand them back instead: the buffers that are made and dropped for each layer would
    leave holes in the heap that add up to more than ZeRO saves.
    """
    if not is_gpu(device):
        set_host_allocator(hand_back=config.memory.zero_stage > 1)


def _set_threads(config: Config, ranks: Ranks) -> None:
    """A user's OMP_NUM_THREADS stands. torchrun sets it to 1 by itself, which would leave offloaded AdamW one core."""
    given = os.environ.get("OMP_NUM_THREADS")
    if given is None or (given == "1" and ranks.launcher == "torchrun" and config.memory.cpu_offload):
        torch.set_num_threads(rank_cores(ranks))


def select(config: Config, ranks: Ranks) -> torch.device:
    on_gpu = uses_gpus(config)
    if config.kernels.backend.library and not on_gpu:
        raise InputError(
            f"--transformer-impl {config.kernels.transformer_impl} needs a GPU; use --transformer-impl local"
        )
    if problems := [
        *device_problems(config, on_gpu),
        *(missing_kernels(config) if on_gpu else ()),
        *compiler_problems(config, on_gpu),
    ]:
        raise InputError(*problems)
    _set_threads(config, ranks)
    if not on_gpu:
        return HOST
    gpus = torch.cuda.device_count()
    # srun may bind one GPU to each task.
    bound = gpus == 1 and ranks.launcher == "srun" and int(os.environ.get("SLURM_GPUS_ON_NODE", 1)) >= ranks.local_size
    if ranks.local_rank >= gpus and not bound:
        raise InputError(
            f"{ranks.host} has {gpus} GPUs for {max(ranks.local_size, ranks.local_rank + 1)} ranks; "
            "start one rank for each GPU, or rehearse on CPUs with --distributed-backend gloo"
        )
    device = torch.device("cuda", 0 if bound else ranks.local_rank)
    torch.cuda.set_device(device)
    of_card = card_problems(config, name(device), compute_capability(device))
    if problems := [*of_card, *wrong_kernels(config, generation(device))]:
        raise InputError(*problems)
    return device


def compute_capability(gpu: torch.device) -> float:
    major, minor = torch.cuda.get_device_capability(gpu)
    return major + minor / 10


def generation(device: torch.device) -> int:
    """The major compute capability, or 0 for a CPU."""
    return torch.cuda.get_device_capability(device)[0] if is_gpu(device) else 0


def prepare_transfers(device: torch.device) -> None:
    """Call it before the process groups start their threads."""
    if not is_gpu(device) and hasattr(os, "SCHED_BATCH"):
        # gloo's socket thread spins on a lock whose holder it has just displaced. Under this policy it displaces
        # nobody, and a small transfer between ranks that share cores takes a sixth of the time.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def backend(device: torch.device) -> str:
    return "nccl" if is_gpu(device) else "gloo"


def name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_gpu(device) else "CPU"


def shared_memory_bytes(device: torch.device) -> int:
    """What one block of a GPU's kernel can have."""
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if is_gpu(device) else torch.default_generator


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from pinned memory, so that the host does not wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if is_gpu(device) else tensor.to(device)


def host_buffers(likes: list[torch.Tensor]) -> list[torch.Tensor]:
    """A zeroed twin of each flat tensor, all in one block of host memory.

    The block is pinned where it lies, since torch's own pinned allocator rounds each size up to a power of two.
    """
    sizes = [-(-like.nbytes // _ALIGNMENT) * _ALIGNMENT for like in likes]
    block = torch.zeros(sum(sizes), dtype=torch.uint8, device=HOST)
    if any(is_gpu(like.device) for like in likes):
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), block.nbytes, 0))
        weakref.finalize(block.untyped_storage(), runtime.cudaHostUnregister, block.data_ptr()).atexit = False
    return [part[: like.nbytes].view(like.dtype) for part, like in zip(block.split(sizes), likes, strict=True)]


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)


def peak_memory(device: torch.device) -> int:
    if is_gpu(device):
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if os.uname().sysname == "Darwin" else 1024)
