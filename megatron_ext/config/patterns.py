"""Megatron's patterns of layers: a number N, or a list of a 0 or 1 for each layer, such as `[0]*3+[1]*9`."""

import ast
import functools

_MOST_ITEMS = 10_000
# The letters of --hybrid-layer-pattern.
MAMBA, DELTA_NET, ATTENTION, DENSE, ROUTED = LETTERS = ("M", "G", "*", "-", "E")


@functools.lru_cache(maxsize=64)
def read_pattern(text: str) -> int | tuple[int, ...]:
    """Raises ValueError. The text is parsed, and never run."""
    try:
        pattern = _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(text) from None
    if not pattern or (isinstance(pattern, tuple) and not set(pattern) <= {0, 1}):
        raise ValueError(text)
    return pattern


def _value(node: ast.expr) -> int | tuple[int, ...]:
    if isinstance(node, ast.Constant) and type(node.value) is int and node.value <= _MOST_ITEMS:
        return node.value
    if isinstance(node, ast.List | ast.Tuple):
        return tuple(item if isinstance(item := _value(element), int) else -1 for element in node.elts)
    if isinstance(node, ast.BinOp):
        match _value(node.left), node.op, _value(node.right):
            case tuple() as first, ast.Add(), tuple() as second if len(first) + len(second) <= _MOST_ITEMS:
                return first + second
            case (tuple() as items, ast.Mult(), int() as times) | (int() as times, ast.Mult(), tuple() as items):
                if len(items) * times <= _MOST_ITEMS:
                    return items * times
    raise ValueError


def _layers(name: str, text: str, count: int) -> tuple[bool, ...]:
    pattern = read_pattern(text)
    if isinstance(pattern, int):
        return tuple(_OF_A_NUMBER[name](layer, pattern) for layer in range(count))
    return tuple(bool(pattern[layer % len(pattern)]) for layer in range(count))


# What N means for each flag that takes a pattern: the list that it stands for.
_OF_A_NUMBER = {
    "window_attn_skip_freq": lambda layer, n: (layer + 1) % n != 0,
    "linear_attention_freq": lambda layer, n: (layer + 1) % n != 0,
    "no_rope_freq": lambda layer, n: (layer + 1) % n == 0,
    "moe_layer_freq": lambda layer, n: layer % n == 0,
}


def marked_layers(name: str, text: str, count: int, otherwise: bool = False) -> tuple[bool, ...]:
    """For each layer, whether the flag's list has a 1 there. `otherwise` is for a flag that is not given."""
    return _layers(name, text, count) if text else (otherwise,) * count


def write_pattern(name: str, marks: list[bool]) -> str:
    """The shortest way to say it: a number, where one does."""
    numbers = (str(n) for n in range(1, len(marks) + 1))
    listed = str([int(mark) for mark in marks]).replace(" ", "")
    return next((n for n in numbers if _layers(name, n, len(marks)) == tuple(marks)), listed)


def predictor_letters(hybrid_pattern: str) -> str:
    """The parts of each layer for multi-token prediction that follows such a pattern."""
    return ATTENTION + (ROUTED if ROUTED in hybrid_pattern else DENSE)
