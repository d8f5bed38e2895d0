"""The planner against real runs, --auto-parallel, and `verify`."""

import os
import random
import shlex

import pytest

from benchmarks.activations import peak_saved_bytes
from megatron_ext.config.parse import parse
from megatron_ext.planner import hardware, memory, report, search
from megatron_ext.planner.stages import stages_of
from tests.distributed.comparison import assert_equals_one_process
from tests.distributed.test_planted_faults import no_sum_of_replicas
from tests.harness import (
    DROPOUT,
    FULL,
    GPT,
    LLAMA,
    ROOT,
    SELECTIVE,
    UNTIED,
    argv_of,
    assert_same_run,
    batches,
    command,
    layout,
    on_ranks,
    one_process,
    step,
    train,
)

SIZE = {"num_layers": 8, "hidden_size": 192, "num_attention_heads": 4, "seq_length": 32, "vocab_size": 2000}
SIZE |= {"micro_batch_size": 2, "global_batch_size": 16}
GPT2, LLAMA2 = GPT | SIZE, LLAMA | SIZE | UNTIED | {"kv_channels": 48, "num_query_groups": 2, "ffn_hidden_size": 512}
BF16 = {"bf16": True}
MEASURED = [
    GPT2 | layout(pp=2, vpp=2, dp=2, zero=1),
    GPT2,
    GPT2 | BF16 | DROPOUT,
    GPT2 | DROPOUT | SELECTIVE,
    GPT2 | layout(tp=2),
    GPT2 | layout(tp=2, sp=True, dp=2, zero=1) | BF16,
    GPT2 | layout(pp=4),
    GPT2 | layout(pp=2, vpp=4) | FULL,
    GPT2 | layout(dp=4, zero=2),
    GPT2 | layout(dp=4, zero=3) | BF16,
    GPT2 | layout(dp=2, zero=3, micro_batch_size=8),
    GPT2 | layout(pp=2, dp=2, zero=3) | FULL | {"recompute_num_layers": 2},
    LLAMA2,
    LLAMA2 | BF16 | {"grad_reduce_in_bf16": True},
    LLAMA2 | {"qk_layernorm": True},
    LLAMA2 | layout(tp=2, sp=True, pp=2, vpp=2) | SELECTIVE,
    LLAMA2 | layout(pp=3, decoder_last_pipeline_num_layers=2),
    LLAMA2 | layout(dp=2, zero=1) | FULL | {"recompute_method": "block", "recompute_num_layers": 3},
    LLAMA2 | layout(dp=2, zero=2, micro_batch_size=8) | BF16,
    LLAMA2 | layout(dp=4, zero=3, zero_shard_size=2),
    LLAMA2 | layout(tp=2, dp=2, zero=3, use_precision_aware_optimizer=True, exp_avg_dtype="bf16"),
    LLAMA2 | layout(pp=2, vpp=2, dp=2, zero=2),
    LLAMA2 | {"norm_placement": "post", "qk_layernorm_across_heads": True},
    LLAMA2 | {"norm_placement": "sandwich", "swiglu": None, "activation": "quick-geglu", "no_rope_freq": 2},
    GPT2 | {"parallel_residual": True, "activation": "squared-relu"},
    LLAMA2 | layout(pp=2, dp=2, zero=1, plugin=ROOT / "examples/plugin.py"),
    LLAMA2 | {"compile": True},
]


def measure_and_predict(job, trainer):
    (rows,) = batches(job, trainer, 1)
    units = [unit for chunk in trainer.stages for unit in chunk.units()]
    activations = peak_saved_bytes(lambda: step(trainer, rows), units)
    estimates = [memory.estimate(job.config, stage, hardware.machine_of(None, 1)) for stage in stages_of(job.config)]
    return trainer.state_bytes, activations, max(e.state for e in estimates), max(e.activations for e in estimates)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("flags", MEASURED)
def test_predicted_memory_is_as_close_as_its_page_says(flags):
    ranks = on_ranks(flags, measure_and_predict)
    state, activations, predicted_state, predicted_activations = map(max, zip(*ranks, strict=True))
    print(f"state {predicted_state / state - 1:+.2%}, activations {predicted_activations / activations - 1:+.2%}")
    assert predicted_state == pytest.approx(state, rel=0.001)
    assert predicted_activations == pytest.approx(activations, rel=0.021)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(6))
def test_an_offered_layout_really_trains(seed):
    model = LLAMA | {"num_layers": 5, "train_iters": 3}
    free = {name: value for name, value in model.items() if name != "micro_batch_size"}
    ranks = [4, 6][seed % 2]
    offered = random.Random(seed).choice(search.ranked(free, 203, ranks, hardware.Machine(hardware.find("h100"))))
    assert_equals_one_process(free | parse(shlex.split(report.flags_of(offered))).values | {"nproc": ranks})


def test_auto_parallel_picks_again_on_other_ranks_and_keeps_the_curve(tmp_path):
    flags = GPT | {"micro_batch_size": None, "auto_parallel": True, "exit_interval": 4}
    flags |= {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": tmp_path / "m.jsonl"}
    for ranks in (2, 4, 3):
        run = train(flags | {"nproc": ranks})
        assert "--auto-parallel chose --tensor-model-parallel-size" in run.output
    assert len({event["layout"] for event in run.events("start")}) == 3
    assert_same_run(run, one_process(GPT))


# Shrunk, each of these has the parts and the axes of another.
ALIKE = () if os.environ.get("EVERY_BACKEND") else ("tiny", "llama3-70b", "qwen3-8b", "mixtral-8x7b")
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.yaml")) if path.stem not in ALIKE]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_verify_passes_for_the_examples(example):
    has_three_axes = example.stem in ("gpt3-175b", "llama3-70b")
    output = command("verify", "--config", example, "--nproc", 8 if has_three_axes else 4)
    assert "ok: this layout equals one process" in output
    assert ("TP 2 (sequence parallel) × PP 2 (VPP 2) × DP 2" in output) == has_three_axes


def test_verify_fails_when_a_gradient_sum_is_broken():
    output = command("verify", *argv_of(GPT | layout(pp=2)), status=1, before=no_sum_of_replicas)
    assert "mismatch in grad_norm and loss and the gradient of embedding.word_embeddings.weight" in output
