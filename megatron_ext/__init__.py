"""LLM pretraining on megatron-core: one seed, one run, on any layout. `docs/extending.md` describes these names."""

from megatron_ext.architecture import Block, Init, Part, Role, Split, Weight, Wrapper, linear
from megatron_ext.commands.api import train
from megatron_ext.common.errors import InputError, RunError
from megatron_ext.common.versions import RELEASE
from megatron_ext.config.plugins import Plugin

__version__ = RELEASE
__all__ = [
    "Block",
    "Init",
    "InputError",
    "Part",
    "Plugin",
    "Role",
    "RunError",
    "Split",
    "Weight",
    "Wrapper",
    "linear",
    "train",
]
