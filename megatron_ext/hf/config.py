"""Between our model flags and a Hugging Face config.json."""

from dataclasses import replace
from typing import Any

from megatron_ext.architecture.comparison import differences
from megatron_ext.common.errors import InputError
from megatron_ext.config.parse import parse, to_argv
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Model
from megatron_ext.hf.families import FAMILIES
from megatron_ext.hf.family import Family
from megatron_ext.hf.rescaling import rescaled


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Of a model that also sees images, the language model."""
    inner = config.get("text_config")
    if config.get("model_type") != "gemma3" or not isinstance(inner, dict):
        return config
    shared = {key: value for key, value in config.items() if key.endswith("_token_id") or key == "quantization_config"}
    return inner | shared | {"model_type": "gemma3_text"}


def from_hugging_face(config: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The model's flags, by field name, and its vocabulary."""
    config = text_config(config)
    if (kind := config.get("model_type")) not in list(FAMILIES):
        raise InputError(f"cannot be imported: its model_type is {kind!r}, and only {', '.join(FAMILIES)} are read")
    if config.get("quantization_config"):
        raise InputError("cannot be imported: it is quantized; import the original")
    config = FAMILIES[kind].defaults | config
    try:
        flags = FAMILIES[kind].read(config) | {"init_method_std": config.get("initializer_range") or 0.02}
        flags["untie_embeddings_and_output_weights"] = not config.get("tie_word_embeddings")
        return {name: value for name, value in flags.items() if value is not None}, config["vocab_size"]
    except KeyError as error:
        raise InputError(f"cannot be imported: its config.json has no {error}") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError) as error:
        raise InputError(f"cannot be imported: a field of its config.json is of the wrong kind ({error})") from None


def to_hugging_face(model: Model, vocab: int, family: Family) -> dict[str, Any]:
    return family.write(model) | {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": vocab,
        "tie_word_embeddings": model.tied,
        "initializer_range": model.init_method_std,
    }


def what_it_lacks(family: Family, model: Model) -> list[str]:
    """The flags of `model` that would be lost, found by writing its config and reading that back.

    So a new flag or activation cannot be exported as something else: it is refused until a family writes it.
    """
    parsed = parse(to_argv(from_hugging_face(to_hugging_face(model, 1, family))[0]))
    again = replace(resolve(parsed.values).model, apply_layernorm_1p=model.apply_layernorm_1p)
    lost = [_as_typed(name, getattr(model, name)) for name in differences(model, again)]
    if family.needs_whole_heads and model.hidden_size % model.num_attention_heads:
        lost.append("--hidden-size that its heads do not divide")
    return lost + parsed.problems


def _as_typed(name: str, value: Any) -> str:
    return (
        " ".join(to_argv({name: value})) if value not in (None, "", ()) else f"form without {to_argv({name: True})[0]}"
    )


def with_biases(model: Model) -> Model:
    return replace(model, disable_bias_linear=False, add_qkv_bias=True)


def choose(model: Model, qwen_tokenizer: bool = True, preferred: str = "") -> tuple[Family, Model]:
    """The family to export as, and the model in that family's form.

    Biases that only that form has are zeros, and `rescaling.factors` gives the rest of its weights.
    """
    # transformers rebuilds any Qwen2 model's tokenizer in Qwen's way. With another tokenizer, Llama is the safe form.
    families = [family for kind, family in FAMILIES.items() if kind != "qwen2" or qwen_tokenizer or kind == preferred]
    families = [family for family in families if family.has_experts == bool(model.num_experts)]
    families.sort(key=lambda family: family.model_type != preferred)
    misses = []
    for form in (rescaled(model), with_biases(rescaled(model))):
        for family in families:
            if not (lacking := what_it_lacks(family, form)):
                return family, form
            misses.append((family, lacking))
    family, lacking = min(misses, key=lambda miss: len(miss[1]))
    raise InputError(
        f"no Hugging Face family has this model. The nearest is {family.title}, which has no: {'; '.join(lacking)}"
    )
