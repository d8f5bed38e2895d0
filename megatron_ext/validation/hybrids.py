"""Flags of recurrent layers, sinks, gates and clipping that make no model."""

import shlex
from collections.abc import Iterator

from megatron_ext.architecture import DeltaNet, describe
from megatron_ext.architecture.feed_forward.activations import activation_of
from megatron_ext.config.fixes import multiples
from megatron_ext.config.patterns import LETTERS, ROUTED, predictor_letters
from megatron_ext.config.plugins import Plugins
from megatron_ext.config.schema import Config, Model

PATTERN = "--hybrid-layer-pattern"
_MOST_LAYERS = 9_999


def pattern_problems(model: Model) -> Iterator[str]:
    """With any of these, the model cannot be described."""
    if not (pattern := model.hybrid_layer_pattern):
        return
    if "|" in pattern:
        yield (
            f"{PATTERN} takes no |; remove it, and size uneven stages with --decoder-first-pipeline-num-layers "
            "and --decoder-last-pipeline-num-layers"
        )
    elif "/" in pattern:
        each = shlex.quote("/" + predictor_letters(pattern.partition("/")[0]))
        yield f"this {PATTERN} can only end in {each}, once for each of --mtp-num-layers; change its end"
    elif unknown := sorted(set(pattern) - set(LETTERS)):
        yield f"{PATTERN} has {unknown[0]!r}; give each layer one of {' '.join(LETTERS)}, in quotes"
    elif len(pattern) > _MOST_LAYERS:
        yield f"{PATTERN} lists over {_MOST_LAYERS:,} layers; shorten it"
    elif len(pattern) != model.num_layers:
        yield f"{PATTERN} lists {len(pattern)} layers, and --num-layers is {model.num_layers}; make them agree"
    elif (ROUTED in pattern) != bool(model.num_experts):
        yield f"an {ROUTED} in {PATTERN} and --num-experts need each other; give both, or neither"
    elif model.experimental_attention_variant:
        yield f"{PATTERN} and --experimental-attention-variant both place the layers; give one"


def part_problems(model: Model, plugins: Plugins) -> Iterator[str]:
    if model.experimental_attention_variant and not model.linear_attention_freq:
        yield "--experimental-attention-variant needs --linear-attention-freq, such as 4 to attend in every 4th layer"
    for part in dict.fromkeys(describe(model, 1, plugins.without_blocks()).recurrent_parts):
        heads, groups = ("--mamba-num-heads", "--mamba-num-groups")
        if isinstance(part, DeltaNet):
            heads, groups = "--linear-num-value-heads", "--linear-num-key-heads"
        if part.heads % part.groups or not part.heads:
            sizes = multiples(max(1, part.heads), part.groups)
            yield f"{heads} {part.heads} is no multiple of {groups} {part.groups}; use {heads} {sizes}"
    if model.multi_latent_attention and (model.attention_output_gate or model.has_sinks):
        flag = "--softmax-type" if model.has_sinks else "--attention-output-gate"
        yield f"--multi-latent-attention does not combine with {flag}; remove one"
    if 0 < model.seq_length <= model.mtp_num_layers:
        yield f"--mtp-num-layers {model.mtp_num_layers} looks past --seq-length {model.seq_length}; give fewer layers"
    activation = activation_of(model, plugins)
    if not activation.gated and (activation.clamp or activation.offset):
        flag = "--activation-func-clamp-value" if activation.clamp else "--glu-linear-offset"
        yield f"{flag} needs a gated activation, such as --swiglu or --activation quick-geglu"


def clip_problems(config: Config) -> Iterator[str]:
    if not config.optimizer.qk_clip:
        return
    if config.optimizer.qk_clip_alpha > 1:
        yield f"--qk-clip-alpha {config.optimizer.qk_clip_alpha:g} is too large; it must be at most 1"
    if config.model.qk_layernorm and not config.model.multi_latent_attention:
        flag = "--qk-layernorm-across-heads" if config.model.qk_layernorm_across_heads else "--qk-layernorm"
        yield f"{flag} would undo what --qk-clip does to the queries and keys; remove --qk-clip"
    if config.model.num_layers and not describe(config.model, 1, config.plugins.without_blocks()).clipped_layers:
        yield "--qk-clip acts on attention and latent attention, and this model has neither; remove it"
