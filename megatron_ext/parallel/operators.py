"""Makes a function one opaque node of a compiled graph."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("megatron_ext", "FRAGMENT")


def operator(results: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """For calls outside autograd. `results` takes the same arguments, and gives empty tensors like the real results.

    `torch.library.custom_op` would do, but its Python wrappers cost the host more than launching a matmul does.
    """

    def define(function: Function) -> Function:
        name = function.__name__
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"megatron_ext::{name}", results, lib=_LIBRARY)
        return getattr(torch.ops.megatron_ext, name).default

    return define
