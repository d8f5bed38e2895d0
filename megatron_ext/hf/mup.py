"""A model under muP as the same function without it: its multipliers go into the weights."""

import math
from dataclasses import replace

from megatron_ext.architecture import EMBEDDING, OUTPUT, Attention, LatentAttention, describe
from megatron_ext.architecture.whole import POSITIONS
from megatron_ext.config.model_flags import MUP_FLAGS
from megatron_ext.config.schema import FLAGS, Model
from megatron_ext.hf.family import Family


def _attention(model: Model) -> Attention | LatentAttention | None:
    parts = (block.attention for block, _ in describe(model, 0).kinds)
    return next((part for part in parts if isinstance(part, Attention | LatentAttention)), None)


def without_mup(model: Model) -> Model:
    """The factor on the attention logits stays, as --softmax-scale."""
    if not model.use_mup:
        return model
    scale = attention.softmax_scale if (attention := _attention(model)) else None
    return replace(model, use_mup=False, softmax_scale=scale, **{name: FLAGS[name].default for name in MUP_FLAGS})


def must_untie(model: Model, family: Family) -> bool:
    """A tied output layer's factor goes into the final norm. Stored minus one, a small gain would lose its digits."""
    return model.tied and family.stores_gain_minus_one and model.output_mult != model.embedding_mult


def factors(model: Model, form: Model) -> dict[str, list[float]]:
    """By a weight's name, what takes it from `model` to `form`: factors that its rows take in turn."""
    if not model.use_mup:
        return {}
    found = {name: [model.embedding_mult] for name in (EMBEDDING, POSITIONS)} | {OUTPUT: [model.output_mult]}
    if form.tied:
        norms = (f"{of}final_layernorm.{name}" for of in ("decoder.", "") for name in ("weight", "bias"))
        found |= {name: [model.output_mult / model.embedding_mult] for name in norms}
    old, new = _attention(model), _attention(form)
    if not (isinstance(old, Attention) and new):  # `rescaling` sees to latent attention
        return found
    usual = old.channels**-0.5
    logits = (old.softmax_scale or usual) / (new.softmax_scale or usual)
    if old.qk_norm:  # half to each, so that neither gain is far from 1
        own = {f"{norm}.{name}": [math.sqrt(logits)] for norm in old.norms() for name in ("weight", "bias")}
    else:
        own = {
            name: [logits**power for rows, power in runs for _ in range(rows)]
            for name, runs in old.logit_rows(1).items()
        }
    return found | {f"self_attention.{name}": by_row for name, by_row in own.items()}
