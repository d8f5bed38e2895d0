"""The MLP's activations. A new one is one more line of the table."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.config.plugins import NO_PLUGINS, Plugins
from megatron_ext.config.schema import Model


@dataclass(frozen=True)
class Activation:
    name: str
    # It is handed torch.nn.functional, which this package does not import.
    function: Callable[[Any, Any], Any] = field(compare=False)
    # A gated one acts on the first half of its input, and multiplies the second by that.
    gated: bool = False
    # Its names in a Hugging Face config; the first is written. With none, a model that has it is not exported.
    hugging_face: tuple[str, ...] = ()
    # Uncompiled, the tensors that it keeps between its input and its output.
    steps_kept: int = 0
    # For a gated one: a limit on the gate from above and on the values on both sides, and a number added to the values.
    clamp: float | None = None
    offset: float = 0.0


_TANH = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
# --gelu-form chooses between names that end in -tanh and -exact.
ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("gelu-tanh", lambda F, x: F.gelu(x, approximate="tanh"), False, _TANH),
        Activation("gelu-exact", lambda F, x: F.gelu(x), False, ("gelu",)),
        Activation("swiglu", lambda F, x: F.silu(x), True, ("silu", "swish")),
        Activation("geglu-tanh", lambda F, x: F.gelu(x, approximate="tanh"), True, ("gelu_pytorch_tanh", *_TANH)),
        Activation("geglu-exact", lambda F, x: F.gelu(x), True, ("gelu",)),
        Activation("quick-geglu", lambda F, x: x * F.sigmoid(1.702 * x), True, ("quick_gelu",), steps_kept=1),
        Activation("squared-relu", lambda F, x: F.relu(x).square(), False, ("relu2",)),
    )
}


def _without_form(name: str) -> str:
    return name.removesuffix("-tanh").removesuffix("-exact")


def activation_of(model: Model, plugins: Plugins = NO_PLUGINS) -> Activation:
    name, known = model.activation or ("swiglu" if model.swiglu else "gelu"), dict(ACTIVATIONS)
    for source, plugin in plugins.loaded().items():
        for own, (function, gated) in plugin.activations.items():
            if own in known or own in map(_without_form, known):
                raise InputError(f"--plugin {source} adds the activation {own!r}, which exists already; rename it")
            known[own] = Activation(own, _of_one_tensor(function), gated)
    if found := known.get(name) or known.get(f"{name}-{model.gelu_form or 'tanh'}"):
        return replace(found, clamp=model.activation_func_clamp_value, offset=float(model.glu_linear_offset))
    names = ", ".join(dict.fromkeys(map(_without_form, known)))
    raise InputError(f"--activation {name!r} is not known; choose from {names}, or give the --plugin that has it")


def _of_one_tensor(function: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda F, x: function(x)


def flags_for(hugging_face_name: object, gated: bool) -> dict[str, str] | None:
    for name, activation in ACTIVATIONS.items():
        if activation.gated == gated and hugging_face_name in activation.hugging_face:
            plain = _without_form(name)
            return {"activation": plain} | ({} if plain == name else {"gelu_form": name.removeprefix(f"{plain}-")})
    return None
