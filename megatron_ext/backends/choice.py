"""The backend that --transformer-impl names."""

import torch

from megatron_ext.backends.interface import Backend
from megatron_ext.backends.local.backend import Local
from megatron_ext.backends.megatron import Megatron
from megatron_ext.config import backends
from megatron_ext.config.schema import Config
from megatron_ext.parallel.groups import Groups


def backend_of(config: Config, groups: Groups, device: torch.device) -> Backend:
    if config.kernels.backend is backends.TRANSFORMER_ENGINE:
        from megatron_ext.backends.transformer_engine.backend import TransformerEngine

        return TransformerEngine(config, groups, device)
    return (Megatron if config.kernels.backend is backends.MEGATRON else Local)(config, groups, device)
