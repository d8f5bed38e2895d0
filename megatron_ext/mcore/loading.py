"""Imports megatron-core, adapted to the device."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def _never_collected() -> Iterator[None]:
    """Modules live for good. Collections would slow their import, and copy their pages into each forked rank."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def without(package: str) -> Iterator[None]:
    """megatron-core would import it on every rank of every run, for parts that are not used here."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]


def import_megatron(on_gpu: bool) -> None:
    """It leaves out the warnings about Transformer Engine, apex and a missing CUDA runtime."""
    for name in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with _never_collected(), without("wandb"), without("fla"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not on_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            from megatron_ext.mcore import cpu_shim

            cpu_shim.install()
        import megatron.core.models.common.embeddings.language_model_embedding

        # Since 0.21 each config imports this, which would take every forked rank a second.
        import megatron.core.models.gpt.experimental_attention_variant_module_specs
        import megatron.core.optimizer  # noqa: F401
    # Advice about CUDA settings, and calls that newer torch has renamed: nothing that a user can act on.
    warnings.filterwarnings("ignore", module=r"megatron\.core\..*")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\..*")
