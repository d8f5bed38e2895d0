"""`pretrain_gpt.py` in processes of its own, with nothing patched: only the null device stands in for the GPU."""

import json
import os

import pytest

from benchmarks import commands, gpu_steps
from megatron_ext.checkpoint.tensors import Reader
from tests.dry_run.checks import assert_fused_attention, attends_by_te
from tests.dry_run.fresh import pretrain, python
from tests.dry_run.models import BF16, GPT, LLAMA, TE
from tests.dry_run.rehearsal import rehearse
from tests.dry_run.trace import Trace
from tests.harness import Recorded, argv_of, command, layout, train
from tests.processes import Process

WITHOUT_TE = {"PYTHONPATH": ""}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "text.jsonl").write_text(python("examples/python_corpus.py").stdout)
    options = {"input": folder / "text.jsonl", "tokenizer_model": "openai-community/gpt2", "append_eod": True}
    python("-m", "data_tools", "preprocess", *argv_of(options), "--output-prefix", folder / "python")
    return folder / "python_text_document"


@pytest.mark.parametrize(("kind", "env"), [({}, WITHOUT_TE), (TE, {})], ids=["ours", "te"])
def test_gpt2_124m_trains_evaluates_saves_and_resumes(tmp_path, tokens, kind, env):
    flags = {"config": "examples/gpt2-124m.yaml", "data_path": tokens, "train_iters": 4, "lr_warmup_iters": 1}
    flags |= {"global_batch_size": 64}
    flags |= {"save": tmp_path / "c", "load": tmp_path / "c", "keep_checkpoints": 1, "exit_interval": 2}
    flags |= {"eval_interval": 2, "eval_iters": 1, "split": "8,1,1", "metrics_file": tmp_path / "m.jsonl"} | kind
    first = pretrain(flags | {"async_save": True}, **env, NULL_DEVICE_TRACE=str(tmp_path / "trace"))
    second = pretrain(flags, **env)

    assert "1 × NVIDIA H100 80GB HBM3, nccl, bf16" in first.stdout
    assert ("Transformer Engine layers" if kind else "compiled blocks") in first.stdout
    assert any(name.startswith("triton") for name in Trace.read(tmp_path / "trace").kernels)
    assert f"after {tmp_path}/c/iter_0000002" in second.stdout
    assert first.stderr == second.stderr == ""
    assert ("--cpus-per-task 8" in first.stdout) == (len(os.sched_getaffinity(0)) < 4)
    run = Recorded(flags["metrics_file"])
    assert run.values("consumed_tokens") == [64 * 1024 * step for step in (1, 2, 3, 4)]
    # A resume evaluates again where it starts, since a checkpoint is written before its evaluation.
    assert [record["iteration"] for record in run.records if "valid_loss" in record] == [2, 2, 4]
    assert len(run.values("test_loss")) == 1
    assert len(run.values("mfu")) == 4
    assert "iter_0000004" in command("inspect", tmp_path / "c")


def test_a_cpu_run_is_untouched_by_an_installed_transformer_engine(tmp_path):
    pretrain(GPT | {"num_layers": 2, "distributed_backend": "gloo", "metrics_file": tmp_path / "m.jsonl"})
    assert Recorded(tmp_path / "m.jsonl").values("loss")[0] > 6


def test_without_a_compiler_the_job_is_refused_and_no_compile_needs_none(tmp_path):
    bare = {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    flags = LLAMA | BF16 | TE
    assert "torch.compile needs gcc" in pretrain(flags | {"compile": None}, status=2, **bare).stderr
    assert "iteration 3/3" in pretrain(flags | {"compile": False}, **bare).stdout


def test_fp32_stays_fp32_in_nvidias_containers(tmp_path):
    pretrain(GPT, TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1", NULL_DEVICE_TRACE=str(tmp_path / "trace"))
    assert {name for name in Trace.read(tmp_path / "trace").kernels if "matmul" in name} == {"matmul"}


def test_transformer_engine_rounds_fp32_and_the_run_says_so():
    (rank,) = rehearse(GPT | TE)
    assert "matmul-tf32" in rank.trace.kernels
    assert "rounds the inputs of its fp32 matmuls to TF32" in rank.output


@pytest.mark.parametrize("kind", [{}, TE], ids=["ours", "te"])
@pytest.mark.parametrize("variable", ["NVTE_FUSED_ATTN", "NVTE_FLASH_ATTN"])
def test_a_user_may_turn_one_of_transformer_engines_kernels_off(variable, kind):
    turn_off = lambda: os.environ.update({variable: "0"})  # noqa: E731
    (rank,) = rehearse(GPT | BF16 | kind, turn_off, lambda run: (os.environ[variable], attends_by_te(run)))
    assert rank.seen == ("0", {variable != "NVTE_FUSED_ATTN"} if kind else set())
    assert_fused_attention(rank)


def test_initial_weights_reach_the_gpu_in_one_copy_for_each_matrix():
    (rank,) = rehearse(LLAMA | BF16 | {"num_layers": 1, "ffn_hidden_size": 2048, "hidden_size": 1024})
    copies = [size for *_, size in rank.trace.before("step").calls("copy") if int(size) > 2**16]
    # The embedding, the head, attention's two, and the MLP's three.
    assert len(copies) == 7


MODELS = {
    "gpt": GPT | {"qk_layernorm": True, "apply_layernorm_1p": True},
    "llama": LLAMA | {"qk_layernorm": True, "add_qkv_bias": True},
}


@pytest.mark.parametrize("name", MODELS)
def test_checkpoints_pass_both_ways_between_our_layers_and_transformer_engines(tmp_path, name):
    def placements(run):
        return {shard.placement for shard in run.trainer.weights.shards}

    def stored(iteration):
        return {key: boxes[0].global_shape for key, boxes in Reader(tmp_path / f"iter_{iteration:07}").boxes.items()}

    flags = MODELS[name] | BF16 | layout(tp=2, sp=True, pp=2, save=tmp_path, load=tmp_path, exit_interval=1)
    ours, theirs, ours_again = (rehearse(flags | kind, look=placements) for kind in ({}, TE, {}))
    assert f"after {tmp_path}/iter_0000001" in theirs[0].output
    assert f"after {tmp_path}/iter_0000002" in ours_again[0].output
    assert stored(1) == stored(2)
    # No values can be read back. But each rank keeps the same elements of each stored tensor, under both kinds.
    assert [rank.seen for rank in ours] == [rank.seen for rank in theirs]


def test_gpu_check_measures_here(tmp_path):
    python("-m", "benchmarks.gpu_check", "speed-gpt2-124m", "--report", tmp_path / "report.jsonl")
    speed = json.loads((tmp_path / "report.jsonl").read_text())
    assert (speed["status"], speed["device"]) == ("ok", "NVIDIA H100 80GB HBM3")
    assert speed["figures"]["peak_gib"] == pytest.approx(11.8, rel=0.05)


def test_gpu_check_does_not_take_zeros_for_learning():
    def learn():
        commands.train = lambda flags: train(flags).records
        gpu_steps.learns({"train_iters": 2, "lr_warmup_iters": 1, "compile": False, "num_layers": 1})

    assert "RuntimeError: the first loss is 0" in Process(learn).wait(status=1).output
