"""Flags that make no model."""

import math
from collections.abc import Collection, Iterator

from megatron_ext.architecture import describe
from megatron_ext.config.fixes import fixes, multiples, nearest
from megatron_ext.config.flag import spell
from megatron_ext.config.patterns import read_pattern
from megatron_ext.config.plugins import NO_PLUGINS, Plugins
from megatron_ext.config.schema import FLAGS, Model
from megatron_ext.validation.experts import latent_problems, router_problems
from megatron_ext.validation.hybrids import part_problems, pattern_problems

MODEL_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads", "seq_length")
_MOST_PARAMETERS = 10**15


def model_problems(model: Model, given: Collection[str], plugins: Plugins = NO_PLUGINS) -> Iterator[str]:
    hidden, heads, groups = model.hidden_size, model.num_attention_heads, model.num_query_groups
    if problems := list(pattern_problems(model)):
        yield from problems
        return
    yield from part_problems(model, plugins)
    if "kv_channels" not in given and hidden % heads and not model.multi_latent_attention:
        ways = fixes(
            hidden_size=multiples(hidden, heads), num_attention_heads=nearest(heads, lambda n: hidden % n == 0)
        )
        yield f"--hidden-size {hidden} is not divisible by --num-attention-heads {heads}; use {ways}"
    if heads % groups:
        ways = fixes(num_query_groups=nearest(groups, lambda n: heads % n == 0) or str(heads))
        yield f"--num-attention-heads {heads} is not divisible by --num-query-groups {groups}; use {ways}"
    if not model.ffn_hidden_size:
        yield f"--hidden-size {hidden} is too small for SwiGLU's default width; give --ffn-hidden-size"
    if model.seq_length > model.max_position_embeddings:
        yield (
            f"--seq-length {model.seq_length} exceeds --max-position-embeddings {model.max_position_embeddings}; "
            "lower the first or raise the second"
        )
    if (count := describe(model, 1, plugins).parameters) > _MOST_PARAMETERS:
        yield (
            f"the model has {count:.1e} parameters, over the limit of {_MOST_PARAMETERS:.0e}; lower --num-layers, "
            "--hidden-size, --ffn-hidden-size, --num-experts, --kv-channels or --max-position-embeddings"
        )
    rotated = int(model.kv_channels * model.rotary_percent)
    rotates_a_share = model.rope and model.kv_channels and not model.multi_latent_attention
    if rotates_a_share and (model.rotary_percent > 1 or rotated % 2 or not rotated):
        yield (
            f"--rotary-percent {model.rotary_percent:g} of a head's {model.kv_channels} channels is {rotated}; RoPE "
            f"needs an even number from 2 to {model.kv_channels}: change it, or --kv-channels"
        )
    if model.swiglu and model.activation:
        yield f"--swiglu and --activation {model.activation} both set the activation; give one"
    if model.window_size and model.window_size[1:] != (0,):
        yield "--window-size takes LEFT,0, such as 4095,0: a token sees itself and LEFT before it, and none after it"
    if (
        model.use_mup
        and model.mup_width_mult != 1
        and not math.isclose(model.mup_width_mult, model.width_mult, rel_tol=1e-3)
    ):
        yield (
            f"--mup-width-mult {model.mup_width_mult:g} is not --hidden-size over --mup-base-hidden-size, which is "
            f"{model.width_mult:g}; remove it, and give the base model's width as --mup-base-hidden-size"
        )
    yield from _rope_problems(model)
    yield from router_problems(model)
    yield from latent_problems(model)
    for name, text in vars(model).items():
        pattern = read_pattern(text) if FLAGS[name].pattern and text else 0
        if isinstance(pattern, tuple) and len(pattern) != model.num_layers:
            yield f"{spell(name)} lists {len(pattern)} layers, and --num-layers is {model.num_layers}; list each once"


def _rope_problems(model: Model) -> Iterator[str]:
    stretches = {
        "--use-rope-scaling": model.use_rope_scaling,
        "--rotary-seq-len-interpolation-factor": model.rotary_seq_len_interpolation_factor,
        "--rope-type yarn": model.yarn,
    }
    if model.rope and len(chosen := [flag for flag, is_set in stretches.items() if is_set]) > 1:
        yield f"{' and '.join(chosen)} each stretch RoPE; give one"
    if stretches["--rope-type yarn"] and model.rotary_base == 1:
        yield "--rope-type yarn needs a --rotary-base above 1"
    if stretches["--rope-type yarn"] and model.yarn_beta_slow > model.yarn_beta_fast:
        yield "--yarn-beta-slow exceeds --yarn-beta-fast; lower it"
