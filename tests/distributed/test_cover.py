"""One seed, one run. Every two choices meet in some run, which equals one process and costs what the planner says.

A new feature joins as a value of a factor. If it needs a particular layout, it gets one line in `OTHERS`.
"""

import math
from statistics import mean

import pytest

from megatron_ext.planner import hardware, memory
from megatron_ext.planner.stages import stages_of
from tests import harness
from tests.covers import pairwise
from tests.distributed.comparison import assert_equals_one_process
from tests.distributed.traffic import least_bytes
from tests.harness import (
    BF16_MOMENTS,
    CLAMPED,
    CLIPPED,
    DOCUMENTS,
    EP_OVERLAP,
    EXPERTS,
    FULL,
    HYBRID,
    LATENT,
    MAMBA,
    MEGATRON,
    MUON,
    MUP,
    OVERLAPS,
    ROOT,
    SELECTIVE,
    SINKS,
    UNTIED,
    layout,
    with_rule_plugin,
)

# The planner leaves out what a token keeps as single numbers, so the widths must not be tiny.
SIZE = {"hidden_size": 144, "num_attention_heads": 4, "seq_length": 24, "init_method_std": 0.06, "lr": 3e-4}
# With an odd microbatch, sequence parallelism cuts through a sample.
SIZE |= {"micro_batch_size": 3, "global_batch_size": 6}
GPT = harness.GPT | SIZE
LLAMA = harness.LLAMA | SIZE | {"kv_channels": 40, "num_query_groups": 2, "ffn_hidden_size": 204}
DEEPSEEK = LLAMA | EXPERTS | LATENT | {"qk_head_dim": 24, "qk_pos_emb_head_dim": 12, "v_head_dim": 28}
DEEPSEEK |= {"q_lora_rank": 40, "kv_lora_rank": 28, "moe_ffn_hidden_size": 40}
# A pattern with a period of three is cut by the boundary of every pipeline of four layers.
WINDOWS = {"window_size": "4,0", "window_attn_skip_freq": 3}
YARN = {"rope_type": "yarn", "rotary_scaling_factor": 4, "yarn_original_max_position_embeddings": 16}
OLMO = LLAMA | UNTIED | YARN | {"norm_placement": "post", "qk_layernorm_across_heads": True}

MODELS = {
    "gpt": GPT | {"qk_layernorm": True, "apply_layernorm_1p": True, "decoupled_lr": 1e-3},
    "llama": LLAMA | UNTIED | {"add_qkv_bias": True, "no_rope_freq": 3, "z_loss_coeff": 0.05},
    # It has fewer groups than any TP has ranks.
    "gemma": LLAMA
    | WINDOWS
    | {"num_query_groups": 1, "qk_layernorm": True, "norm_placement": "sandwich", "swiglu": None, "activation": "geglu"}
    | {"window_rotary_base": 100, "embedding_scale": 3, "softmax_scale": 0.2},
    "hybrid": OLMO | EXPERTS | HYBRID | {"linear_norm_placement": "pre", "mtp_num_layers": 2, "z_loss_coeff": 0.05},
    "plugin": GPT
    | {"plugin": ROOT / "examples/plugin.py", "activation": "mish-glu", "ffn_hidden_size": 204}
    | {"parallel_residual": True, "position_embedding_type": "rope", "rotary_percent": 0.5},
    # Its experts have biases, and a width that the grouped matmul must pad. TP × CP does not divide its groups.
    "mamba": GPT
    | MAMBA
    | SINKS
    | CLAMPED
    | CLIPPED
    | {"hybrid_layer_pattern": "ME*M/*E", "num_experts": 4, "moe_aux_loss_coeff": 0.1, "moe_ffn_hidden_size": 77}
    | {"moe_router_bias": True},
    "deepseek": DEEPSEEK | CLIPPED,
}
TP2 = {"tensor_model_parallel_size": 2}
SP = TP2 | {"sequence_parallel": True}
PP2, CP2 = {"pipeline_model_parallel_size": 2}, {"context_parallel_size": 2}
EP2 = {"expert_model_parallel_size": 2}
FACTORS = [
    MODELS,
    {"": {}, "tp2": TP2, "tp2sp": SP, "tp2overlap": SP | {"tp_comm_overlap": True}},
    {"": {}, "pp2": PP2, "pp2vpp2": PP2 | {"num_virtual_stages_per_pipeline_rank": 2}},
    {"": {}, "cp2a2a": CP2 | {"cp_comm_type": "a2a"}, "cp2allgather": CP2 | {"cp_comm_type": "allgather"}},
    {"": {"dp": 1}, "dp2": {"dp": 2}},
    {"": {}, "ep2": EP2, "ep2overlap": EP2 | EP_OVERLAP},
    {f"zero{stage}": {"zero_stage": stage} for stage in range(4)},
    {"": {}, "overlaps": OVERLAPS | {"ddp_bucket_size": 100_000}, "offload": {"cpu_offload": True}},
    {"": {}, "selective": SELECTIVE, "full": FULL},
    {"": {}, "documents": DOCUMENTS, "sft": {"sft": True}},
    {"": {}, "muon": MUON, "rule": {"optimizer": "factored"}},
    {"": {}, "megatron": MEGATRON},
    {"": {}, "mup": MUP | {"mup_base_hidden_size": 96}},
]


def sizes_of(flags):
    """TP, PP, and the ranks that hold the same weights."""
    tp, pp, cp = (flags.get(name, 1) for name in (*TP2, *PP2, *CP2))
    return tp, pp, cp * flags["dp"]


def is_allowed(flags):
    """On 2 or 4 ranks. A choice that would have nothing to act on is left out, so that it cannot count as met."""
    (tp, pp, copies), zero = sizes_of(flags), flags["zero_stage"]
    if tp * pp * copies not in (2, 4) or (copies == 1 and (zero or "overlap_grad_reduce" in flags)):
        return False
    if "expert_model_parallel_size" in flags and ("num_experts" not in flags or tp * copies == 1):
        return False
    is_plain_pipeline = pp > 1 and "num_virtual_stages_per_pipeline_rank" not in flags
    if flags.keys() & EP_OVERLAP and (zero > 1 or is_plain_pipeline):
        return False
    if "transformer_impl" in flags and "tp_comm_overlap" in flags:
        return False
    if "num_experts" in flags and tp > 1 and "sequence_parallel" not in flags:
        return False
    return "overlap_grad_reduce" not in flags if zero > 1 else "cpu_offload" not in flags


def check(flags):
    """Each data-parallel rank gets the samples of `SIZE`."""
    dp = flags["nproc"] // math.prod(flags.get(name, 1) for name in (*TP2, *PP2, *CP2))
    measured = assert_equals_one_process(flags | {"global_batch_size": dp * SIZE["global_batch_size"]})
    config, ranks = measured.config, measured.ranks
    assert min(measured.run.values("grad_norm")) > flags["clip_grad"], "clipping must act"
    planned = [memory.estimate(config, stage, hardware.machine_of(None, 1)) for stage in stages_of(config)]
    state, held = max(one.state for one in planned), measured.run.values("state_bytes")[0]
    # The planner's figure is for even routing, so it is held to the mean over a stage's ranks.
    saved = max(mean(rank.saved_bytes for rank in ranks if rank.stage == stage) for stage in range(config.parallel.pp))
    activations = max(one.activations for one in planned)
    destinations = mean([count for rank in ranks for count in rank.destinations] or [0])
    least, recomputed = least_bytes(config, measured.run.values("batch_size")[1], destinations)
    sent = sum(rank.sent_bytes for rank in ranks)
    print(f"state {state / held - 1:+.2%}, activations {activations / saved - 1:+.2%}")
    assert state == pytest.approx(held, rel=0.02)
    assert activations == pytest.approx(saved, rel=0.07)
    assert 0.99 * least <= sent <= 1.01 * (least + recomputed)


# The cases come in the order of how many new pairs they meet.
@pytest.mark.mostly_slow(quick=12)
@pytest.mark.parametrize("flags", pairwise(FACTORS, is_allowed))
def test_each_pair_of_choices(flags):
    (tp, pp, copies), flags = sizes_of(flags), with_rule_plugin(flags)
    check({name: value for name, value in flags.items() if name != "dp"} | {"nproc": tp * pp * copies})


SIX_HEADS, SIX_LAYERS = {"num_attention_heads": 6}, {"num_layers": 6, "micro_batch_size": 2}
SHORT_ENDS = {"decoder_first_pipeline_num_layers": 1, "decoder_last_pipeline_num_layers": 1}
ENDS_AS_LAYERS = {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True}
IN_TURN = {"no_overlap_p2p_communication": True}
OTHERS = {
    "dp3-zero1-muon": LLAMA | SIX_HEADS | MUON | layout(dp=3, zero=1, overlap_param_gather=True),
    "dp2-zero3-groups-recomputed": LLAMA | UNTIED | FULL | layout(dp=2, zero=3, recompute_num_layers=3),
    "dp2-ramp": GPT | layout(dp=2, rampup_batch_size=(6, 6, 6)),
    "hybrid-zero3-ep2": DEEPSEEK | layout(dp=4, ep=2, zero=3, zero_shard_size=2),
    "tp3-overlap": GPT | SIX_HEADS | layout(tp=3, sp=True, tp_comm_overlap=True),
    # Its middle stage has no other reason to read the data.
    "pp3-uneven-documents": LLAMA | DOCUMENTS | SHORT_ENDS | layout(pp=3),
    "bf16": LLAMA | layout(tp=2, sp=True, dp=2, zero=1, bf16=True),
}
# The slow tier has the rarer ones, and those that need many ranks or a compiler.
SLOW = {
    "microbatch-1": DEEPSEEK | layout(micro_batch_size=1),
    "dp2-block-recomputed": LLAMA | FULL | layout(dp=2, zero=1, recompute_method="block", recompute_num_layers=3),
    "dp3-ep3-zero3": DEEPSEEK | SIX_HEADS | layout(dp=3, ep=3, zero=3),
    "hybrid-zero2-muon": LLAMA | MUON | layout(dp=2, cp=2, zero=2, zero_shard_size=2),
    "hybrid-offload-of-one": GPT | layout(tp=2, dp=2, zero=3, zero_shard_size=1, cpu_offload=True),
    # After an evaluation, the replicas must sum their gradients again.
    "hybrid-pp2-vpp2": GPT | layout(pp=2, vpp=2, dp=4, zero=3, zero_shard_size=2, eval_interval=1),
    "tp2-only-padding-on-one": GPT | layout(tp=2, make_vocab_size_divisible_by=256),
    "tp2-layernorm-across-heads": GPT | WINDOWS | DOCUMENTS | layout(tp=2, qk_layernorm_across_heads=True),
    "tp4-two-groups-muon": OLMO | MUON | layout(tp=4, sp=True, tp_comm_overlap=True),
    "tp2-hybrid-of-one-group": LLAMA | HYBRID | SINKS | CLIPPED | layout(tp=2, num_query_groups=1, mtp_num_layers=1),
    "cp3-keys-repeated": LLAMA | SIX_HEADS | layout(cp=3, zero=1),
    "cp4-allgather": LLAMA | DOCUMENTS | layout(cp=4, cp_comm_type="allgather"),
    "cp2-tp2-ep4-fixed-routes": DEEPSEEK | layout(tp=2, sp=True, cp=2, ep=4, moe_router_force_load_balancing=True),
    "pp3-vpp2": GPT | SIX_LAYERS | layout(pp=3, vpp=2),
    "pp3-vpp2-in-turn": GPT | SIX_LAYERS | IN_TURN | layout(pp=3, vpp=2),
    "pp2-vpp2-uneven-in-turn": GPT | IN_TURN | layout(pp=2, vpp=2, num_layers=6, decoder_last_pipeline_num_layers=2),
    "pp2-vpp3-chunks-without-layers": GPT | ENDS_AS_LAYERS | layout(pp=2, vpp=3, dp=2, zero=3),
    "bf16-gradients": LLAMA | layout(pp=2, dp=2, bf16=True, grad_reduce_in_bf16=True),
    "bf16-zero2-moments": GPT | BF16_MOMENTS | layout(dp=2, zero=2, bf16=True, adam_beta2=0.95),
    "fp16-zero3": LLAMA | layout(pp=2, dp=2, zero=3, fp16=True, initial_loss_scale=1024),
    "tp2-pp2-vpp2-dp2-ep4": DEEPSEEK | EP_OVERLAP | layout(tp=2, sp=True, pp=2, vpp=2, dp=2, ep=4, zero=1, **OVERLAPS),
    "tp2-pp2-vpp2-cp2-zero3": MODELS["gemma"] | DOCUMENTS | MUON | layout(tp=2, sp=True, pp=2, vpp=2, cp=2, zero=3),
    "compiled-gpt": GPT | layout(tp=2, sp=True, tp_comm_overlap=True, compile=True, eval_iters=0),
    "compiled-llama": LLAMA | layout(dp=2, zero=1, compile=True, z_loss_coeff=0.05, eval_iters=0, **OVERLAPS),
}


@pytest.mark.parametrize("name", [*OTHERS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_others(name):
    check((OTHERS | SLOW)[name])
