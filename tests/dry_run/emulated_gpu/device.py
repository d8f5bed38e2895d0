"""The preloaded library's calls, for the parts of the emulator that are in Python. engine/emulator.h explains them."""

import ctypes
import faulthandler
import signal
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_size_t

import torch


def _function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"emulator_{name}", ctypes.CDLL(None)))


_mute = _function("mute", None, c_int)
_launch = _function("launch", None, c_size_t, c_char_p)
_access = _function("access", None, c_size_t, c_size_t, c_bool, c_size_t, c_char_p)
_fail = _function("fail", None, c_char_p)
is_muted = _function("is_muted", c_bool)
values_at = _function("values_at", c_size_t, c_size_t)


@contextmanager
def muted():
    _mute(1)
    try:
        yield
    finally:
        _mute(-1)


def trace_launch(kernel):
    """Of a kernel whose values the caller supplies."""
    with muted():
        _launch(torch.cuda.current_stream().cuda_stream, kernel.encode())


def access(start, end, writes, stream, name):
    _access(start, end - start, writes, stream.cuda_stream, name.encode())


def on_host(tensor, writes, name):
    """A host tensor over the same values, for work on the current stream."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.data_ptr(), (last + 1) * tensor.itemsize
    access(start, start + size, writes, torch.cuda.current_stream(), name)
    values = torch.frombuffer((ctypes.c_char * size).from_address(values_at(start)), dtype=tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride())


def fail(message):
    _fail(message.encode())


def print_stack_on_failure():
    faulthandler.register(signal.SIGURG, 2, all_threads=False)
