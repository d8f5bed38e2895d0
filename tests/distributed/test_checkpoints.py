"""A run outlives its processes, its layout, and damage to its latest checkpoint."""

import enum
import json
import os
import pickle
import random
import resource
import shutil
import signal
import time
from functools import partial

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from benchmarks.stock import make_global_groups, stock_config
from megatron_ext.checkpoint import folder as folders
from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.job import prepare
from megatron_ext.optim.adamw import AdamW
from megatron_ext.training.persistence import saver
from tests.harness import (
    DROPOUT,
    EXPERTS,
    GPT,
    HYBRID,
    LLAMA,
    OTHER_TOKENIZER,
    OVERLAPS,
    ROOT,
    UNTIED,
    Training,
    argv_of,
    assert_same_run,
    batches,
    command,
    layout,
    on_ranks,
    one_process,
    refusal,
    train,
)

RUN_FLAGS = {name: GPT[name] for name in ("mock_data", "micro_batch_size", "global_batch_size", "train_iters", "lr")}
RUN_FLAGS |= {name: GPT[name] for name in ("weight_decay", "clip_grad", "eval_iters")}


@pytest.fixture
def kept(tmp_path):
    return {"save": tmp_path / "ckpt", "load": tmp_path / "ckpt", "metrics_file": tmp_path / "metrics.jsonl"}


@pytest.fixture(scope="module")
def _saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "ckpt"
    train(GPT | layout(tp=2, save=path, save_interval=2, exit_interval=4))
    return path


@pytest.fixture
def saved(_saved, kept):
    """Flags that resume a folder with iterations 2 and 4."""
    shutil.copytree(_saved, kept["save"])
    return GPT | kept


def names(path):
    return sorted(entry.name for entry in path.glob("*iter_*"))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "options",
    [
        layout(dp=2, zero=1, fp16=True, initial_loss_scale=2**20, loss_scale_window=3, async_save=True),
        {},
        layout(tp=2, pp=2, vpp=2, zero=1, async_save=True, **OVERLAPS),
        layout(dp=2, zero=1, bf16=True),
        layout(dp=2, zero=3, bf16=True, use_precision_aware_optimizer=True, exp_avg_dtype="bf16"),
    ],
    ids=str,
)
def test_a_resumed_run_is_bit_identical(kept, options):
    flags = GPT | DROPOUT | options | {"eval_interval": 3, "micro_batch_size": 6}
    first = train(flags | kept | {"exit_interval": 6})
    assert "so this is a new run" in first.output
    assert len(first.values("loss")) == 6
    resumed = train(flags | kept)
    assert_same_run(resumed, train(flags), loss=0, norm=0)
    assert resumed.events("start")[1]["iteration"] == 7


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "model", [GPT, LLAMA | UNTIED | EXPERTS | HYBRID | {"mtp_num_layers": 1}], ids=["gpt", "hybrid"]
)
def test_one_run_through_four_layouts(kept, model):
    length, ep = {"train_iters": 8}, 2 if "num_experts" in model else 1
    paddings = {prepare(argv_of(model | layout(tp=tp, sp=True))).config.padded_vocab for tp in (1, 4)}
    assert len(paddings) == 2
    train(model | length | kept | {"exit_interval": 2})
    for parallel in (
        layout(pp=2, vpp=2, dp=2, zero=1, ep=ep),
        layout(dp=3, zero=3, micro_batch_size=4),
        layout(tp=4, sp=ep > 1, ep=ep, micro_batch_size=12),
    ):
        # The model and the tokenizer come from the checkpoint.
        run = train(RUN_FLAGS | length | kept | parallel | {"exit_interval": 2})
    assert_same_run(run, one_process(model | length))
    for path in kept["save"].glob("iter_*"):
        for key, boxes in Reader(path).boxes.items():
            assert sum(torch.Size(box.shape).numel() for box in boxes) == torch.Size(boxes[0].global_shape).numel(), key


def test_without_the_optimizers_state_adam_starts_anew(saved):
    """Adam's first step moves each weight by the rate, whatever its gradient."""
    run, unbroken = train(saved | {"no_load_optim": True, "save_interval": 1}), one_process(GPT).values("loss")[4:]
    assert run.values("loss")[0] == pytest.approx(unbroken[0], rel=1e-5)
    assert run.values("loss")[1] != pytest.approx(unbroken[1], rel=1e-4)
    readers = (Reader(saved["save"] / f"iter_{iteration:07}") for iteration in (4, 5))
    before, after = (next(reader.slabs("decoder.layers.mlp.linear_fc1.weight")).data for reader in readers)
    assert (after - before).abs().median().item() == pytest.approx(run.values("lr")[0], rel=0.02)


@pytest.mark.slow
def test_killed_twenty_times_a_run_ends_as_the_unbroken_one(kept):
    def slow_disk():
        real = os.fsync
        os.fsync = lambda descriptor: (time.sleep(0.005), real(descriptor))

    flags = GPT | DROPOUT | layout(dp=2, zero=1, train_iters=70, num_layers=2)
    saving = kept | {"save_interval": 1, "keep_checkpoints": 2}
    chance, folder, during_saves = random.Random(0), kept["save"], 0
    for attempt in range(20):
        run = Training(flags | saving | {"async_save": attempt % 2 == 1}, slow_disk)
        run.until(lambda run=run: "saved" in run.output)
        if attempt % 4:
            run.until(lambda: any(folder.glob(".iter_*.partial")))
        time.sleep(chance.uniform(0, 0.05))
        run.kill()
        during_saves += any(folder.glob(".iter_*")) or any(folder.glob(".*.next"))
        assert "damaged" not in run.output
    assert during_saves > 10
    assert_same_run(train(flags | saving), train(flags), loss=0, norm=0)
    assert names(folder) == ["iter_0000069", "iter_0000070"]


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size - 1 - (path.name == manifests.FILE))


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", manifests.FILE])
@pytest.mark.parametrize("damage", [flip, cut, os.unlink])
def test_a_damaged_checkpoint_is_named_set_aside_and_passed_over(saved, damage, name):
    damage(saved["save"] / "iter_0000004" / name)
    assert f"damaged: {name}" in command("inspect", saved["save"], status=1)
    assert damage is flip or "will start from iter_0000002" in command("check", *argv_of(saved))
    run = train(saved | layout(dp=2 if damage is flip else 1, keep_checkpoints=1, micro_batch_size=6))
    assert f"iter_0000004 is damaged ({name}" in run.output
    assert run.values("loss") == pytest.approx(one_process(GPT).values("loss")[2:], rel=1e-5)
    assert names(saved["save"]) == ["iter_0000002", "iter_0000004.damaged", "iter_0000010"]


def test_with_no_whole_checkpoint_nothing_starts_and_nothing_moves(saved):
    for path in saved["save"].glob("iter_*/__0_0.distcp"):
        flip(path)
    assert "has no whole checkpoint" in train(saved, status=2).output
    assert names(saved["save"]) == ["iter_0000002", "iter_0000004"]


def test_a_crash_between_the_rename_and_the_tracker_loses_nothing(saved):
    (saved["save"] / folders.TRACKER).write_text("2\n")
    assert prepare(argv_of(saved)).start.path.name == "iter_0000002"
    (saved["save"] / folders.NEXT_TRACKER).write_text("4")
    assert prepare(argv_of(saved)).start.path.name == "iter_0000004"


def test_going_back_to_an_earlier_step_keeps_the_later_ones(saved):
    train(saved | {"ckpt_step": 2, "exit_interval": 4})
    assert names(saved["save"]) == ["iter_0000002", "iter_0000004", "iter_0000004.superseded"]


@pytest.mark.parametrize("async_save", [False, True])
def test_a_full_disk_loses_nothing(saved, async_save):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    flags = saved | layout(dp=2, save_interval=2, keep_checkpoints=1, async_save=async_save)
    output = train(flags, status=1, before=fill_disk).output
    assert "iteration 6 could not be saved" in output
    assert "2 saves in a row failed" in output
    assert "Traceback" not in output
    assert names(saved["save"]) == ["iter_0000002", "iter_0000004"]
    assert train(saved).values("loss") == pytest.approx(one_process(GPT).values("loss")[4:], rel=1e-5)


def test_training_goes_on_during_an_async_save_which_holds_its_own_iteration(kept):
    def write_only_after_later_updates():
        real_write, real_step, updates = saver.write_pieces, AdamW.step, []
        AdamW.step = lambda *args: updates.append(real_step(*args))

        def write(*args):
            while len(updates) < 7:
                time.sleep(0.01)
            return real_write(*args)

        saver.write_pieces = write

    train(GPT | kept | {"async_save": True, "save_interval": 5}, before=write_only_after_later_updates)
    assert_same_run(train(GPT | kept | {"ckpt_step": 5}), one_process(GPT), loss=0, norm=0)


def test_two_jobs_cannot_share_a_folder(kept):
    first = Training(GPT | kept | {"train_iters": 10**6}).reach(1)
    second = train(GPT | kept | {"metrics_file": None}, status=2)
    first.kill()
    assert f"is in use by another job (process {first.pid}" in second.output


def test_refusals(saved, tmp_path, corpus):
    other = tmp_path / "other"
    assert "is not a folder" in refusal(GPT | {"load": other})
    assert "holds no checkpoint" in refusal(GPT | {"load": tmp_path, "save": other})
    assert "needs a checkpoint" in refusal(GPT | {"load": other, "save": other, "exit_on_missing_checkpoint": True})
    assert "--ckpt-step needs a checkpoint" in refusal(GPT | {"load": other, "save": other, "ckpt_step": 2})
    assert "would overwrite" in refusal(saved | {"load": None})
    assert "would overwrite" in refusal(saved | {"finetune": True})
    assert "it has [2, 4]" in refusal(saved | {"ckpt_step": 3})
    assert "--hidden-size is 96 here, and 48 in" in refusal(saved | {"hidden_size": 96})
    assert "--gelu-form is exact here, and tanh in" in refusal(saved | {"gelu_form": "exact"})
    assert "the vocabulary is 301 here, and 203 in" in refusal(saved | {"vocab_size": 300})
    assert "problems" not in refusal(RUN_FLAGS | {"load": other})
    assert prepare(argv_of(saved | DROPOUT | {"seq_length": 8})).config.model.seq_length == 8


def test_tokenizers_are_compared_by_content(kept, corpus, tmp_path):
    flags = GPT | corpus.flags | kept | {"train_iters": 1}
    train(flags)
    moved = shutil.copy(corpus.tokenizer, tmp_path / "moved.model")
    assert prepare(argv_of(flags | {"tokenizer_model": moved})).tokenizer.size == 600
    assert prepare(argv_of(flags | {"tokenizer_model": None})).tokenizer.size == 600
    assert "the tokenizer is SentencePieceTokenizer" in refusal(flags | {"tokenizer_model": OTHER_TOKENIZER})


def test_finetune_eval_only_and_weights_without_optimizer(saved, tmp_path):
    tuned = tmp_path / "tuned"
    flags = RUN_FLAGS | {"pretrained_checkpoint": saved["load"], "load": tuned, "save": tuned, "no_save_optim": True}
    run = train(flags | {"train_iters": 3})
    assert run.values("iteration")[0] == 1
    assert run.values("loss")[0] < one_process(GPT).values("loss")[0] - 0.05
    assert "--no-load-optim" in refusal(flags)
    only = {"load": tuned, "eval_only": True, "mock_data": True, "micro_batch_size": 3, "global_batch_size": 12}
    evaluated = train(only | layout(pp=2, eval_iters=1))
    assert evaluated.values("valid_loss") == pytest.approx(run.values("valid_loss"), rel=1e-6)
    assert evaluated.values("loss") == []


def test_a_requeued_job_goes_on_from_its_own_checkpoints(saved, tmp_path):
    def job(number, restarts):
        return lambda: os.environ.update(SLURM_JOB_ID=number, SLURM_RESTART_COUNT=restarts)

    flags = saved | {"finetune": True, "no_load_optim": True, "save": tmp_path / "own"}
    train(flags | {"exit_interval": 4}, before=job("7", "0"))
    assert "would overwrite" in train(flags, status=2, before=job("8", "1")).output
    assert_same_run(train(flags, before=job("7", "1")), train(flags | {"save": None, "metrics_file": None}), 0, 0)


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_loading_runs_no_code(tmp_path):
    payloads = {"posix.mkdir": (os.mkdir, str(tmp_path / "ran")), "builtins.getattr": (getattr, torch.Size, "__init__")}
    for name, call in payloads.items():
        (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload(*call)))
        assert f"it asks to run {name}" in train(GPT | {"load": tmp_path, "finetune": True}, status=2).output
    assert not (tmp_path / "ran").exists()


def test_a_run_resumes_on_a_python_that_pickles_enums_by_name(kept):
    def as_in_debian_12():
        enum.Enum.__reduce_ex__ = lambda member, protocol: (getattr, (type(member), member.name))

    train(GPT | kept | {"exit_interval": 2}, before=as_in_debian_12)
    assert b"getattr" in (kept["save"] / "iter_0000002/.metadata").read_bytes()
    assert_same_run(train(GPT | kept), one_process(GPT), loss=0, norm=0)


def stock_model(config):
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    make_global_groups(config)
    core = stock_config(config)
    core.activation_func = (
        torch.nn.functional.silu if config.model.swiglu else partial(torch.nn.functional.gelu, approximate="tanh")
    )
    model = config.model
    options = {
        "share_embeddings_and_output_weights": model.tied,
        "position_embedding_type": model.position_embedding_type,
    }
    spec = get_gpt_layer_local_spec(normalization=model.normalization)
    return GPTModel(core, spec, config.padded_vocab, model.seq_length, **options)


def stock_loss(model, job, trainer):
    (rows,) = batches(job, trainer, 1)
    future = torch.ones(1, 1, 12, 12, dtype=torch.bool).triu(1)
    logits = model(torch.from_numpy(rows.tokens), torch.from_numpy(rows.positions), future)[..., : job.config.vocab]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(rows.labels).flatten()).item()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("model", [GPT, LLAMA | UNTIED], ids=["gpt", "llama"])
def test_checkpoints_pass_both_ways_with_stock_megatron_core(model, tmp_path):
    def save(job, trainer):
        stock = stock_model(job.config)
        (tmp_path / "stock").mkdir()
        dist_checkpointing.save(stock.sharded_state_dict(), tmp_path / "stock")
        return stock_loss(stock, job, trainer)

    def load(job, trainer):
        stock = stock_model(job.config)
        wanted = {name: value for name, value in stock.sharded_state_dict().items() if "_extra_state" not in name}
        stock.load_state_dict(dist_checkpointing.load(wanted, str(tmp_path / "ours/iter_0000001")), strict=False)
        return stock_loss(stock, job, trainer)

    (expected,) = on_ranks(model, save)
    tuned = {"load": tmp_path / "stock", "finetune": True, "save": tmp_path / "ours", "lr": 0, "train_iters": 1}
    assert train(model | tuned | layout(tp=2, dp=2, zero=1)).values("loss") == pytest.approx([expected], rel=1e-5)
    assert on_ranks(model, load) == pytest.approx([expected], rel=1e-5)
    wrong = train(model | tuned | {"save": None, "num_layers": 2}, status=2)
    assert "is [4, " in wrong.output
    assert "--finetune" in refusal(model | {"load": tmp_path / "stock"})


def test_format_version_1_still_opens(tmp_path):
    """The fixture was written once and is never regenerated. Its losses are those of the run that wrote it."""
    fixture = ROOT / "tests/fixtures/checkpoint-v1"
    expected = json.loads((fixture / "expected.json").read_text())
    assert "checksums match" in command("inspect", fixture)
    run = train(expected["flags"] | {"load": fixture})
    for field in ("loss", "grad_norm"):
        assert run.values(field) == pytest.approx(expected[field], rel=1e-5)
    command("export-hf", fixture, "--output", tmp_path / "hf")
