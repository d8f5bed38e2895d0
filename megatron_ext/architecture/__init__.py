"""The model, described once and without torch. All that needs its shape, its costs or a weight's role reads this."""

from megatron_ext.architecture.block import Block
from megatron_ext.architecture.feed_forward.experts import Experts
from megatron_ext.architecture.feed_forward.mlp import MLP
from megatron_ext.architecture.from_flags import architecture_of, describe
from megatron_ext.architecture.mixers.attention import Attention
from megatron_ext.architecture.mixers.delta_net import DeltaNet
from megatron_ext.architecture.mixers.latent_attention import LatentAttention
from megatron_ext.architecture.mixers.mamba import Mamba
from megatron_ext.architecture.norm import Norm
from megatron_ext.architecture.part import Part
from megatron_ext.architecture.usage import Usage
from megatron_ext.architecture.weight import Init, Role, Split, Weight, linear
from megatron_ext.architecture.whole import EMBEDDING, OUTPUT, Architecture, Stored
from megatron_ext.architecture.wrapper import Wrapper

__all__ = [
    "EMBEDDING",
    "MLP",
    "OUTPUT",
    "Architecture",
    "Attention",
    "Block",
    "DeltaNet",
    "Experts",
    "Init",
    "LatentAttention",
    "Mamba",
    "Norm",
    "Part",
    "Role",
    "Split",
    "Stored",
    "Usage",
    "Weight",
    "Wrapper",
    "architecture_of",
    "describe",
    "linear",
]
