"""A plugin's part around another part, which keeps its weights, their names in a checkpoint, and its costs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from megatron_ext.architecture.part import Part
from megatron_ext.architecture.rope import Rope
from megatron_ext.architecture.usage import Usage
from megatron_ext.architecture.weight import Weight


@dataclass(frozen=True)
class _Added(Part):
    """What a wrapper adds, as a part of its own."""

    listed: tuple[Weight, ...]

    def weights(self) -> list[Weight]:
        return list(self.listed)


@dataclass(frozen=True)
class Wrapper(Part):
    inner: Part

    def __init_subclass__(cls) -> None:
        if cls.weights is not Wrapper.weights:
            raise TypeError(f"{cls.__name__} is a Wrapper, so it lists its weights in own_weights, and not in weights")

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Part):
            raise TypeError(f"{type(self).__name__} must wrap a Part, and is given {self.inner!r}")

    def own_weights(self) -> list[Weight]:
        return []

    def forward(self, weights: Any, hidden: Any, context: Any) -> Any:
        return weights.inner(hidden, context)

    @cached_property
    def added(self) -> Part:
        return _Added(tuple(self.own_weights()))

    @property
    def nested(self) -> list[Part]:
        return [self, *self.inner.nested]

    def weights(self) -> list[Weight]:
        return [*(replace(w, name=f"inner.{w.name}", renamed=w.key) for w in self.inner.weights()), *self.own_weights()]

    def state(self) -> list[Weight]:
        return self.inner.state()

    @property
    def rope(self) -> Rope | None:  # type: ignore[override]
        return self.inner.rope

    @property
    def window(self) -> int | None:  # type: ignore[override]
        return self.inner.window

    @property
    def softmax_scale(self) -> float | None:  # type: ignore[override]
        return self.inner.softmax_scale

    @property
    def norm_key(self) -> str:  # type: ignore[override]
        return self.inner.norm_key

    @property
    def matmul_parameters(self) -> int:
        return self.inner.matmul_parameters + self.added.matmul_parameters

    @property
    def inner_width(self) -> int:
        return self.inner.inner_width + self.added.inner_width

    @property
    def attended_width(self) -> int:
        return self.inner.attended_width

    def gathers_under_cp(self, usage: Usage) -> bool:
        return self.inner.gathers_under_cp(usage)

    def attended_widths(self, usage: Usage) -> tuple[float, float]:
        return self.inner.attended_widths(usage)

    def mixing_flops(self, seq_length: int) -> float:
        return self.inner.mixing_flops(seq_length)

    def saved_bytes(self, usage: Usage) -> float:
        """Where it has weights, it is taken to keep one more copy of the residual stream for them."""
        stream = usage.residual_bytes if self.own_weights() else 0
        return self.inner.saved_bytes(usage) + self.added.saved_bytes(usage) + stream

    def not_split_by(self, tp: int) -> dict[str, int]:
        return self.inner.not_split_by(tp) | self.added.not_split_by(tp)

    def logit_rows(self, alpha: float) -> dict[str, list[tuple[int, float]]]:
        return {f"inner.{name}": runs for name, runs in self.inner.logit_rows(alpha).items()}

    def shrunk(self, tp: int, small_tp: int) -> dict[str, Any]:
        return self.inner.shrunk(tp, small_tp)
