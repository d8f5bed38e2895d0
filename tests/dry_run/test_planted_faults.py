"""The dry run must fail for each of these. The same flags pass without the fault."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_ext.backends.local import backend
from megatron_ext.nn import inputs
from megatron_ext.optim.adamw import AdamW
from tests.dry_run.checks import assert_sound
from tests.dry_run.models import BF16, LLAMA
from tests.dry_run.rehearsal import rehearse
from tests.harness import layout

FLAGS = LLAMA | BF16 | layout(pp=2, vpp=2)


def leave_the_batch_on_the_host():
    inputs.upload = lambda tensor, device: tensor


def drop_a_send():
    real, sends = dist.isend, itertools.count()

    class Sent:
        def wait(self):
            pass

    def send(**arguments):
        return Sent() if dist.get_rank() == 0 and next(sends) == 30 else real(**arguments)

    dist.isend = send


def read_a_gradient():
    real = AdamW.step

    def step(self, gradients, *args):
        torch.isfinite(gradients[0]).all().item()
        real(self, gradients, *args)

    AdamW.step = step


def attend_by_the_math_kernel():
    backend.attend = sdpa_kernel(SDPBackend.MATH)(backend.attend)


def test_without_a_fault():
    assert_sound(rehearse(FLAGS))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (leave_the_batch_on_the_host, "Expected all tensors to be on the same device"),
        (drop_a_send, "deadlock"),
        (read_a_gradient, r"the host waited for the GPU \[2, 2\] times"),
        (attend_by_the_math_kernel, "attention fell to the math kernel"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_fault_is_found(fault, message):
    with pytest.raises((AssertionError, pytest.fail.Exception), match=message):
        assert_sound(rehearse(FLAGS, before=fault))
