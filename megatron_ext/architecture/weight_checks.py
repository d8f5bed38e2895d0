"""What can be wrong with a weight that a plugin declares."""

import math
from collections.abc import Iterator, Sequence

from megatron_ext.architecture.weight import Distribution, Init, Split, Weight


def check_weights(weights: Sequence[Weight]) -> None:
    """Raises `ValueError` for the first problem."""
    names, keys = [weight.name for weight in weights], [weight.key for weight in weights]
    for weight in weights:
        if names.count(weight.name) > 1:
            raise ValueError(f"two weights are named {weight.name}")
        if keys.count(weight.key) > 1:
            raise ValueError(f"a wrapper and a part inside it would both be saved as {weight.key}; rename one weight")
        if problem := next(_problems(weight), None):
            raise ValueError(f"{weight.name} {problem}")


def _are_sizes(values: Sequence[object]) -> bool:
    return len(values) > 0 and all(type(value) is int and value > 0 for value in values)


def _problems(weight: Weight) -> Iterator[str]:
    """Each check relies on those before it."""
    shape, sections, factor = weight.shape, weight.sections, weight.lr_factor
    if not (isinstance(shape, Sequence) and _are_sizes(shape) and weight.own_shape):
        yield f"has the shape {shape}; give a tuple of whole sizes above 0, and (1,) for a single number"
    if weight.split is Split.INPUTS and len(shape) != 2:
        yield f"has the shape {shape}, and Split.INPUTS needs two axes; use Split.OUTPUTS, which splits the first axis"
    outputs = weight.own_shape[0]
    if not _are_sizes(sections if isinstance(sections, tuple) else [sections]) or sum(weight.section_widths) != outputs:
        yield (
            f"has the sections {sections}; give a count that divides its {outputs} outputs, "
            "or a tuple (not a list) of widths that add up to them"
        )
    if not (isinstance(factor, int | float) and 0 <= factor < math.inf):
        yield f"has the lr_factor {factor!r}; give a finite number, 0 or more"
    if callable(weight.init):
        yield from _distribution_problems(weight.init, (3,) if len(shape) == 1 else (3, 5))
    elif not isinstance(weight.init, Init):
        yield f"has the init {weight.init!r}; give an Init, or a function of (random, shape)"


def _distribution_problems(distribution: Distribution, shape: tuple[int, ...]) -> Iterator[str]:
    import numpy as np  # only here, so that importing the package stays quick

    first, second = (np.asarray(distribution(np.random.RandomState(0), shape), dtype=float) for _ in range(2))
    if first.shape != shape:
        yield f"has an init that returns the shape {first.shape} when asked for {shape}; use the shape it is given"
    if not np.isfinite(first).all():
        yield "has an init that returns values that are not finite"
    if not np.array_equal(first, second):
        yield "has an init that returns other values for the same seed; draw only from the generator that it is given"
