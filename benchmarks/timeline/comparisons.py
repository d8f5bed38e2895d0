"""What is modelled: each comparison's contenders with their settings, and the published runs that check the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import contenders, shapes
from benchmarks.own_jobs import UNSPLIT, example
from benchmarks.shapes import Flags
from benchmarks.timeline.megatron import megatron_core
from benchmarks.timeline.record import Build
from benchmarks.titan import torchtitan
from benchmarks.turns import Step
from megatron_ext.job import Job
from megatron_ext.training.trainer import Trainer
from tests.dry_run import rehearsal


@dataclass(frozen=True)
class Entry:
    build: Build
    # A peer reads its model, batch and layout from these too.
    flags: Flags
    gpus: int
    card: str = "h100-80gb"


def ours(job: Job, world: Any) -> Iterator[Step]:
    Trainer.initialize = lambda *_: None  # type: ignore[method-assign,assignment]
    rehearsal._route_evenly(job.config)
    yield from contenders.ours(job, world)


def _unpacked(build: Build, job: Job, world: Any) -> Iterator[Step]:
    """`transformers` asks the device whether samples are packed. For the zeros that it gets, it would build a mask."""
    from transformers import masking_utils

    ask = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda positions: (ask(positions), None)[1]
    yield from build(job, world)


_GPT2 = example("gpt2-124m", vocab_size=50_256)
# The batch of NVIDIA's published runs.
_LLAMA = example("llama3-8b", global_batch_size=128)
_BY_CONTEXT = UNSPLIT | {"context_parallel_size": 2}
_SHARDED = UNSPLIT | {"zero_stage": 3}
_FP8 = {"fp8_format": "hybrid"}
_QWEN = example("qwen3-30b-a3b")
_TE = {"transformer_impl": "transformer_engine"}


def _llama(precision: Flags, own: Flags) -> dict[str, Entry]:
    """`own` is the fastest layout that `plan` offers at this batch."""
    flags = _LLAMA | precision
    return {
        "ours": Entry(ours, flags | own, 8),
        "megatron-core": Entry(megatron_core, flags | _TE | _BY_CONTEXT, 8),
        "megatron-core-fsdp": Entry(megatron_core, flags | _TE | _SHARDED, 8),
        "torchtitan": Entry(partial(torchtitan, attention="cudnn"), flags | UNSPLIT, 8),
        "transformers": Entry(partial(_unpacked, contenders.sharded_transformers), flags | UNSPLIT, 8),
    }


COMPARISONS = {
    "gpt2-124m": {
        "ours": Entry(ours, _GPT2, 1),
        "megatron-core": Entry(megatron_core, _GPT2 | _TE, 1),
        "transformers": Entry(partial(_unpacked, contenders.transformers), _GPT2 | {"compile": True}, 1),
    },
    "llama3-8b": _llama({}, {"recompute_granularity": "none"}),
    "llama3-8b-fp8": _llama(_FP8, UNSPLIT | {"zero_stage": 2, "recompute_granularity": "selective"}),
    "qwen3-30b-a3b": {
        "ours": Entry(ours, _QWEN, 16),
        "megatron-core": Entry(megatron_core, _QWEN | _TE, 16),
        "megatron-core-overlap": Entry(partial(megatron_core, overlap_moe_expert_parallel_comm=True), _QWEN | _TE, 16),
        "torchtitan": Entry(partial(torchtitan, attention="cudnn"), _QWEN, 16),
    },
}


def _titan_of_2024(flags: Flags) -> Entry:
    """It then ran FlashAttention-2, recomputed selectively, and took the loss of all logits at once."""
    build = partial(torchtitan, attention="flash", recomputes=True, chunks_loss=False)
    return Entry(build, _LLAMA | UNSPLIT | {"micro_batch_size": 2, "global_batch_size": 16} | flags, 8, "h100-96gb")


def _gpt_of_megatron(layers: int, hidden: int, tp: int) -> Entry:
    """Its table gives no microbatch."""
    flags = shapes.shape(layers, hidden, hidden // 128, 4096, 131_072, 2, 192) | _TE | {"bf16": True}
    flags |= {"untie_embeddings_and_output_weights": True, "position_embedding_type": "rope"}
    return Entry(megatron_core, flags | {"tensor_model_parallel_size": tp, "sequence_parallel": tp > 1}, 48 * tp)


# Each with its published tokens/s for one GPU. docs/performance.md names the sources.
PUBLISHED = {
    "torchtitan-eager": (_titan_of_2024({"compile": False}), 5762),
    "torchtitan": (_titan_of_2024({}), 6667),
    "torchtitan-fp8": (_titan_of_2024(_FP8), 8532),
    "megatron-1.7b": (_gpt_of_megatron(24, 2048, 1), 36_260),
    "megatron-7.1b": (_gpt_of_megatron(30, 4096, 2), 10_240),
    "nemo": (COMPARISONS["llama3-8b"]["megatron-core"], 10_153),
    "nemo-fp8": (Entry(megatron_core, _LLAMA | _FP8 | _TE | _BY_CONTEXT | {"fp8_recipe": "delayed"}, 8), 12_273),
    "bridge-fp8": (Entry(megatron_core, _LLAMA | _FP8 | _TE | _SHARDED | {"fp8_recipe": "tensorwise"}, 8), 14_451),
}
