"""What each release stored opens whole, and a seed gives its run. The fixtures that they wrote never change."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.earlier_flags import WHEN_ABSENT
from megatron_ext.common.errors import InputError
from megatron_ext.config import schema, yaml_file
from megatron_ext.config.parse import parse
from megatron_ext.data import token_file
from megatron_ext.data.token_file import TokenFile
from megatron_ext.metrics import records
from megatron_ext.planner import hardware
from tests.harness import ROOT, assemble, command, data_command, layout, on_ranks, pieces_of, refusal, train

V1 = ROOT / "tests/fixtures/v1"
GOLDEN = json.loads((V1 / "golden.json").read_text())
OLDEST_CHECKPOINT = ROOT / "tests/fixtures/checkpoint-v1/iter_0000004"


@pytest.mark.parametrize("parallel", [{}, layout(tp=2, pp=2, zero=1)], ids=["alone", "parallel"])
@pytest.mark.parametrize("name", GOLDEN)
def test_a_seed_gives_the_released_curve(name, parallel, monkeypatch):
    monkeypatch.chdir(V1)
    run = train(GOLDEN[name]["flags"] | parallel | {"data_order": "samples"})
    for field, tolerance in {
        "loss": 1e-5,
        "grad_norm": 1e-4,
        "lr": 1e-12,
        "valid_loss": 1e-5,
        "test_loss": 1e-5,
    }.items():
        assert run.values(field) == pytest.approx(GOLDEN[name][field], rel=tolerance), field


@pytest.mark.parametrize("name", GOLDEN)
def test_a_seed_gives_the_released_weights_in_every_layer(name, monkeypatch):
    monkeypatch.chdir(V1)
    (pieces,) = on_ranks(GOLDEN[name]["flags"], lambda job, trainer: pieces_of(trainer))
    digests = {key: hashlib.sha256(x.numpy().tobytes()).hexdigest()[:16] for key, x in assemble(pieces).items()}
    assert digests == GOLDEN[name]["weights"]


def test_token_files_and_their_metadata():
    file = TokenFile(str(V1 / "tokens_text_document"))
    assert (file.documents, file.tokens, file.info.append_eod, file.info.bos) == (80, 3598, True, None)
    shown = data_command("inspect", file.prefix, "--tokenizer-model", V1 / "tok.model")
    assert "SentencePieceTokenizer with 290 tokens" in shown


def test_an_unfinished_preprocess_goes_on_from_its_journal(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    # The journal knows its inputs by their absolute paths and their times.
    shards = [f"/proc/self/cwd/shards/{number}.jsonl" for number in (0, 1)]
    for shard in shards:
        os.utime(shard, (10**9, 10**9))
    options = ["--tokenizer-model", "tok.model", "--append-eod", "--skip-bad-lines", "--output-prefix", "unfinished/p"]
    options.append("--no-shuffle")
    assert "going on after 1 of 2 files" in data_command("preprocess", "--input", *shards, *options)
    for ending in ("bin", "idx"):
        assert (
            Path(f"unfinished/p_text_document.{ending}").read_bytes()
            == Path(f"tokens_text_document.{ending}").read_bytes()
        )
    data_command("preprocess", "--input", shards[1], *options)
    data_command("merge", "--input", "unfinished/p_text_document", "tokens_text_document", "--output-prefix", "both")
    assert TokenFile("both").info.documents == 120


def test_metrics(tmp_path):
    run = list(records.read(V1 / "metrics.jsonl"))
    assert [record["iteration"] for record in records.curve(run)] == list(range(1, 15))
    assert records.curve(run)[-1]["loss"] == 5.170554161071777
    assert len(records.curve(run, "valid_loss")) == 3
    assert "wrote" in command("plot", V1 / "metrics.jsonl", "--output", tmp_path / "plot.png")


def test_imported_weights(tmp_path):
    flags = {"load": V1 / "imported", "eval_only": True, "mock_data": True, "micro_batch_size": 2, "eval_iters": 1}
    assert train(flags).values("valid_loss") == pytest.approx([7.095601558685303], rel=1e-5)
    assert "megatron-ext version 1" in command("inspect", V1 / "imported")
    assert "LlamaForCausalLM" in command("export-hf", V1 / "imported", "--output", tmp_path / "hf")


def test_a_config_file_and_a_gpu_description():
    parsed = parse(["--config", str(V1 / "config.yaml")])
    expected = {"num_layers": 4, "hidden_size": 48, "num_attention_heads": 12, "seq_length": 12, "swiglu": True}
    expected |= {"position_embedding_type": "none", "bf16": False, "norm_epsilon": 1e-6, "train_samples": 1200}
    expected |= {"recompute_granularity": "full", "rampup_batch_size": (6, 6, 60), "split": "8,1,1"}
    expected |= {"data_path": ("0.7", "a b", "0.3", "c"), "wandb_exp_name": "costs $5: none"}
    assert (parsed.values, parsed.problems) == (expected, [])
    assert hardware.find(str(V1 / "gpu.yaml")) == hardware.GPU("Card", 48, 362, 864, 25, 12)


def test_a_later_release_would_read_version_1_too(monkeypatch):
    monkeypatch.setattr(yaml_file, "CONFIG_VERSION", 7)
    monkeypatch.setattr(token_file, "INFO_VERSION", 7)
    for module in (records, hardware, manifests):
        monkeypatch.setattr(module, "VERSION", 7)
    assert parse(["--config", str(V1 / "config.yaml")]).problems == []
    assert TokenFile(str(V1 / "tokens_text_document")).info
    assert len(list(records.read(V1 / "metrics.jsonl"))) == 20
    assert hardware.find(str(V1 / "gpu.yaml")).tflops == 362
    assert manifests.read(OLDEST_CHECKPOINT).version == 1


def test_each_flag_that_a_checkpoint_may_lack_has_the_value_of_its_time():
    stored = json.loads((OLDEST_CHECKPOINT / manifests.FILE).read_text())["flags"]
    assert WHEN_ABSENT.keys() == schema.FLAGS.keys() - stored.keys(), "add it to checkpoint/earlier_flags.py"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda content: content["flags"].update(alibi_slopes=True), "this release lacks: --alibi-slopes"),
        (lambda content: content["flags"].update(normalization="L2Norm"), "this release lacks: --normalization L2Norm"),
        (lambda content: content.update(adapters=[]), "this release lacks: adapters"),
        (lambda content: content.update(version=99), "has format version 99"),
    ],
)
def test_a_checkpoint_of_a_later_release_is_refused_by_name(tmp_path, change, expected):
    path = shutil.copytree(OLDEST_CHECKPOINT, tmp_path / "iter_0000004")
    content = json.loads((path / manifests.FILE).read_text())
    del content["checksum"]
    change(content)
    (path / manifests.FILE).write_text(json.dumps(content | {"checksum": manifests._own_checksum(content)}))
    with pytest.raises(InputError, match=expected):
        manifests.read(path)


def test_a_branch_of_the_second_release_goes_on_with_its_own_curve(tmp_path, monkeypatch):
    """It wrote `fixtures/v2`: version 2 of the checkpoint and of the token metadata, and version 1 of parent.json."""
    monkeypatch.chdir(shutil.copytree(V1.with_name("v2"), tmp_path / "v2"))
    expected = json.loads(Path("expected.json").read_text())
    assert (manifests.read(Path("branch/iter_0000004")).version, TokenFile("p_text_document").info.bos) == (2, 1)
    run = train(expected["flags"])
    for field in ("loss", "grad_norm", "valid_loss"):
        assert run.values(field) == pytest.approx(expected[field], rel=1e-5), field
    assert run.values("valid_data") == expected["valid_data"]
    assert run.events("start")[0]["parent"] == expected["parent"]


def test_a_released_run_goes_on_without_its_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1.with_name("v2"), tmp_path / "v2"))
    expected, run = json.loads(Path("expected.json").read_text()), train({"load": "branch", "save": "branch"})
    assert run.values("loss") == pytest.approx(expected["loss"], rel=1e-5)
    assert run.values("valid_data") == expected["valid_data"]
    assert "that this run has held out" in refusal({"load": "branch/iter_0000004", "split": "10,0,0"})


def test_a_released_run_that_would_now_be_refused_or_be_another_model_goes_on_with_its_own_curve(tmp_path, monkeypatch):
    """The second release wrote `fixtures/v2-unsafe`, with each setting whose default or verdict has changed since."""
    monkeypatch.chdir(shutil.copytree(V1.with_name("v2-unsafe"), tmp_path / "v2"))
    expected = json.loads(Path("expected.json").read_text())
    run = train(expected["flags"])
    for field in ("loss", "grad_norm", "valid_loss"):
        assert run.values(field) == pytest.approx(expected[field], rel=1e-5), field
    assert "warning: the model has trained on tokens of t" in run.output
    assert "warning: --adam-beta2 0.999 is too close to 1" in run.output


def test_version_3_of_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1.with_name("v3"), tmp_path / "v3"))
    expected, flags = json.loads(Path("expected.json").read_text()), {"load": "run", "save": "run", "plugin": "p.py"}
    data_command("merge", "--input", "t", "v", "--output-prefix", "both")
    assert "that this run has held out of v" in refusal(flags | {"train_data_path": "both"})
    run = train(flags)
    for field in ("loss", "grad_norm", "valid_loss"):
        assert run.values(field) == pytest.approx(expected[field], rel=1e-5), field
    assert sorted(path.name for path in Path("run").glob("iter_*")) == [f"iter_000000{n}" for n in (2, 4, 5)]
    Path("p.py").write_text(Path("p.py").read_text().replace("square", "abs"))
    assert "p.py has been edited" in refusal(flags)


def test_version_4_of_the_checkpoint_and_3_of_the_token_metadata_with_a_mask_and_origins(monkeypatch):
    """Its run has changed --seq-length within an epoch of text and of packed chats, and goes on into the next."""
    monkeypatch.chdir(V1.with_name("v4"))
    run = train({"load": "run"})
    for field, expected in json.loads(Path("expected.json").read_text()).items():
        assert run.values(field) == pytest.approx(expected, rel=1e-5), field
    assert "c.jsonl:" in data_command("inspect", "c_messages_document")


def test_version_5_of_the_checkpoint_and_the_events_that_a_replay_reads(tmp_path, monkeypatch):
    """Its recipe has muP, is in the second of three phases, and has yet to meet a skip and an excluded document."""
    shutil.copytree(V1.with_name("v4"), tmp_path / "v4")
    monkeypatch.chdir(shutil.copytree(V1.with_name("v5"), tmp_path / "v5"))
    assert "The replay gave the logged figures" in command("explain", "run", "--iteration", 3)
    run = train({"load": "run", "save": "run"})
    for field, expected in json.loads(Path("expected.json").read_text()).items():
        assert run.values(field) == pytest.approx(expected, rel=1e-5), field
