"""Models at their full size: the peak of the real allocator against the planner's figure."""

import os
from itertools import product

import numpy as np
import pytest

from benchmarks.own_jobs import BY_TP
from megatron_ext.architecture.terms import loss_terms
from megatron_ext.architecture.usage import keeps_fp8_weights, loss_chunk_tokens
from megatron_ext.config.backends import BACKENDS
from megatron_ext.planner import hardware, memory
from megatron_ext.planner.stages import stages_of
from tests.dry_run.checks import assert_fused_attention, assert_one_host_wait
from tests.dry_run.models import BF16, FP8, GPT, MUON, TE, example
from tests.dry_run.rehearsal import rehearse, rehearse_alone
from tests.harness import ROOT, write_tokens

# Each example with the ranks that it asks for, and no more microbatches than its peak needs.
EXAMPLES = {
    "tiny": (example("tiny", 1001), 1),
    "demo": (example("demo", 1024, distributed_backend="nccl", mock_data=False), 4),
    "gpt2-124m": (example("gpt2-124m", 50_257), 1),
    "llama3-8b": (example("llama3-8b", 128_256, global_batch_size=8), 8),
    "llama3-70b": (example("llama3-70b", 128_256, global_batch_size=32), 64),
    "llama3-8b-128k": (example("llama3-8b-128k", 128_256, global_batch_size=8), 64),
    "olmo2-1b": (example("olmo2-1b", 100_352, global_batch_size=64), 8),
    "smollm3-3b": (example("smollm3-3b", 128_256), 384),
    "qwen3-8b": (example("qwen3-8b", 151_936, global_batch_size=16), 8),
    "qwen3-30b-a3b": (example("qwen3-30b-a3b", 151_936, global_batch_size=32), 16),
    "olmoe-1b-7b": (example("olmoe-1b-7b", 50_304, global_batch_size=64), 8),
    "mixtral-8x7b": (example("mixtral-8x7b", 32_000, global_batch_size=32), 32),
    "deepseek-v3": (example("deepseek-v3", 129_280, global_batch_size=2048, rampup_batch_size=(2048, 128, 0)), 2048),
    "qwen3.5-35b-a3b": (example("qwen3.5-35b-a3b", 248_320, global_batch_size=128), 32),
    "nemotron3-nano": (example("nemotron3-nano", 131_072, global_batch_size=64), 32),
    "gpt-oss-20b": (example("gpt-oss-20b", 201_088, global_batch_size=64), 16),
    # At the end of its ramp, where the batch is full.
    "gpt3-175b": (example("gpt3-175b", 50_257, rampup_batch_size=(128, 128, 0)), 1024),
}
# In the first step Inductor times its kernels, and clears the card's cache between them with a tensor of that size.
L2_CACHE_BYTES = 50 * 2**20


def assert_as_planned(flags, size, number=0):
    rank = rehearse_alone(flags, number, size)
    config = rank.config
    (stage,) = (stage for stage in stages_of(config) if stage.rank == number * config.parallel.pp // size)
    planned, (first, later) = memory.estimate(config, stage, hardware.H100).total, rank.peak_bytes
    print(f"rank {number}: peak {later / 2**30:.2f} GiB, planned {planned / 2**30:.2f} ({planned / later - 1:+.1%})")
    assert planned == pytest.approx(later, rel=0.05)
    assert first <= 1.05 * planned + L2_CACHE_BYTES
    assert_fused_attention(rank)
    assert rank.graph_breaks == []
    assert rank.graphs[0] == rank.graphs[1]
    if config.kernels.compiles_blocks(on_gpu=True):
        # One for each kind of block, one that builds each sparse mask, and those for each size of the loss's chunks.
        # In FP8, one more for each kind of block rounds the weights that are kept.
        tokens, columns = (
            config.microbatch_tokens * (1 + config.model.mtp_num_layers),
            config.padded_vocab // config.parallel.tp,
        )
        sizes = 1 + bool(tokens % loss_chunk_tokens(tokens, columns, on_gpu=True))
        masks = config.data.reset_attention_mask + bool(config.model.window_size) + config.model.has_sinks
        steps = 2 if config.parallel.tp > 1 or loss_terms(config) else 1
        assert rank.graphs[0] == len(stage.kinds) * (1 + keeps_fp8_weights(config)) + masks + steps * sizes * stage.last
    assert_one_host_wait(rank)
    return rank


def test_every_example_is_listed():
    assert {path.stem for path in ROOT.glob("examples/*.yaml")} == set(EXAMPLES)


# Without EVERY_BACKEND, each kind of part runs under each backend, but not each example.
CHOSEN = {
    "local": EXAMPLES.keys() - {"llama3-70b", "smollm3-3b", "qwen3-8b", "mixtral-8x7b"},
    "megatron": ("demo", "gpt2-124m", "olmo2-1b", "deepseek-v3", "nemotron3-nano"),
    "transformer_engine": ("demo", "gpt2-124m", "llama3-8b-128k", "deepseek-v3", "qwen3.5-35b-a3b", "gpt-oss-20b"),
}
RUNS = [
    (name, backend)
    for name, backend in product(EXAMPLES, BACKENDS)
    if os.environ.get("EVERY_BACKEND") or name in CHOSEN[backend]
]


@pytest.mark.parametrize(("name", "backend"), RUNS)
def test_example_on_its_first_and_last_stage(tmp_path, name, backend):
    flags, size = EXAMPLES[name][0] | {"transformer_impl": backend}, EXAMPLES[name][1]
    if name == "demo":  # it names files of its own
        data = write_tokens(tmp_path / "p", np.arange(100_000).reshape(100, -1) % 1000)
        flags = flags | {"data_path": data, "save": tmp_path / "c", "load": tmp_path / "c"}
    first = assert_as_planned(flags, size)
    if first.config.parallel.pp > 1:
        assert_as_planned(flags, size, size - 1)


VARIANTS = {
    "zero-2": {"zero_stage": 2},
    "zero-3": {"zero_stage": 3},
    "hybrid": {"zero_stage": 3, "zero_shard_size": 2},
    "selective": {"recompute_granularity": "selective"},
    "full": {"recompute_granularity": "full"},
    "eager": {"compile": False},
    "fp32": {"bf16": False, "num_layers": 8, "compile": False},
    "fp8": FP8,
    "fp8-zero-3": FP8 | {"zero_stage": 3},
    "muon": MUON | {"seq_length": 512},
    "tp-overlap": {"tensor_model_parallel_size": 8, "tp_comm_overlap": True},
    "te-fp8": TE | FP8,
    "te-fp8-zero-3": TE | FP8 | {"zero_stage": 3},
    "te-fp8-zero-2-selective": TE | FP8 | {"zero_stage": 2, "recompute_granularity": "selective"},
    "te-eager": TE | {"compile": False},
    "te-selective": TE | {"recompute_granularity": "selective"},
    "te-full": TE | {"recompute_granularity": "full"},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_llama3_8b_with_other_flags(name):
    flags, size = EXAMPLES["llama3-8b"]
    assert_as_planned(flags | BY_TP | VARIANTS[name], size)


@pytest.mark.parametrize(
    "more", [{}, TE, TE | {"zero_stage": 3, "expert_model_parallel_size": 1}], ids=["ours", "te", "te-zero-3"]
)
def test_experts_in_fp8(more):
    flags, size = EXAMPLES["olmoe-1b-7b"]
    assert_as_planned(flags | FP8 | more, size)


def test_offload_pins_what_the_planner_counts_and_updates_the_pinned_weights():
    def masters_are_the_weights(run):
        weights = {weight.to_local().data_ptr() for weight in run.trainer.stages[0].parameters()}
        return all(s.master.is_pinned() and s.master.data_ptr() in weights for s in run.trainer.weights.shards)

    flags = example("gpt2-124m", 50_257, cpu_offload=True, compile=False, global_batch_size=64)
    rank = rehearse_alone(flags, 0, 1, look=masters_are_the_weights)
    (stage,) = stages_of(rank.config)
    assert rank.seen
    assert memory.pinned_bytes(rank.config, stage) == pytest.approx(rank.pinned_bytes, rel=0.02)
    assert memory.estimate(rank.config, stage, hardware.H100).total == pytest.approx(rank.peak_bytes[-1], rel=0.05)


def test_an_async_save_pins_one_block_of_just_its_size(tmp_path):
    (rank,) = rehearse(GPT | BF16 | {"save": tmp_path, "async_save": True, "save_interval": 2})
    ((_, size),) = rank.trace.before("step").calls("pin")
    assert int(size) == pytest.approx(memory.fullest(rank.config, hardware.H100).host, rel=0.001)
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000002", "iter_0000003"]
