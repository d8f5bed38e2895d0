"""The linear layer in FP8."""

import pytest
import torch

from megatron_ext.backends.local.linear import LinearForm, linear
from tests.harness import EXPERTS, GPT, LATENT, LLAMA, layout, one_process, refusal, train

OVERLAP = {"sequence_parallel": True, "tp_comm_overlap": True}
SHORT = {"train_iters": 3, "micro_batch_size": 6}
FP8 = {"bf16": True, "fp8_format": "hybrid"}


def to_grid(x, mantissa_bits, least_exponent, largest):
    """Scaled so that the largest magnitude is `largest`, rounded to the nearest even, and scaled back."""
    scale = x.abs().max() / largest
    step = 2.0 ** ((x / scale).abs().log2().floor().clamp(min=least_exponent) - mantissa_bits)
    return (x / scale / step).round() * step * scale


E4M3, E5M2 = (3, -6, 448), (2, -14, 57344)


@pytest.mark.parametrize(("name", "of_gradients"), [("e4m3", E4M3), ("hybrid", E5M2)])
def test_fp8_rounds_both_sides_of_all_three_matmuls(name, of_gradients):
    random = torch.Generator().manual_seed(0)
    x, weight, grad = (torch.randn(shape, generator=random) for shape in ((32, 48), (80, 48), (32, 80)))
    output = linear(x.requires_grad_(), weight.requires_grad_(), None, LinearForm(1, False, False, fp8=name))
    results = output, *torch.autograd.grad(output, (x, weight), grad)
    x, weight, grad = to_grid(x, *E4M3), to_grid(weight, *E4M3), to_grid(grad, *of_gradients)
    torch.testing.assert_close(results, (x @ weight.T, grad @ weight, grad.T @ x))


def test_fp8_takes_a_matrix_of_zeros():
    output = linear(torch.zeros(16, 16), torch.ones(16, 16), None, LinearForm(1, False, False, fp8="hybrid"))
    assert torch.equal(output, torch.zeros(16, 16))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        (GPT, layout(tp=2, pp=2, zero=1)),
        (LLAMA | EXPERTS | LATENT, layout(tp=2, sp=True, dp=2, ep=2, zero=3, recompute_granularity="full")),
        (LLAMA | {"num_layers": 2}, layout(tp=2) | OVERLAP),
    ],
    ids=["tp-pp", "experts", "overlap"],
)
def test_fp8_on_a_layout_stays_near_fp32_on_one_process(model, parallel):
    model = model | SHORT
    run = train(model | parallel | FP8)
    assert "agree only statistically" in run.output
    for field, tolerance in (("loss", 1e-2), ("grad_norm", 0.1)):
        assert run.values(field) == pytest.approx(one_process(model).values(field), rel=tolerance)
    assert run.values("loss") != pytest.approx(one_process(model).values("loss"), rel=1e-4)


@pytest.mark.slow
def test_fp8_resumes_exactly_and_its_checkpoints_pass_to_bf16_and_back(tmp_path):
    kept = {"save": tmp_path, "load": tmp_path, "metrics_file": tmp_path / "m.jsonl", "exit_interval": 2}
    for flags in (FP8, FP8, {"no_fp8_format": True}, FP8):
        losses = train(GPT | flags | kept).values("loss")
    unbroken = one_process(GPT | FP8).values("loss")
    assert losses[:4] == unbroken[:4]
    assert losses[4] != unbroken[4]
    assert losses == pytest.approx(unbroken[:8], rel=1e-2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"fp8_format": "e4m3"}, "--fp8-format needs --bf16"),
        (FP8 | {"fp8_recipe": "mxfp8"}, "--fp8-recipe mxfp8 needs --transformer-impl transformer_engine"),
        (layout(tp=2, tp_comm_overlap=True), "--tp-comm-overlap needs --sequence-parallel"),
    ],
)
def test_what_they_need_is_said(flags, message):
    assert message in refusal(GPT | flags)
