"""Muon against `torch.optim.Muon`, its owners, and its resumes."""

from collections import Counter

import pytest
import torch

from megatron_ext import linear
from megatron_ext.config.schema import Optimizer
from megatron_ext.optim import muon
from tests.harness import (
    EXPERTS,
    LLAMA,
    MUON,
    assemble,
    assert_same_run,
    batches,
    command,
    layout,
    on_ranks,
    one_process,
    pieces_of,
    refusal,
    step,
    train,
)


def separate_matrices(whole):
    """Views of each matrix of LLAMA | EXPERTS that Muon should treat as one, in whole tensors by checkpoint name."""
    for key, tensor in whole.items():
        if key.endswith("linear_qkv.weight"):  # 4 groups of 3 queries, a key and a value, each of 6 channels
            yield from ((key, part) for part in tensor.view(4, 30, 48).split([18, 6, 6], dim=1))
        elif key.endswith(("linear_fc1.weight", "linear_fc2.weight", "linear_proj.weight")):
            for matrix in tensor.view(-1, *tensor.shape[-2:]):
                yield from ((key, half[None]) for half in matrix.chunk(2 if "fc1" in key else 1))


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        # Near 1, a wrong factor of the momentum would hide in the rounding.
        ({"muon_momentum": 0.5}, {"momentum": 0.5, "nesterov": True, "adjust_lr_fn": "match_rms_adamw"}),
        (
            {"muon_use_nesterov": False, "muon_scale_mode": "shape_scaling", "muon_extra_scale_factor": 1},
            {"momentum": 0.9, "nesterov": False, "adjust_lr_fn": "original"},
        ),
    ],
    ids=["nesterov-spectral", "shape-scaling"],
)
def test_it_equals_torchs_muon_within_bf16s_rounding(options, theirs):
    def errors(job, trainer):
        first = assemble(pieces_of(trainer))
        twins = [torch.nn.Parameter(part.flatten(0, 1).clone()) for _, part in separate_matrices(first)]
        reference = torch.optim.Muon(twins, lr=2e-3, weight_decay=0.1, **theirs)
        for number, rows in enumerate(batches(job, trainer, 3), 1):
            measures = trainer.compute_gradients(rows, 12, number)
            # Of full rank, unlike the gradients of so few tokens, whose rounding errors the iteration would magnify.
            for gradient in trainer.gradients:
                gradient.normal_()
            gradients, factor = assemble(pieces_of(trainer, trainer.gradients)), 0.5**number
            for twin, (_, gradient) in zip(twins, separate_matrices(gradients), strict=True):
                twin.grad = gradient.flatten(0, 1) * factor
            reference.step()
            trainer.optimizer.step(trainer.gradients, factor, number, 2e-3, 2e-3, None)
            assert measures.finite
        found = {}
        ends = zip(separate_matrices(first), separate_matrices(assemble(pieces_of(trainer))), twins, strict=True)
        for (key, start), (_, end), twin in ends:
            error = (end.flatten(0, 1) - twin).norm() / (start.flatten(0, 1) - twin).norm()
            found[key] = max(found.get(key, 0), error.item())
        return found, {
            shard.placement.stored.key for name, shard, _ in trainer.optimizer.state() if name == "momentum_buffer"
        }

    ((found, with_momentum),) = on_ranks(LLAMA | EXPERTS | MUON | options | {"muon_coefficient_type": "simple"}, errors)
    assert set(found) == with_momentum
    assert max(found.values()) < 0.03


@pytest.mark.parametrize(
    ("kind", "steps", "within"),
    [
        ("simple", 5, 0.32),
        ("quintic", 5, 0.04),
        ("aol", 4, 0.03),
        ("polar_express", 8, 1e-3),
        ("polar_express", 11, 1e-4),
    ],
)
def test_each_kind_of_coefficients_brings_the_singular_values_as_near_to_1_as_it_is_made_to(kind, steps, within):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(rows, 16))[0] for rows in (16, 40))
    matrix = (left * torch.logspace(-1, 0, 16)) @ right.T
    flags = Optimizer(muon_coefficient_type=kind, muon_num_ns_steps=steps, muon_scale_mode="shape_scaling")
    muon.orthogonalize(matrix[None], linear("w", 40, 16)[0], flags)
    torch.testing.assert_close(left.T @ matrix @ right, torch.eye(16), rtol=0, atol=within)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("zero", [0, 1, 3])
def test_each_matrix_has_one_owner_and_the_work_is_even(zero):
    def work(job, trainer):
        done, real = [], muon.orthogonalize
        muon.orthogonalize = lambda x, weight, *rest: done.append(weight.name) or real(x, weight, *rest)
        step(trainer, batches(job, trainer, 1)[0])
        return Counter(done)

    ranks = on_ranks(LLAMA | MUON | layout(tp=2, dp=2, zero=zero, micro_batch_size=6), work)
    names = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
    assert ranks == [{f"{name}.weight": 1 for name in names}] * 4


def test_it_resumes_on_other_layouts_and_refuses_another_optimizers_state(tmp_path):
    flags = LLAMA | EXPERTS | MUON | {"train_iters": 6, "micro_batch_size": 6}
    kept = {"save": tmp_path, "load": tmp_path, "metrics_file": tmp_path / "m.jsonl"}
    for parallel in (layout(tp=2, sp=True, ep=2, zero=1), layout(dp=2, zero=3), layout(pp=2)):
        run = train(flags | kept | parallel | {"exit_interval": 2})
    assert_same_run(run, one_process(flags))
    further = flags | {"load": tmp_path, "optimizer": "adam", "train_iters": 7, "override_opt_param_scheduler": True}
    assert "--optimizer is adam here, and muon in" in refusal(further)
    assert len(train(further | {"no_load_optim": True}).values("loss")) == 1


def test_verify_runs_muon(tmp_path):
    flags = ["--num-layers", 8, "--hidden-size", 512, "--num-attention-heads", 8, "--seq-length", 128, "--bf16"]
    flags += ["--optimizer", "dist_muon", "--muon-fp32-matmul-prec", "medium", "--tensor-model-parallel-size", 2]
    assert "ok: this layout equals one process" in command("verify", *flags, "--nproc", 2)
    command("verify", *flags, "--write", tmp_path)
    assert "optimizer: dist_muon" in (tmp_path / "layout.yaml").read_text()
