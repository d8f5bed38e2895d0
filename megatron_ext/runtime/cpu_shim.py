"""Lets megatron-core, which assumes CUDA, run on a CPU. Never imported on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# These look at torch as they load, and must see it unpatched.
import torch._dynamo
import torch.distributed.fsdp

_CPU = torch.device("cpu")


def _redirected(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make


@functools.cache
def install() -> None:
    cuda: Any = torch.cuda
    # Each name gets a function of its own: torch.compile refuses one that stands under two names.
    cuda.current_device = lambda: _CPU
    cuda.synchronize = lambda device=None: None
    cuda.is_current_stream_capturing = lambda: False

    # The CPU's generator stands in for the GPU's, in megatron-core's tracker of dropout streams.
    cuda.manual_seed = lambda seed: torch.default_generator.manual_seed(seed)
    cuda.get_rng_state = lambda device=None: torch.get_rng_state()

    # The schedules and the optimizer make small tensors with device="cuda".
    for name in ("tensor", "zeros"):
        setattr(torch, name, _redirected(getattr(torch, name)))

    # The distributed optimizer tells a weight's type from a string such as "torch.cuda.FloatTensor".
    real_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = cuda_type  # type: ignore[method-assign,assignment]

    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
