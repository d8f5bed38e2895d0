"""The main job, from start to end: in bf16 and compiled, under TP 2, on real text."""

import math

import pytest

from benchmarks import commands
from tests.dry_run.fresh import pretrain
from tests.dry_run.models import BF16, TE
from tests.dry_run.rehearsal import rehearse
from tests.emulated.models import LLAMA
from tests.emulated.runs import on_cpu
from tests.harness import Recorded, layout, make_corpus

JOB = LLAMA | {"hidden_size": 64, "kv_channels": 16, "ffn_hidden_size": 128, "init_method_std": 0.02}
JOB |= {
    "micro_batch_size": 8,
    "global_batch_size": 8,
    "train_iters": 20,
    # The text differs between Python versions. On some, a higher rate makes the loss spike, which magnifies rounding.
    "lr": 3e-3,
    "clip_grad": 1,
    "eval_interval": 10,
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus"))


def afresh(flags):
    """As `make emulate` starts it, with nothing patched."""
    done = pretrain(flags)
    assert done.stderr == ""
    return done.stdout


def forked(flags):
    return rehearse(flags, has_values=True)[0].output


# Transformer Engine's layers have no overlap.
@pytest.mark.parametrize(("kind", "start"), [({"tp_comm_overlap": True}, afresh), (TE, forked)], ids=["ours", "te"])
def test_a_llama_learns_real_text_evaluates_saves_and_resumes(tmp_path, corpus, kind, start):
    model = JOB | corpus.flags
    flags = model | BF16 | kind | layout(tp=2, sp=True, compile=None, metrics_file=tmp_path / "metrics.jsonl")
    flags |= {"save": tmp_path / "c", "load": tmp_path / "c", "async_save": True}
    first, second = start(flags | {"exit_interval": 10}), start(flags)

    assert "2 × NVIDIA H100 80GB HBM3, nccl, bf16" in first
    assert ("Transformer Engine layers" if kind is TE else "compiled blocks") in first
    assert f"after {tmp_path}/c/iter_0000010" in second
    run, reference = Recorded(flags["metrics_file"]), on_cpu(model).records
    print(*(f"{field} {run.values(field)}" for field in ("loss", "valid_loss", "test_loss")), sep="\n")
    assert run.values("loss")[0] == pytest.approx(math.log(600), abs=0.1)
    assert run.values("valid_loss")[-1] < run.values("valid_loss")[0] < math.log(600) - 0.5
    for field in ("loss", "valid_loss", "test_loss"):
        assert run.values(field) == pytest.approx(commands.values(reference, field), rel=2e-3), field
