"""What every backend takes from megatron-core: the embedding, RoPE's frequencies, and the streams of dropout."""

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import nn

from megatron_ext.architecture.rope import Rope
from megatron_ext.mcore import patches
from megatron_ext.mcore.config import CoreConfig

patches.require(parallel_state, "_GLOBAL_MEMORY_BUFFER", "_set_global_memory_buffer")


def embedding(config: CoreConfig, vocab: int, positions: int, tp: dist.ProcessGroup) -> nn.Module:
    """From tokens and positions of [1, tokens] to the residual stream, with its dropout."""
    return LanguageModelEmbedding(config, vocab, positions, "learned_absolute" if positions else "none", tp_group=tp)


def frequencies(rope: Rope, alone: dist.ProcessGroup) -> RotaryEmbedding:
    """On the host, for whole samples, and without YaRN."""
    return RotaryEmbedding(
        rope.channels,
        rotary_percent=1.0,
        seq_len_interpolation_factor=rope.linear_factor,
        rotary_base=rope.base,
        rope_scaling=rope.llama3_factor is not None,
        rope_scaling_factor=rope.llama3_factor,
        use_cpu_initialization=True,
        cp_group=alone,
    )


def seed_dropout(seed: int, tp_rank: int) -> None:
    """The device's generator gets `seed`. Under sequence parallelism, the embedding has a stream for each TP rank."""
    model_parallel_cuda_manual_seed(seed, tp_rank=tp_rank, ep_rank=0, etp_rank=0)


def provide_gather_buffer() -> None:
    """`ColumnParallelLinear` gathers the sequence into a global buffer, which only the global groups' set-up makes."""
    if parallel_state._GLOBAL_MEMORY_BUFFER is None:
        parallel_state._set_global_memory_buffer()
