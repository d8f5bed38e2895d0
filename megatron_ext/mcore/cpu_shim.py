"""Lets megatron-core, which assumes CUDA, run on a CPU. Never imported on a GPU."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any
from unittest.mock import MagicMock, patch

import torch

# These look at torch as they load, and must see it unpatched.
import torch._dynamo
import torch.distributed.fsdp
from torch.utils._triton import has_triton_package

from megatron_ext.mcore import patches

_CPU = torch.device("cpu")


class _TorchOnCpu:
    """Stands for `torch` inside a module that makes small tensors with device="cuda".

    Replacing the functions in torch itself would hide them from `with torch.device(...)`, in the whole process.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def tensor(self, data: Any, device: Any = None, **options: Any) -> torch.Tensor:
        return torch.tensor(data, device=_CPU, **options)

    def zeros(self, *args: Any, device: Any = None, **options: Any) -> torch.Tensor:
        return torch.zeros(*args, device=_CPU, **options)


def redirect(*modules: Any) -> None:
    for module in modules:
        patches.replace(module, "torch", _TorchOnCpu())


def _one_worker_for_each_group() -> None:
    """gloo then runs a group's collectives in turn, as NCCL does. `init_process_group` has no option for it.

    By default two workers note their last collective's name in one string, with no lock. megatron-core's coalesced
    collectives have names long enough to live on the heap, and two that end together corrupt it.
    """
    gloo: Any = torch.distributed.ProcessGroupGloo
    real_init = gloo.__init__

    def init(group: Any, store: Any, rank: int, size: int, *args: Any, **settings: Any) -> None:
        # torch's own groups come with `timeout=`. Whoever makes a group in another way gets what they asked for.
        if "timeout" not in settings:
            real_init(group, store, rank, size, *args, **settings)
            return
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        options = gloo._Options()
        options._devices = [gloo.create_device(interface=name) for name in interfaces] or [gloo.create_default_device()]
        options._threads, options._timeout = 1, settings.pop("timeout")
        for name, value in settings.items():  # torch 2.14 also gives `enable_reconfigure`
            setattr(options, name, value)
        real_init(group, store, rank, size, options)

    gloo.__init__ = init


@contextmanager
def _without_compilers() -> Iterator[None]:
    """As it loads, megatron-core hands small fusions to torch.compile, which takes a second and later needs g++.

    Some releases also define Triton kernels, which nothing here runs. PyTorch's builds for CPUs come without Triton.
    """
    absent = [] if has_triton_package() else ["triton", "triton.language"]
    sys.modules.update({name: MagicMock(__version__="0", __spec__=ModuleSpec(name, None)) for name in absent})
    try:
        with patch("torch.compile", lambda function=None, **_: function or (lambda later: later)):
            yield
    finally:
        for name in absent:
            del sys.modules[name]


@functools.cache
def install() -> None:
    # Where it is installed, megatron-core takes it up for any model, and some of its releases then need a GPU.
    sys.modules.setdefault("transformer_engine", None)  # type: ignore[arg-type]
    _one_worker_for_each_group()

    cuda: Any = torch.cuda
    # Each name gets a function of its own: torch.compile refuses one that stands under two names.
    cuda.is_available = lambda: False
    cuda.current_device = lambda: _CPU
    cuda.synchronize = lambda device=None: None
    cuda.current_stream = lambda device=None: None
    cuda.is_current_stream_capturing = lambda: False

    # The CPU's generator stands in for the GPU's, in megatron-core's tracker of dropout streams.
    cuda.manual_seed = lambda seed: torch.default_generator.manual_seed(seed)
    cuda.get_rng_state = lambda device=None: torch.get_rng_state()

    # The distributed optimizer tells a weight's type from a string such as "torch.cuda.FloatTensor".
    real_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = cuda_type  # type: ignore[method-assign,assignment]

    with _without_compilers():
        from megatron.core.optimizer import optimizer
        from megatron.core.pipeline_parallel import schedules
        from megatron.core.tensor_parallel import random

    redirect(optimizer, schedules)
    patches.replace(random, "_get_cuda_rng_state", lambda *args, **kwargs: torch.get_rng_state())
    patches.replace(random, "_set_cuda_rng_state", lambda state, *args, **kwargs: torch.set_rng_state(state))
