"""What is decided for a GPU before any kernel runs, and so can be tested without one."""

import os
import sysconfig

import pytest
import torch

from megatron_ext import validation
from megatron_ext.architecture import architecture_of
from megatron_ext.backends.local import attention
from megatron_ext.commands.verify import tolerances_of
from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.planner import hardware, search
from megatron_ext.runtime import device, ranks
from megatron_ext.runtime.ranks import Ranks
from tests.harness import GPT, ROOT, argv_of, command
from tests.processes import Process

TE = {"transformer_impl": "transformer_engine"}
LARGE = {"num_layers": 12, "hidden_size": 2048, "num_attention_heads": 16, "seq_length": 4096, "bf16": True}
LARGE |= {"micro_batch_size": 4, "global_batch_size": 16}


@pytest.mark.parametrize(("groups", "channels"), [(4, 8), (2, 8), (2, 6), (1, 260)])
def test_the_inputs_that_a_gpus_attention_gets_give_the_same_values(monkeypatch, groups, channels):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 7, heads, channels, requires_grad=True) for heads in (4, groups, groups)]

    def output_and_gradients():
        output = attention.attend(*inputs, None, 0.0, None)
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    expected = output_and_gradients()
    monkeypatch.setattr(device, "is_gpu", lambda _: True)
    torch.testing.assert_close(output_and_gradients(), expected, rtol=1e-4, atol=1e-5)


def test_the_planner_offers_each_backend_the_same_layouts():
    def offered(backend):
        flags = LARGE | {"recompute_num_layers": 4, "transformer_impl": backend}
        plans = search.layouts(flags, 1000, 4, hardware.Machine(hardware.find("h100")))
        return [plan.flags for plan in plans]

    ours = offered("local")
    assert {flags["zero_stage"] for flags in ours} == {0, 1, 2, 3}
    assert offered("megatron") == offered("transformer_engine") == ours


def test_only_fp32_under_te_has_a_looser_tolerance():
    assert tolerances_of(resolve({})) == (1e-5, 1e-4, 1e-4)
    assert tolerances_of(resolve(TE)) == (1e-3, 1e-2, 1e-2)
    assert tolerances_of(resolve(TE | {"bf16": True})) == tolerances_of(resolve({"bf16": True}))


def without_programs():
    os.environ["PATH"] = ""
    os.environ.pop("CC", None)
    os.environ.pop("CXX", None)


def without_headers():
    sysconfig.get_path = lambda *_: "/nowhere"


@pytest.mark.parametrize(
    ("options", "lack", "message"),
    [
        ("--gpu h100", without_programs, "torch.compile needs gcc, which is not on PATH"),
        ("--gpu h100", without_headers, "needs /nowhere/Python.h; install Python's headers"),
        ("--gpu h100", lambda: os.environ.update(CC="icc9"), "CC names icc9, which is not found"),
        ("--gpu h100 --no-compile --reset-attention-mask", without_programs, "--reset-attention-mask needs gcc"),
        ("--gpu h100 --no-compile --kv-channels 16 --eval-tasks piqa", without_programs, "--eval-tasks needs gcc"),
        ("--compile", without_programs, "torch.compile needs g++"),
    ],
)
def test_check_names_what_compiling_lacks(options, lack, message):
    assert message in command("check", *argv_of(GPT), *options.split(), status=2, before=lack)


def test_an_eager_job_needs_no_compiler():
    assert "ok:" in command("check", *argv_of(GPT), "--gpu", "h100", "--no-compile", before=without_programs)


@pytest.mark.parametrize(
    ("launcher", "visible", "in_step", "expected"),
    [("torchrun", 64, None, 8), ("srun", 8, 64, 8), ("srun", 64, 64, 8), ("srun", 64, 8, 1), ("nproc", 2, None, 1)],
)
def test_each_of_eight_ranks_counts_its_own_cores(monkeypatch, launcher, visible, in_step, expected):
    monkeypatch.setattr(ranks, "host_cores", lambda: visible)
    env = {"SLURM_CPUS_ON_NODE": str(in_step)} if in_step else {}
    assert ranks.rank_cores(Ranks(0, 8, 0, 8, launcher), env) == expected


@pytest.mark.parametrize(("launcher", "offload", "threads"), [("torchrun", 1, 4), ("torchrun", 0, 1), ("srun", 1, 1)])
def test_offloaded_adam_gets_its_cores_though_torchrun_asks_for_one(launcher, offload, threads):
    def select():
        ranks.host_cores = lambda: 8
        device.select(resolve(GPT | {"cpu_offload": bool(offload)}), Ranks(0, 2, 0, 2, launcher))
        return torch.get_num_threads()

    assert os.environ["OMP_NUM_THREADS"] == "1"
    Process(select).wait(status=threads)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        ({"ffn_hidden_size": 8208}, "each rank's mlp.linear_fc1.weight is 4104 × 2048"),
        ({"seq_length": 4112, "sequence_parallel": True}, "use --seq-length 4096 or 4128"),
    ],
)
def test_fp8_on_a_gpu_needs_multiples_of_16_on_each_rank(change, expected):
    config = resolve(LARGE | {"fp8_format": "hybrid", "tensor_model_parallel_size": 2} | change, 2, 1000)
    assert [expected in problem for problem in validation.gpu_problems(config)] == [True] * bool(expected)


@pytest.mark.parametrize(("experts", "ep", "refused"), [(1023, 1, False), (1024, 1, True), (1024, 2, False)])
def test_a_gpus_grouped_matmul_takes_under_1024_experts(experts, ep, refused):
    config = resolve(LARGE | {"num_experts": experts, "expert_model_parallel_size": ep}, 2, 1000)
    assert ["at most 1,023 experts" in problem for problem in validation.gpu_problems(config)] == [True] * refused


@pytest.mark.slow
@pytest.mark.parametrize(("example", "gpus"), [("llama3-70b", 64), ("llama3-8b-128k", 64), ("deepseek-v3", 2048)])
def test_the_selftest_times_the_overlap_on_layers_of_the_real_size(tmp_path, example, gpus):
    flags = ["--config", f"{ROOT}/examples/{example}.yaml", "--tensor-model-parallel-size", "4", "--sequence-parallel"]
    command("verify", *flags, "--world-size", gpus, "--write", tmp_path)
    timed = (["--config", f"{tmp_path}/overlap-{name}.yaml"] for name in ("off", "on"))
    real, off, on = (resolve(parse(argv).values, gpus, 251) for argv in (flags, *timed))
    differing = {name for name, value in on.flags().items() if off.flags()[name] != value}
    assert differing == {"tp_comm_overlap", "metrics_file"}
    assert architecture_of(on).blocks[0] == architecture_of(real).blocks[0]
    assert (on.microbatch_tokens, on.parallel.tp) == (real.microbatch_tokens, real.parallel.tp)
    command("check", "--config", tmp_path / "overlap-on.yaml", "--world-size", gpus, "--gpu", "h100")


@pytest.mark.parametrize(
    ("recipe", "card", "refused"),
    [("mxfp8", "h100", True), ("mxfp8", "b200", False), ("blockwise", "l40s", True), ("blockwise", "h200", False)],
)
def test_check_knows_the_cards_of_each_fp8_recipe(recipe, card, refused):
    """Transformer Engine is not installed here, so the job is refused either way."""
    flags = GPT | LARGE | TE | {"fp8_format": "hybrid", "fp8_recipe": recipe}
    assert (f"--fp8-recipe {recipe} needs" in command("check", *argv_of(flags), "--gpu", card, status=2)) == refused
