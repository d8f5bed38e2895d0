"""Gives PyTorch's operators their values, through operators.cpp."""

import ctypes

import torch

from tests.dry_run.emulated_gpu import device, references
from tests.dry_run.emulated_gpu.build import OPERATORS


def install(_):
    references.define()
    library = ctypes.PyDLL(str(OPERATORS))
    library.emulator_wrap_operators()
    # When CUDA starts, so that a process that never uses it can still fork.
    torch.cuda._lazy_call(library.emulator_poison_new_tensors)
    torch.cuda._lazy_call(device.print_stack_on_failure)
