"""Our flags and groups, as megatron-core takes them."""

from typing import Any, TypeAlias

import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from megatron_ext.config.layout_flags import Parallel
from megatron_ext.config.schema import Config
from megatron_ext.mcore.loading import without
from megatron_ext.runtime.device import DTYPES

CoreConfig: TypeAlias = TransformerConfig
CoreGroups: TypeAlias = ProcessGroupCollection


def core_groups(**groups: dist.ProcessGroup) -> CoreGroups:
    """The schedules ask for the embeddings' groups only to sum their gradients, which `Ownership` does here."""
    return ProcessGroupCollection(embd=None, pos_embd=None, **groups)


def core_config(config: Config, on_gpu: bool, **changes: Any) -> CoreConfig:
    model, parallel, dtype = config.model, config.parallel, DTYPES[config.precision.name]
    settings = {
        "num_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        # Only a layer of attention reads these, and it is given its own.
        "num_attention_heads": parallel.tp,
        "num_query_groups": parallel.tp,
        "kv_channels": model.kv_channels,
        "hidden_dropout": model.hidden_dropout,
        "tensor_model_parallel_size": parallel.tp,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp if parallel.vpp > 1 else None,
        "num_layers_in_first_pipeline_stage": parallel.decoder_first_pipeline_num_layers or None,
        "num_layers_in_last_pipeline_stage": parallel.decoder_last_pipeline_num_layers or None,
        "account_for_embedding_in_pipeline_split": parallel.account_for_embedding_in_pipeline_split,
        "account_for_loss_in_pipeline_split": parallel.account_for_loss_in_pipeline_split,
        "sequence_parallel": parallel.sequence_parallel,
        # gloo has no batched sends.
        "batch_p2p_comm": on_gpu and _batches_p2p(parallel),
        "overlap_p2p_comm": parallel.overlaps_p2p,
        # Gradients are plain sums until the update divides them by the global batch's tokens.
        "calculate_per_token_loss": True,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": config.precision.bf16,
        "fp16": config.precision.fp16,
        "deterministic_mode": config.kernels.deterministic_mode,
        "perform_initialization": False,
        # With this, megatron-core names no device, and its layers can be built on the meta device.
        "use_cpu_initialization": True,
    }
    with without("fla"):  # its checks import more of megatron-core
        return TransformerConfig(**settings | changes)


def _batches_p2p(parallel: Parallel) -> bool:
    """Batched sends stop the host each time, so they are only a way out of a hang.

    Two interleaved stages cannot use them: each has one peer for both directions, and would mix the two tensors up.
    """
    return parallel.no_overlap_p2p_communication and not (parallel.pp == 2 and parallel.vpp > 1)
