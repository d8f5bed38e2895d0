"""What the recurrent layers' kernels need on a GPU. Lacking it, a job would die in its first step. No torch import."""

import importlib.util
import re
from collections.abc import Iterator

from megatron_ext.architecture import architecture_of
from megatron_ext.config.schema import Config

_HOPPER = 9
# On that generation, fla-core knows these releases of Triton to give wrong gradients, and takes TileLang instead.
_FIRST_WRONG_TRITON, _MENDED_TRITON = (3, 4), (3, 7, 1)


def missing_kernels(config: Config) -> Iterator[str]:
    if architecture_of(config).recurrent_parts and not importlib.util.find_spec("fla"):
        yield "on a GPU, recurrent layers need fla-core; run `pip install '.[fla]'` in the checkout"


def wrong_kernels(config: Config, generation: int) -> Iterator[str]:
    """`generation` is the major number of the card's compute capability."""
    if architecture_of(config).recurrent_parts and generation == _HOPPER and not importlib.util.find_spec("tilelang"):
        version = importlib.import_module("triton").__version__
        if _FIRST_WRONG_TRITON <= tuple(map(int, re.findall(r"\d+", version)[:3])) < _MENDED_TRITON:
            yield (
                f"on this GPU, Triton {version} gives recurrent layers wrong gradients; install a torch that has "
                "Triton 3.7.1 or later, or run `pip install tilelang`"
            )
