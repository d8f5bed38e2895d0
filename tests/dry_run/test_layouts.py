"""All ranks of a job train and evaluate, and the replay of their traces ends."""

import os
from datetime import timedelta

import pytest
import torch

from tests.covers import pairwise
from tests.dry_run.checks import assert_sound
from tests.dry_run.models import BF16, COMPILED, EXPERTS, FP8, GPT, LATENT, LLAMA, MUON, OLMO, TE
from tests.dry_run.rehearsal import rehearse
from tests.harness import DOCUMENTS, DROPOUT, EP_OVERLAP, MEGATRON, OVERLAPS, layout

# tests/emulated has those with fewer ranks, and checks their values too.
LAYOUTS = {
    "tp2dp2": layout(tp=2, dp=2),
    "pp4vpp2": layout(pp=4, vpp=2),
    "3d": layout(tp=2, sp=True, pp=2, vpp=2, dp=2),
}
FACTORS = [
    LAYOUTS,
    {f"zero{stage}": {"zero_stage": stage} for stage in range(4)},
    {"fp32": {}, "bf16": BF16, "fp16": {"fp16": True}},
    {"ours": {}, "megatron": MEGATRON, "te": TE},
    {"gpt": GPT | DROPOUT, "llama": LLAMA},
    {"": {}, "overlaps": OVERLAPS},
    {"": {}, "selective": {"recompute_granularity": "selective"}, "full": {"recompute_granularity": "full"}},
]


@pytest.mark.parametrize("flags", pairwise(FACTORS))
def test_each_pair_of_choices(flags):
    assert_sound(rehearse(flags))


OTHERS = {
    "tp2-pp4-vpp2-dp2": LLAMA | layout(tp=2, sp=True, pp=4, vpp=2, dp=2, zero=1, **OVERLAPS),
    "odd-ring": GPT | layout(pp=3, vpp=2, num_layers=6, global_batch_size=12),
    "uneven-stages": GPT | layout(pp=3, decoder_first_pipeline_num_layers=2),
    "fewer-groups-than-ranks": LLAMA | layout(tp=4, sp=True, qk_layernorm=True),
    "offload": GPT | layout(tp=2, sp=True, pp=2, dp=2, zero=3, cpu_offload=True),
    "bf16-moments": GPT | layout(dp=2, zero=1, use_precision_aware_optimizer=True, exp_avg_dtype="bf16"),
    "deterministic": LLAMA | DROPOUT | layout(tp=2, deterministic_mode=True),
    "olmo": OLMO | layout(tp=2, sp=True, pp=2, dp=2, zero=3),
    "parallel-residual": GPT | layout(tp=2, parallel_residual=True, activation="squared-relu"),
    "documents": LLAMA | DOCUMENTS | layout(pp=2),
    "a-replica-of-the-128k-example": LLAMA
    | {"num_attention_heads": 32, "num_query_groups": 8, "kv_channels": 16, "num_layers": 2}
    | layout(tp=4, sp=True, cp=8, zero=1, global_batch_size=2, micro_batch_size=1, **OVERLAPS),
    "context-gathered": EXPERTS | layout(cp=2, pp=2, vpp=2, ep=2, zero=3, cp_comm_type="allgather", eval_iters=0),
    "tp-overlap": GPT | layout(tp=4, sp=True, pp=2, vpp=2, tp_comm_overlap=True, zero=1, **OVERLAPS),
    "fp8-overlap-zero-3": LLAMA | FP8 | layout(tp=2, sp=True, dp=2, tp_comm_overlap=True, zero=3),
    "muon": EXPERTS | MUON | layout(tp=2, sp=True, pp=2, dp=2, ep=2, zero=1, **OVERLAPS),
    "muon-hybrid-offload": GPT | MUON | layout(dp=4, zero=3, zero_shard_size=2, cpu_offload=True),
    "te-fp8-muon": LLAMA | TE | FP8 | MUON | layout(tp=2, sp=True, dp=2),
    "experts-on-16-ranks": EXPERTS | EP_OVERLAP | layout(tp=2, sp=True, pp=2, vpp=2, dp=4, ep=4, zero=1, **OVERLAPS),
    # Its head takes a gradient in the forward pass, while the first chunk's backward pass still has experts to go.
    "experts-paired-z-loss": EXPERTS
    | EP_OVERLAP
    | layout(pp=2, vpp=2, dp=2, ep=2, z_loss_coeff=1e-3, moe_layer_freq="[1]*7+[0]", eval_iters=0),
    "experts-zero-3": EXPERTS | LATENT | layout(pp=2, dp=4, ep=2, zero=3, recompute_granularity="full"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_layouts(name):
    assert_sound(rehearse(OTHERS[name] | BF16))


@pytest.mark.parametrize("kind", [{}, TE], ids=["ours", "te"])
def test_mxfp8_runs_on_blackwell_with_experts(kind):
    flags = EXPERTS | kind | FP8 | {"fp8_recipe": "mxfp8", "moe_shared_expert_intermediate_size": 32}
    assert_sound(rehearse(flags, lambda: os.environ.update(NULL_DEVICE_CARD="b200-180gb")))


@pytest.mark.parametrize(("pp", "vpp", "batched"), [(4, 2, True), (4, 1, True), (2, 1, True), (2, 2, False)])
def test_without_overlap_sends_are_batched_unless_two_stages_interleave(pp, vpp, batched):
    ranks = rehearse(LLAMA | BF16 | layout(pp=pp, vpp=vpp, no_overlap_p2p_communication=True))
    assert_sound(ranks)
    step = ranks[1].steps[-1]
    assert (len(step.calls("nccl")) > len(step.calls("nccl-launch"))) == batched


def test_later_stages_gather_their_weights_while_they_wait_for_their_first_input():
    """If each began only then, the stages' gathers would follow one another."""
    ranks = rehearse(GPT | BF16 | layout(pp=2, dp=2, zero=1, **OVERLAPS))
    assert_sound(ranks)
    kinds = [kind for _, _, _, kind, *_ in ranks[-1].steps[-1].calls("nccl")]
    assert "all-gather" in kinds[: kinds.index("receive")] and "all-gather" not in kinds[kinds.index("receive") :]


@pytest.mark.parametrize("kind", [{}, TE], ids=["ours", "te"])
def test_no_stage_compiles_or_connects_once_the_schedule_has_begun(kind):
    def compiled(trace):
        return {name for name in trace.kernels if name.startswith("triton")}

    ranks = rehearse(LLAMA | BF16 | COMPILED | kind | layout(pp=3, vpp=2, num_layers=6, global_batch_size=12))
    assert_sound(ranks)
    for rank in ranks:
        for phase in (rank.steps[0], rank.trace.sections("evaluation")[0]):
            (schedule,) = phase.sections("schedule")
            assert set() < compiled(schedule) <= compiled(phase.before("schedule"))
            assert schedule.calls("communicator") == []


@pytest.mark.parametrize("parallel", [layout(dp=4), layout(pp=2, vpp=2, dp=4)], ids=["dp4", "pp2-vpp2-dp4"])
def test_hybrid_zero_all_reduces_once_in_a_step_and_its_groups_have_our_timeout(parallel):
    def timeouts(run):
        groups = next(run.trainer.stages[0].blocks.parameters()).device_mesh.get_all_groups()
        return {group._get_backend(torch.device("cuda")).options._timeout for group in groups}

    flags = LLAMA | BF16 | parallel | {"zero_stage": 3, "zero_shard_size": 2, "distributed_timeout_minutes": 44}
    ranks = rehearse(flags | {"global_batch_size": 32}, look=timeouts)
    assert_sound(ranks)
    for rank in ranks:
        scattered, reduced = (sum(rank.steps[-1].collectives(kind)) for kind in ("reduce-scatter", "all-reduce"))
        assert reduced == pytest.approx(scattered / rank.config.microbatches, rel=0.001)
        assert rank.seen == {timedelta(minutes=45)}
