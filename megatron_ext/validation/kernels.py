"""What Transformer Engine's layers, or a GPU's kernels, cannot do."""

from collections.abc import Iterator

from megatron_ext.architecture import Role, architecture_of
from megatron_ext.architecture.context import gathers_keys
from megatron_ext.config.fixes import multiples
from megatron_ext.config.schema import Config

_LEAST_SPARSE_CHANNELS = 16
_MOST_GROUPS = 1023
_FP8_ALIGNMENT = {"tensorwise": 16, "mxfp8": 32, "blockwise": 128}


def te_problems(config: Config) -> Iterator[str]:
    if not config.kernels.te:
        return
    model, data = config.model, config.data
    if config.memory.zero_stage > 1:
        yield "--zero-stage 2 and 3 and --cpu-offload need --transformer-impl local"
    only_ours = {
        "--reset-attention-mask": data.reset_attention_mask,
        "--reset-position-ids with RoPE": data.reset_position_ids and model.rope,
        "--window-size": model.window_size,
        "--context-parallel-size": config.parallel.cp > 1,
        "--tp-comm-overlap": config.parallel.tp_comm_overlap and config.parallel.tp > 1,
        "--num-experts": model.num_experts,
        "--multi-latent-attention": model.multi_latent_attention,
        "--rope-type yarn": model.rope and model.yarn,
        f"--norm-placement {model.norm_placement}": model.norm_placement != "pre",
        "--qk-layernorm-across-heads": model.qk_layernorm_across_heads,
        "--parallel-residual": model.parallel_residual,
        "a --plugin that changes blocks": any(plugin.block_changes for plugin in config.plugins.loaded().values()),
    }
    yield from (f"{feature} needs --transformer-impl local" for feature, is_used in only_ours.items() if is_used)


def sparse_mask_flag(config: Config) -> str | None:
    """The flag for which a GPU's attention needs FlexAttention, if there is one."""
    model = config.model
    if config.data.reset_attention_mask:
        return "--reset-attention-mask"
    if gathers_keys(config):
        return "--context-parallel-size by allgather"
    return "--window-size" if model.window_size and model.window_size[0] + 1 < model.seq_length else None


def fp8_problems(config: Config) -> Iterator[str]:
    """Each axis of a weight, and the tokens, is the summed axis in one of the three matmuls."""
    if not config.precision.fp8_format:
        return
    tp, unit = config.parallel.tp, _FP8_ALIGNMENT[config.precision.fp8_scaling]
    rule = f"on a GPU, --fp8-format needs multiples of {unit}"
    weights = (weight for block, _ in architecture_of(config).kinds for weight in block.weights)
    shapes = {w.name: w.local_shape(tp) for w in weights if w.role is Role.MATRIX and not w.of_experts}
    if name := next((name for name, shape in shapes.items() if any(size % unit for size in shape)), None):
        fix = "change the model's widths" + (" or lower --tensor-model-parallel-size" if tp > 1 else "")
        yield f"{rule}, and each rank's {name} is {shapes[name][0]} × {shapes[name][1]}; {fix}"
    ranks = config.parallel.cp * (tp if config.parallel.sequence_parallel else 1)
    if (length := config.model.seq_length) % (unit * ranks):
        yield f"{rule} in each rank's tokens of a sample; use --seq-length {multiples(length, unit * ranks)}"


def gpu_problems(config: Config) -> Iterator[str]:
    """What works on a CPU, through a dense mask or an emulation, but not in a GPU's kernels."""
    yield from fp8_problems(config)
    if config.precision.bf16 and (count := config.model.num_experts // config.parallel.ep) > _MOST_GROUPS:
        yield (
            f"on a GPU, a rank's grouped matmul takes at most {_MOST_GROUPS:,} experts in bf16, and here it has "
            f"{count:,}; raise --expert-model-parallel-size, or lower --num-experts"
        )
    if flag := sparse_mask_flag(config):
        if config.model.attention_dropout:
            yield f"on a GPU, {flag} has no kernel with dropout; give --attention-dropout 0"
        if config.model.kv_channels < _LEAST_SPARSE_CHANNELS and not config.model.multi_latent_attention:
            yield f"on a GPU, {flag} needs --kv-channels {_LEAST_SPARSE_CHANNELS} or more"


def can_mask_documents(config: Config, on_gpu: bool) -> bool:
    """Whether an evaluation can keep texts apart within a sample. A plugin's part may mix tokens in its own way."""
    is_narrow = config.model.kv_channels < _LEAST_SPARSE_CHANNELS and not config.model.multi_latent_attention
    has_own_parts = any(plugin.block_changes for plugin in config.plugins.loaded().values())
    return config.data.reset_attention_mask or not (config.kernels.te or has_own_parts or (on_gpu and is_narrow))
