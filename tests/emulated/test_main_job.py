"""The main job, from start to end: in bf16 and compiled, under TP 2, on real text."""

import math

import pytest

from benchmarks import commands
from tests import recipes
from tests.dry_run.fresh import pretrain, python
from tests.dry_run.models import BF16, TE
from tests.dry_run.rehearsal import rehearse
from tests.emulated.models import LLAMA
from tests.emulated.runs import on_cpu
from tests.harness import Recorded, argv_of, layout, make_corpus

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


def as_a_recipe(flags):
    """As `make emulate` starts it, with nothing patched. The second phase has the rest of the first one's decay."""
    phases = [{"name": "a", "lr_decay_iters": 20}, {"name": "b", "lr": flags["lr"] / 2}]
    recipe = recipes.write(flags["save"].with_name("recipe.yaml"), flags | {"train_iters": 10}, phases)
    done = pretrain({"config": recipe})
    assert done.stderr == ""
    own = {
        name: flags[name] for name in ("nproc", "tensor_model_parallel_size", "sequence_parallel", "tp_comm_overlap")
    }
    explained = python("-m", "megatron_ext", "explain", flags["save"], "--iteration", 12, *argv_of(own))
    assert "The replay gave the logged figures" in explained.stdout
    return done.stdout


def in_two_starts(flags):
    return "".join(rehearse(flags | stop, has_values=True)[0].output for stop in ({"exit_interval": 10}, {}))


# Transformer Engine's layers have no overlap.
@pytest.mark.parametrize(
    ("kind", "start"), [({"tp_comm_overlap": True}, as_a_recipe), (TE, in_two_starts)], ids=["ours", "te"]
)
def test_a_llama_learns_real_text_evaluates_saves_and_resumes(tmp_path, corpus, kind, start):
    model = JOB | corpus.flags
    flags = model | BF16 | kind | layout(tp=2, sp=True, compile=None, metrics_file=tmp_path / "metrics.jsonl")
    flags |= {"save": tmp_path / "c", "load": tmp_path / "c", "async_save": True}
    output = start(flags)

    assert "2 × NVIDIA H100 80GB HBM3, nccl, bf16" in output
    assert ("Transformer Engine layers" if kind is TE else "compiled blocks") in output
    assert f"after {tmp_path}/c/iter_0000010" in output
    run, reference = Recorded(flags["metrics_file"]), on_cpu(model).records
    print(*(f"{field} {run.values(field)}" for field in ("loss", "valid_loss", "test_loss")), sep="\n")
    assert run.values("loss")[0] == pytest.approx(math.log(600), abs=0.1)
    assert run.values("valid_loss")[-1] < run.values("valid_loss")[0] < math.log(600) - 0.5
    for field in ("loss", "valid_loss"):
        assert run.values(field) == pytest.approx(commands.values(reference, field), rel=2e-3), field
    assert run.values("test_loss")[-1:] == pytest.approx(commands.values(reference, "test_loss"), rel=2e-3)
