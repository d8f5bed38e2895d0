"""Changing a name that is not there would succeed, and do nothing. So each patch first looks for its target."""

from importlib.metadata import version
from typing import Any

from megatron_ext.common.errors import RunError

SUPPORTED = ">=0.16.1,<0.22"


def moved(target: str) -> RunError:
    return RunError(
        f"megatron-ext relies on {target}, which megatron-core {version('megatron-core')} does not have; "
        f"run `pip install 'megatron-core{SUPPORTED}'`"
    )


def require(owner: object, *names: str) -> None:
    """Call it for whatever is overridden, set or read in megatron-core without being part of its interface."""
    for name in names:
        if not hasattr(owner, name):
            raise moved(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


def replace(owner: object, name: str, value: Any) -> None:
    require(owner, name)
    setattr(owner, name, value)
