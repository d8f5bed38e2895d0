"""Reads what a pickle holds without running any code that it names."""

import io
import pickle
from collections.abc import Mapping
from enum import Enum
from typing import Any


class Inert:
    """Stands for any class or function. It keeps the attributes that it is given, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


def _enum_member(enum: Any, name: str) -> Enum:
    """Stands for `getattr`, with which early releases of Python 3.11 pickle the member of an enum."""
    if not (isinstance(enum, type) and issubclass(enum, Enum)):
        raise pickle.UnpicklingError("it asks to run builtins.getattr")
    return enum[name]


def loads(content: bytes, real: Mapping[str, str], inert: Mapping[str, str] | None = None) -> Any:
    """Both tables give, for each module, its names. Without `inert`, every name that is not `real` is inert."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name in real.get(module, "").split():
                return super().find_class(module, name)
            if inert is None or name in inert.get(module, "").split():
                return Inert
            if (module, name) == ("builtins", "getattr"):
                return _enum_member
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")

        def persistent_load(self, key: Any) -> Inert:
            return Inert()

    return Unpickler(io.BytesIO(content)).load()
