"""Latent attention in the one form that every server reads alike, with weights that make it the same function.

transformers gives the latents' norms an epsilon of 1e-6, and the other servers give them that of the other norms.
llama.cpp takes YaRN's two mscales to be equal, and above zero. Both are matters of scale: RMSNorm of c × x with
epsilon c² × e equals RMSNorm of x with e, and a factor on the attention logits can lie in the queries or the keys.
"""

import math
from dataclasses import replace

from megatron_ext.architecture import LatentAttention, describe
from megatron_ext.common.errors import InputError
from megatron_ext.config.schema import Model

LATENT_EPSILON = 1e-6
_BRANCH_OUTPUTS = (
    "self_attention.linear_proj.weight",
    "merge.eh_proj.weight",
    "mlp.linear_fc2.weight",
    "mlp.experts.linear_fc2.weight",
    "mlp.shared_experts.linear_fc2.weight",
)


def _is_all_latent(model: Model) -> bool:
    return all(isinstance(block.attention, LatentAttention) for block, _ in describe(model, 0).kinds)


def _attention(model: Model) -> LatentAttention:
    attention = describe(model, 0).blocks[0].attention
    assert isinstance(attention, LatentAttention)
    return attention


def rescaled(model: Model) -> Model:
    if not _is_all_latent(model):
        return model
    attention = _attention(model)
    if 0 in (model.norm_epsilon, model.latent_norm_epsilon):
        raise InputError(
            "no server has latent attention with an epsilon of 0; "
            "--norm-epsilon and --latent-norm-epsilon must be above it, such as 1e-6"
        )
    model = replace(model, norm_epsilon=LATENT_EPSILON, latent_norm_epsilon=LATENT_EPSILON)
    if attention.rope and attention.rope.yarn:
        mscale = model.mscale_all_dim or 1.0
        return replace(model, softmax_scale=None, mscale=mscale, mscale_all_dim=mscale)
    return replace(model, softmax_scale=None, rotary_scaling_factor=1.0)


def factors(model: Model, form: Model) -> dict[str, list[float]]:
    """By a weight's name, what takes it from `model` to `rescaled(model)`: one factor, or one for each row."""
    if not _is_all_latent(model):
        return {}
    old, new = _attention(model), _attention(form)
    assert old.norm and new.norm and old.softmax_scale and new.softmax_scale and old.rope
    stream = math.sqrt(form.norm_epsilon / model.norm_epsilon)
    latent = math.sqrt(new.norm.epsilon / old.norm.epsilon)
    # YaRN's gain is on the rotated channels of both queries and keys. The keys take it twice.
    rotated = old.rope.yarn.gain**2 if old.rope.yarn else 1.0
    queries = old.softmax_scale / new.softmax_scale
    return {name: [stream] for name in ("embedding.word_embeddings.weight", *_BRANCH_OUTPUTS)} | {
        "decoder.final_layernorm.weight": [1 / stream if model.tied else 1.0],
        "final_layernorm.weight": [1 / stream if model.tied else 1.0],
        "self_attention.linear_q_proj.weight": [queries],
        "self_attention.linear_q_up_proj.weight": [queries],
        "self_attention.linear_q_down_proj.weight": [latent],
        "self_attention.linear_kv_down_proj.weight": [latent] * old.key_value_rank + [rotated] * old.rotated,
    }
