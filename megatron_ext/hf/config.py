"""Between our model flags and a Hugging Face config.json."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from megatron_ext.architecture.comparison import differences
from megatron_ext.common.errors import InputError
from megatron_ext.config.flag import spell
from megatron_ext.config.parse import parse, to_argv
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Model
from megatron_ext.hf import mup
from megatron_ext.hf.families import FAMILIES
from megatron_ext.hf.family import Family
from megatron_ext.hf.rescaling import rescaled

_KINDS = ("--hybrid-layer-pattern", "--experimental-attention-variant")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Of a model that also sees images, the language model."""
    inner = config.get("text_config")
    held = (f for f in FAMILIES.values() if f.multimodal and f.multimodal.model_type == config.get("model_type"))
    if not ((family := next(held, None)) and isinstance(inner, dict)):
        return config
    outer = ("quantization_config", "tie_word_embeddings")
    shared = {key: value for key, value in config.items() if key.endswith("_token_id") or key in outer}
    return inner | shared | {"model_type": family.model_type}


def around(text: dict[str, Any], imported: dict[str, Any]) -> dict[str, Any]:
    """The config of an imported model that also sees images, with `text` for its language model."""
    rope = imported["text_config"].get("rope_parameters") or {}
    if for_images := {key: value for key, value in rope.items() if key.startswith("mrope")}:
        text = text | {"rope_parameters": text["rope_parameters"] | for_images}
    shared = ("dtype", "torch_dtype", "tie_word_embeddings", *(key for key in imported if key.endswith("_token_id")))
    outer = {key: value for key, value in imported.items() if key != "quantization_config"}
    inner = {key: value for key, value in text.items() if key != "architectures"}
    return outer | {key: text[key] for key in shared if key in text} | {"text_config": inner}


def fp8_block(config: dict[str, Any]) -> list[int] | None:
    """The rows and columns that share a scale, if config.json says. Raises for a quantization that is not read."""
    if not (settings := config.get("quantization_config")):
        return None
    settings = settings if isinstance(settings, dict) else {}
    method, form = settings.get("quant_method"), settings.get("format") or settings.get("quant_algo")
    if method not in ("fp8", "mxfp4") and form not in ("float-quantized", "FP8"):
        raise InputError("cannot be imported: it is quantized, and only FP8 and MXFP4 are read; import the original")
    groups = settings.get("config_groups") or {}
    blocks = [settings.get("weight_block_size"), *(one["weights"].get("block_structure") for one in groups.values())]
    block = next(filter(None, blocks), None)
    if block and not (len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise ValueError(f"the blocks of FP8 are {block!r}")
    return block


def from_hugging_face(config: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The model's flags, by field name, and its vocabulary."""
    config = text_config(config)
    if (kind := config.get("model_type")) not in list(FAMILIES):
        raise InputError(f"cannot be imported: its model_type is {kind!r}, and only {', '.join(FAMILIES)} are read")
    config = FAMILIES[kind].defaults | config
    try:
        fp8_block(config)
        flags = FAMILIES[kind].read(config) | {"init_method_std": config.get("initializer_range") or 0.02}
        flags["untie_embeddings_and_output_weights"] = not config.get("tie_word_embeddings")
        return {name: value for name, value in flags.items() if value is not None}, config["vocab_size"]
    except KeyError as error:
        raise InputError(f"cannot be imported: its config.json has no {error}") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError) as error:
        raise InputError(f"cannot be imported: a field of its config.json is of the wrong kind ({error})") from None


def to_hugging_face(model: Model, vocab: int, family: Family) -> dict[str, Any]:
    config = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": vocab,
        "tie_word_embeddings": model.tied,
        "initializer_range": model.init_method_std,
    }
    return config | family.write(model) | ({family.predictors.count: model.mtp_num_layers} if family.predictors else {})


def what_it_lacks(family: Family, model: Model) -> list[str]:
    """The flags of `model` that would be lost, found by writing its config and reading that back.

    So a new flag or activation cannot be exported as something else: it is refused until a family writes it.
    """
    parsed = parse(to_argv(from_hugging_face(to_hugging_face(model, 1, family))[0]))
    # The first only shifts the gains. An import counts the second by the tensors.
    same = {"apply_layernorm_1p": model.apply_layernorm_1p, "mtp_num_layers": model.mtp_num_layers}
    again = resolve(parsed.values | same).model
    lost = [_as_typed(name, getattr(model, name)) for name in differences(model, again)]
    if family.needs_whole_heads and model.hidden_size % model.num_attention_heads:
        lost.append("--hidden-size that its heads do not divide")
    return lost + parsed.problems


def _as_typed(name: str, value: Any) -> str:
    is_off = value is False or value in (None, "", ())
    return f"form without {spell(name)}" if is_off else " ".join(to_argv({name: value}))


def _forms(model: Model) -> list[Model]:
    """The same function, with more and more biases. A family's own field takes muP's attention scale, if it can."""
    plain = rescaled(mup.without_mup(model))
    biased = replace(plain, disable_bias_linear=False, add_qkv_bias=True)
    forms = [plain, biased, *[replace(biased, moe_router_bias=True)] * bool(model.num_experts)]
    if model.use_mup and plain.softmax_scale:
        return [one for form in forms for one in (form, replace(form, softmax_scale=None))]
    return forms


def choose(model: Model, unfit: Collection[str] = (), preferred: str = "") -> tuple[Family, Model]:
    """The family to export as, and the model in that family's form.

    Biases that only that form has are zeros, and the `factors` of `mup` and `rescaling` give the rest of its
    weights. It has only those layers for multi-token prediction that the family has a place for. A family that is
    `unfit` for the tokenizer is taken only if it is `preferred`.
    """
    families = [family for kind, family in FAMILIES.items() if kind not in unfit or kind == preferred]
    families = [
        family for family in families if family.has_experts == bool(model.num_experts) or family.experts_optional
    ]
    families.sort(key=lambda family: family.model_type != preferred)
    misses = []
    for form in _forms(model):
        for family in families:
            if not (lacking := what_it_lacks(family, form)):
                most = family.predictors.most if family.predictors else 0
                if mup.must_untie(model, family):
                    form = replace(form, untie_embeddings_and_output_weights=True)
                return family, replace(form, mtp_num_layers=min(most, form.mtp_num_layers))
            misses.append((family, lacking))
    # A family with the same kinds of layer is nearer than one that differs in fewer flags.
    family, lacking = min(misses, key=lambda miss: (any(flag.startswith(_KINDS) for flag in miss[1]), len(miss[1])))
    raise InputError(
        f"no Hugging Face family has this model. The nearest is {family.title}, which has no: {'; '.join(lacking)}"
    )
