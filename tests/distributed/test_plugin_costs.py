"""What the planner and the log take a plugin's part to cost."""

import pytest

from megatron_ext.architecture import architecture_of
from megatron_ext.job import prepare
from tests.distributed.test_planning import LLAMA2, measure_and_predict
from tests.harness import LLAMA, ROOT, argv_of, command, layout, on_ranks, train
from tests.unit.test_planner import LLAMA_7B, plan

OWN = {"plugin": ROOT / "tests/plugins/attention.py"}
LONG = LLAMA_7B | {"seq_length": 32_768, "group_query_attention": True, "num_query_groups": 8}
LONG |= {"disable_bias_linear": True, "micro_batch_size": 1, "pipeline_model_parallel_size": 1, "zero_stage": 1}
LONG |= {"recompute_granularity": "none", "tensor_model_parallel_size": 4, "context_parallel_size": 2}


@pytest.mark.parametrize("more", [{}, {"cp_comm_type": "allgather"}, {"window_size": (4095, 0)}], ids=str)
def test_our_attention_written_again_as_a_plugin_gets_our_plan(more):
    ours, theirs = (plan(LONG | more | plugin, 8, "h100")[0] for plugin in ({}, OWN))
    assert theirs["seconds"] == pytest.approx(ours["seconds"])
    assert theirs["memory"] == pytest.approx(ours["memory"], rel=1e-3)


def test_the_log_counts_its_attention():
    ours, theirs = (architecture_of(prepare(argv_of(LLAMA | plugin)).config) for plugin in ({}, OWN))
    assert theirs.flops_per_token == ours.flops_per_token


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [layout(tp=2, sp=True), layout(cp=4, cp_comm_type="allgather")], ids=["sp", "cp"])
def test_it_keeps_what_the_planner_says(parallel):
    _, kept, _, predicted = map(max, zip(*on_ranks(LLAMA2 | OWN | parallel, measure_and_predict), strict=True))
    assert predicted == pytest.approx(kept, rel=0.021)


def test_a_part_that_costs_more_than_its_weights_show_gets_no_plan_until_it_says_so():
    twice = command("plan", *argv_of(LONG | OWN | {"variant": "Twice"}), "--gpus", 8, "--gpu", "h100", status=2)
    assert f"Twice takes {4 * 32_768 * 4096:,} FLOPs" in twice and "give it mixing_flops" in twice
    assert f"Twice keeps {2 * (5 * 4096 + 2 * 1024):,} bytes" in twice and "give it saved_bytes" in twice
    plain, stated = (plan(LONG | OWN | {"variant": name}, 8, "h100", "--all")[0] for name in ("Plain", "Stated"))
    assert stated["tokens_per_s_per_gpu"] < 0.7 * plain["tokens_per_s_per_gpu"]


def test_a_part_that_cannot_be_measured_gets_no_plan_and_still_trains():
    flags = OWN | {"variant": "ReadsValues"}
    refusal = command("plan", *argv_of(LONG | flags), "--gpus", 8, "--gpu", "h100", status=2)
    assert "ReadsValues cannot be measured" in refusal and "give it mixing_flops and saved_bytes" in refusal
    losses = train(LLAMA | flags).values("loss")
    assert losses[-1] < losses[0]
