"""Imports megatron-core for a GPU without starting CUDA, after which no rank could be forked."""

import traceback
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # it must see the real function

from megatron_ext.mcore.loading import import_megatron

# These kernels ask for the card's properties as they are imported. The trainer runs none of them.
_ASKS_EARLY = "megatron/core/ssm/ops/gdp/"
_NO_CARD = SimpleNamespace(name="", major=0, minor=0, shared_memory_per_block_optin=0)


def import_megatron_for_forks():
    real = torch.cuda.get_device_properties

    def properties(*card):
        return _NO_CARD if any(_ASKS_EARLY in frame.filename for frame in traceback.extract_stack()) else real(*card)

    with patch("torch.cuda.get_device_properties", properties):
        import_megatron(on_gpu=True)
    assert not torch.cuda.is_initialized(), "an import has started CUDA, so no rank can be forked"
