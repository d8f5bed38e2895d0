"""Experts: against megatron-core, through resumes, and when their load is uneven."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import build_module

from benchmarks.stock import make_global_groups
from megatron_ext.architecture import architecture_of
from megatron_ext.checkpoint import manifest
from megatron_ext.config.resolve import resolve
from megatron_ext.faults.collapse import PATIENCE
from megatron_ext.mcore import cpu_shim
from megatron_ext.nn import alone
from megatron_ext.nn.feed_forward import router
from megatron_ext.nn.feed_forward.balance import Balance
from tests.distributed.test_planted_faults import experts_summed_among_all_ranks
from tests.harness import (
    DROPOUT,
    EXPERTS,
    LATENT,
    LLAMA,
    argv_of,
    assert_same_run,
    batches,
    command,
    layout,
    on_ranks,
    one_process,
    refusal,
    step,
    train,
)

MOE = LLAMA | EXPERTS | {"train_iters": 6, "micro_batch_size": 6}
SOFTMAX = {"num_experts": 4, "moe_aux_loss_coeff": 0.1, "train_iters": 6}


def test_one_run_passes_through_three_layouts(tmp_path):
    flags = MOE | {"save": tmp_path, "load": tmp_path, "exit_interval": 2, "metrics_file": tmp_path / "m.jsonl"}
    for parallel in (
        layout(dp=3, ep=3, zero=1, micro_batch_size=4, async_save=True),
        layout(tp=2, sp=True, pp=2, ep=2, micro_batch_size=6),
        layout(dp=4, ep=2, zero=3, zero_shard_size=2, micro_batch_size=3),
    ):
        run = train(flags | parallel)
    assert_same_run(run, one_process(MOE))
    assert manifest.read(tmp_path / "iter_0000006").flags["expert_model_parallel_size"] == 2


@pytest.mark.slow
def test_with_dropout_and_bf16_a_resume_repeats_the_run(tmp_path):
    flags = MOE | DROPOUT | layout(dp=2, ep=2, zero=1, bf16=True, micro_batch_size=3, recompute_granularity="full")
    stopping = flags | {"save": tmp_path, "load": tmp_path, "exit_interval": 3, "metrics_file": tmp_path / "m.jsonl"}
    train(stopping)
    assert_same_run(train(stopping), train(flags), 0, 0)


def favour_the_first_experts():
    real = Balance.start

    def start(balance, scale):
        balance.bias[:, :3] = 10
        real(balance, scale)

    Balance.start = start


@pytest.mark.slow
@pytest.mark.parametrize("zero", [1, 3])
def test_a_rank_that_gets_no_token_keeps_up_and_the_collapse_is_told(zero):
    flags = MOE | {"train_iters": PATIENCE + 1 if zero == 1 else 3, "micro_batch_size": 6, "lr": 1e-4}
    run = train(flags | layout(dp=2, ep=2, zero=zero), before=favour_the_first_experts)
    assert_same_run(run, train(flags, before=favour_the_first_experts))
    assert set(run.values("idle_experts")) == {3 * 9}
    assert set(run.values("fullest_expert")) == {12 / 3}
    assert all(map(math.isfinite, run.values("grad_norm")))
    assert run.output.count("a router is collapsing: one expert gets 100%") == (zero == 1)


def test_the_bias_moves_with_an_update_and_with_nothing_else():
    def watch(job, trainer):
        (rows,) = batches(job, trainer, 1)
        trainer.score(rows)
        trainer.compute_gradients(rows, 12, 1)
        balance = trainer.model.states[-1]
        before = balance.bias.clone()
        counts = step(trainer, rows).totals.on_device(router.COUNTS)
        return before, balance.bias, balance.load, counts

    ((before, bias, load, counts),) = on_ranks(MOE | {"bf16": True}, watch)
    assert not before.any()
    assert counts.sum(1).tolist() == [12 * 12 * 3] * 3
    torch.testing.assert_close(bias, 1e-2 * (36 - counts).sign().float())
    torch.testing.assert_close(load, (counts / 36).float())


ROUTERS = {
    "softmax": {"moe_router_topk": 2},
    "pre-softmax": {"moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 2.0},
    "softmax-groups": {"moe_router_topk": 4, "moe_router_num_groups": 3, "moe_router_group_topk": 2},
    "sigmoid": {name: value for name, value in EXPERTS.items() if name.startswith(("moe_router_", "moe_shared"))},
}


def their_layer(flags, ours, bias):
    moe_utils.te_general_gemm = None
    cpu_shim.redirect(moe_utils)
    settings = {"num_layers": 1, "hidden_size": 48, "num_attention_heads": 4, "num_moe_experts": 12}
    settings |= {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
    settings |= {"use_cpu_initialization": True, "moe_router_dtype": "fp32", "perform_initialization": False}
    spec = get_moe_module_spec(use_te=False, num_experts=12, moe_grouped_gemm=False)
    layer = build_module(spec, config=TransformerConfig(**settings | flags))
    layer.set_layer_number(1)
    pairs = {"router.weight": lambda of: of(ours.router.weight)}
    for name in ("linear_fc1", "linear_fc2"):
        stacked = getattr(ours.experts, name).weight
        for n in range(12):
            pairs[f"experts.local_experts.{n}.{name}.weight"] = lambda of, w=stacked, n=n: of(w).chunk(12)[n]
        if ours.has_shared:
            shared = getattr(ours.shared_experts, name).weight
            pairs[f"shared_experts.{name}.weight"] = lambda of, w=shared: of(w)
    pairs["shared_experts.gate_weight"] = lambda of: of(ours.shared_gate)
    for name, parameter in layer.named_parameters():
        parameter.data = pairs[name](torch.detach).clone()
    if layer.router.expert_bias is not None:
        layer.router.expert_bias.copy_(bias)
    return layer, pairs


@pytest.mark.parametrize("name", ROUTERS)
def test_the_layer_and_its_losses_equal_megatron_cores(name):
    """On one sample, where its balance loss is ours. It takes the mean over the tokens where we take the sum."""
    flags = ROUTERS[name] | {"moe_router_load_balancing_type": "seq_aux_loss", "moe_ffn_hidden_size": 20}
    flags |= {"moe_aux_loss_coeff": 3.0, "moe_z_loss_coeff": 0.5}

    def both(job, trainer):
        torch.manual_seed(0)
        ours, bias = trainer.stages[0].blocks["0"].mlp, torch.randn(12) * 0.1
        make_global_groups(job.config)
        theirs, pairs = their_layer(flags, ours, bias)
        context = alone.context(trainer.stages[0].architecture.blocks[0], trainer.model.backend, np.zeros((1, 12)))
        inputs = [(hidden := torch.randn(12, 1, 48)).requires_grad_(), hidden.detach().requires_grad_()]
        ours.routing.state, slope = (
            router.RouterState(bias, torch.zeros(12), torch.tensor(1 / 12), None),
            torch.randn(12, 1, 48),
        )
        outputs = ours(inputs[0], context), theirs(inputs[1])[0]
        for output in outputs:
            output.backward(slope)
        gradients = {n: pairs[n](lambda w: w.main_grad) for n, _ in theirs.named_parameters()}
        expected = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in theirs.named_parameters()}
        return [(o.detach(), x.grad, g) for o, x, g in zip(outputs, inputs, (gradients, expected), strict=True)]

    ((ours, theirs),) = on_ranks(LLAMA | flags | {"num_experts": 12, "micro_batch_size": 1}, both)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_the_global_loss_weighs_the_scores_by_the_last_updates_load():
    def slopes(job, trainer):
        routing, hidden = trainer.stages[0].blocks["0"].mlp.routing, torch.randn(36, 48)
        matrix, load = torch.randn(4, 48, requires_grad=True), torch.tensor([2.5, 1.0, 0.5, 0.0])
        routing.state = router.RouterState(torch.zeros(4), load, torch.tensor(1.0), None)
        routes = routing.route(hidden, SimpleNamespace(weight=matrix), True)
        plain = ((hidden @ matrix.T).softmax(1) @ load).sum()
        ours, expected = torch.autograd.grad(0 * routes.weights.sum(), matrix), torch.autograd.grad(0.1 * plain, matrix)
        return (routes.sums["global_balance_loss"].detach(), ours), (plain.detach(), expected)

    (pair,) = on_ranks(LLAMA | SOFTMAX | {"moe_router_load_balancing_type": "global_aux_loss"}, slopes)
    torch.testing.assert_close(*pair)


@pytest.mark.slow
def test_compiled_under_ep_a_block_is_one_graph_whatever_the_counts():
    def graphs(job, trainer):
        measures = [step(trainer, rows, n) for n, rows in enumerate(batches(job, trainer, 3), 1)]
        counters = torch._dynamo.utils.counters
        return (
            [(m.loss, m.grad_norm) for m in measures],
            counters["stats"]["unique_graphs"],
            len(counters["graph_break"]),
        )

    def without_inductor():
        compile_with = torch.compile
        torch.compile = lambda function, **options: compile_with(function, backend="aot_eager", **options)

    flags = MOE | {"moe_layer_freq": None} | layout(tp=2, sp=True, dp=2, ep=2, zero=3, micro_batch_size=3)
    (compiled, count, breaks), *_ = on_ranks(flags | {"compile": True}, graphs, without_inductor)
    assert (count, breaks) == (3, 0)  # the loss has two
    torch.testing.assert_close(compiled, on_ranks(flags, graphs)[0][0], rtol=1e-5, atol=0)


def test_the_user_is_told_both_sizes_and_mfu_counts_the_active_one():
    architecture = architecture_of(resolve(MOE, vocab=203))
    idle = 3 * (12 - 3) * 3 * 48 * 20
    assert (
        f"{architecture.parameters:,} parameters ({architecture.parameters - idle:,} active)" in one_process(MOE).output
    )
    wider = architecture_of(resolve(MOE | {"num_experts": 24}, vocab=203))
    assert wider.flops_per_token - architecture.flops_per_token == 6 * 3 * 12 * 48  # the routers alone


def swap_one_choice_with_the_first_seed():
    """On a layout, one token of the first seed takes another expert, as if the two had tied."""
    real = router.Routing.__init__

    def init(routing, part, config, groups):
        real(routing, part, config, groups)
        router.NEAR_TIE, choose = 0.01, routing._choose
        if config.model.seed == 1234 and config.world_size > 1:
            routing._choose = lambda scores: choose(torch.cat([-scores[:1], scores[1:]]))

    router.Routing.__init__ = init


@pytest.mark.slow
def test_verify_tells_a_near_tie_from_a_fault():
    argv = ["verify", *argv_of(MOE | layout(dp=2, ep=2))]
    assert "no fault of the layout" in command(*argv, before=swap_one_choice_with_the_first_seed)
    assert "no fault" not in command(*argv, before=experts_summed_among_all_ranks, status=1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"moe_router_topk": 13}, "--moe-router-topk 13 exceeds --num-experts 12"),
        ({"moe_router_score_function": "softmax"}, "needs --moe-router-score-function sigmoid"),
        ({"moe_router_num_groups": 5}, "not divisible by --moe-router-num-groups 5"),
        ({"moe_router_num_groups": 12}, "leaves 2 experts"),
        ({"moe_aux_loss_coeff": 0.1}, "one --moe-aux-loss-coeff for each"),
        ({"moe_layer_freq": "[1,0]"}, "--moe-layer-freq lists 2 layers"),
        (layout(tp=2), "give --sequence-parallel"),
        (layout(dp=3, ep=2, micro_batch_size=2), "does not divide a stage's 3 ranks"),
        (layout(dp=5, ep=5, global_batch_size=30), "--num-experts 12 is not divisible by"),
        (layout(dp=2, ep=2, num_experts=None), "needs --num-experts"),
        (LATENT | {"qk_pos_emb_head_dim": 3}, "is odd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(change, words):
    assert words in refusal(MOE | change)


def test_forced_routes_stay_even_and_fixed_while_the_routers_learn():
    flags = LLAMA | SOFTMAX | {"seq_length": 256, "micro_batch_size": 1, "global_batch_size": 1, "lr": 0.1}
    run = train(flags | {"moe_router_force_load_balancing": True})
    assert "the model is of no use" in run.output
    (fullest,) = set(run.values("fullest_expert"))
    assert fullest < 1.2 < max(train(flags).values("fullest_expert"))
