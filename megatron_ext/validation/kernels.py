"""What a backend, or a GPU's kernels, cannot do."""

from collections.abc import Iterator

from megatron_ext.architecture import DeltaNet, Role, architecture_of
from megatron_ext.architecture.context import gathers_keys
from megatron_ext.architecture.mixers.recurrent import WIDEST_KEY
from megatron_ext.architecture.usage import FP8_ALIGNMENT
from megatron_ext.config.backends import BACKENDS
from megatron_ext.config.fixes import multiples
from megatron_ext.config.schema import Config

_LEAST_SPARSE_CHANNELS = 16
_MOST_GROUPS = 1023
# By recipe: the least compute capability that has its matmuls, and that generation's name.
FP8_CARDS = {"tensorwise": (8.9, "Ada"), "blockwise": (9.0, "Hopper"), "mxfp8": (10.0, "Blackwell")}


def backend_problems(config: Config) -> Iterator[str]:
    if config.precision.fp8_format and not config.kernels.backend.has_fp8:
        able = " or ".join(name for name, other in BACKENDS.items() if other.has_fp8)
        yield f"--fp8-format needs --transformer-impl {able}; or give --no-fp8-format"


def sparse_mask_flag(config: Config) -> str | None:
    """The flag for which a GPU's attention needs FlexAttention, if there is one."""
    model = config.model
    if config.data.packs:
        return "--sft" if config.data.sft else "--pack-documents"
    if config.data.reset_attention_mask:
        return "--reset-attention-mask"
    if model.has_sinks:
        return f"--softmax-type {model.softmax_type}"
    if gathers_keys(config):
        return "--context-parallel-size by allgather"
    return "--window-size" if model.window_size and model.window_size[0] + 1 < model.seq_length else None


def _has_narrow_heads(config: Config) -> bool:
    return config.model.kv_channels < _LEAST_SPARSE_CHANNELS and not config.model.multi_latent_attention


def fp8_problems(config: Config) -> Iterator[str]:
    """Each axis of a weight, and the tokens, is the summed axis in one of the three matmuls."""
    if not config.precision.fp8_format:
        return
    tp, unit = config.parallel.tp, FP8_ALIGNMENT[recipe := config.precision.fp8_scaling]
    rule = "on a GPU, --fp8-format" if recipe == "tensorwise" else f"--fp8-recipe {recipe}"
    rule += f" needs multiples of {unit}"
    weights = (weight for block, _ in architecture_of(config).kinds for weight in block.weights)
    of_experts = config.precision.fp8_experts
    matrices = [w for w in weights if (of_experts and w.role is Role.MATRIX if w.of_experts else w.is_plain_matrix)]
    shapes = {w.name: w.shape[1:] if w.of_experts else w.local_shape(tp) for w in matrices}
    if name := next((name for name, shape in shapes.items() if any(size % unit for size in shape)), None):
        weight, least = next(w for w in matrices if w.name == name), FP8_ALIGNMENT["tensorwise"]
        fix = "change the model's widths"
        fix += " or lower --tensor-model-parallel-size" * all(size % unit == 0 for size in weight.shape[-2:])
        fix += " or give --no-fp8-experts" * weight.of_experts
        fix += " or use --fp8-recipe tensorwise" * all(size % least == 0 for one in shapes.values() for size in one)
        yield f"{rule}, and each rank's {name} is {shapes[name][0]} × {shapes[name][1]}; {fix}"
    ranks = config.parallel.cp * (tp if config.parallel.sequence_parallel else 1)
    if (length := config.model.seq_length) % (unit * ranks):
        yield f"{rule} in each rank's tokens of a sample; use --seq-length {multiples(length, unit * ranks)}"


def device_problems(config: Config, on_gpu: bool) -> Iterator[str]:
    return gpu_problems(config) if on_gpu else _cpu_problems(config)


def _cpu_problems(config: Config) -> Iterator[str]:
    """A CPU rounds the same blocks as a GPU."""
    if config.precision.fp8_scaling != "tensorwise":
        yield from fp8_problems(config)


def gpu_problems(config: Config) -> Iterator[str]:
    """What works on a CPU, through a dense mask or an emulation, but not in a GPU's kernels."""
    yield from fp8_problems(config)
    count, is_one_call = config.model.num_experts // config.parallel.ep, not config.kernels.backend.reads_expert_counts
    if config.precision.bf16 and is_one_call and count > _MOST_GROUPS:
        yield (
            f"on a GPU, a rank's grouped matmul takes at most {_MOST_GROUPS:,} experts in bf16, and here it has "
            f"{count:,}; raise --expert-model-parallel-size, or lower --num-experts"
        )
    for part in architecture_of(config).recurrent_parts:
        if part.key_channels > WIDEST_KEY:
            width = "--linear-key-head-dim" if isinstance(part, DeltaNet) else "--mamba-state-dim"
            yield f"on a GPU, {width} must be {WIDEST_KEY} or less"
    if (flag := sparse_mask_flag(config)) and config.model.attention_dropout:
        yield f"on a GPU, {flag} has no kernel with dropout; give --attention-dropout 0"
    if (flag := flag or ("--qk-clip" if config.optimizer.qk_clip else None)) and _has_narrow_heads(config):
        yield f"on a GPU, {flag} needs --kv-channels {_LEAST_SPARSE_CHANNELS} or more"


def card_problems(config: Config, card: str, compute_capability: float) -> Iterator[str]:
    least, generation = FP8_CARDS[recipe := config.precision.fp8_scaling]
    if not config.precision.fp8_format or compute_capability >= least:
        return
    if able := [other for other, (capability, _) in FP8_CARDS.items() if compute_capability >= capability]:
        yield f"--fp8-recipe {recipe} needs {generation} or later, and the card is {card}; use {' or '.join(able)}"
    else:
        yield f"--fp8-format needs Ada, Hopper or later, and {card} has no FP8; give --no-fp8-format"


def can_mask_documents(config: Config, on_gpu: bool) -> bool:
    """Whether an evaluation can keep texts apart within a sample. A plugin's part may mix tokens in its own way."""
    has_own_parts = any(plugin.block_changes for plugin in config.plugins.loaded().values())
    return config.data.reset_attention_mask or not (has_own_parts or (on_gpu and _has_narrow_heads(config)))
