"""Checkpoints on a real S3 server. Every process that is given a URL runs in the server's network namespace."""

import json
import os
import shutil
import signal
import sys
import time
from itertools import count
from pathlib import Path

import pytest

from megatron_ext.checkpoint import lease, manifest
from megatron_ext.common import objects, places
from megatron_ext.common.objects import retries, streams
from megatron_ext.data.cache import Cache
from megatron_ext.data.sampler import Sampler
from megatron_ext.job import prepare
from megatron_ext.training.persistence import saver
from tests import recipes
from tests.e2e.test_restarts import GUARDED, spoil_bad_batches
from tests.harness import GPT, LLAMA, ROOT, Training, argv_of, assert_same_run, command, layout, one_process, train
from tests.object_store import BUCKET, KEY, NOBODY, SECRET
from tests.processes import Process

pytestmark = pytest.mark.slow
RUN = f"{BUCKET}/runs/one"
OWN = {"save": RUN, "load": RUN}
SMALL = GPT | {"num_layers": 2}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def client(store, *patches, **variables):
    def before():
        store.enter(**variables)
        for patch in patches:
            patch()

    return before


def folders(store, url=RUN):
    return sorted({name.partition("/")[0] for name in store.names(url) if "iter_" in name})


def killed_before(url_part, ready=lambda: True):
    """The whole job, as one of its processes is about to store the first such object."""

    def patch():
        real = objects.put

        def put(url, *args, **options):
            if url_part in url:
                while not ready():
                    time.sleep(0.01)
                os.killpg(0, signal.SIGKILL)
            return real(url, *args, **options)

        objects.put = objects.operations.put = put

    return patch


def killed(flags, before):
    run = Training(flags, before)
    assert run.end() == -signal.SIGKILL, run.output
    run.kill()
    return run


def test_kills_in_saves_another_layout_and_an_outage_leave_the_curve_as_it_is(store, corpus):
    """The tokens are on the server too. With no cache and no reading ahead, the outage meets the loader as well."""
    store.upload(Path(corpus.prefix).parent, f"{BUCKET}/data")
    local = GPT | corpus.flags
    flags = local | OWN | {"save_interval": 2, "keep_checkpoints": 2, "metrics_file": "m.jsonl"}
    flags |= {"data_path": f"{BUCKET}/data/p_text_document", "num_workers": 0}
    among_tensors = killed_before("iter_0000004/__1_", ready=objects.ObjectPath(f"{RUN}/iter_0000004").is_dir)
    runs = [killed(flags | layout(dp=2, zero=1), client(store, among_tensors))]
    assert [name[:17] for name in store.names(RUN) if name.startswith("iter_0000004")] == ["iter_0000004/__0_"]
    runs.append(killed(flags | layout(tp=2), client(store, killed_before(f"iter_0000006/{manifest.FILE}"))))
    assert "iter_0000006/.metadata" in store.names(RUN)
    assert "iter_0000006" not in command("inspect", RUN, before=store.enter)
    assert "holds no checkpoint" in command("inspect", f"{RUN}/iter_0000006", status=2, before=store.enter)

    def await_the_outage():
        Cache.look_up = Cache._keep = lambda *_: None
        shutil.rmtree(places.private_folder())
        real_write, real_read, reads = saver.write_pieces, Sampler.samples, count(1)

        def wait():
            while not Path("down").exists():
                time.sleep(0.01)

        def write(*args):
            Path("saving").touch()
            wait()
            return real_write(*args)

        def read(*args):
            if next(reads) == 3:  # the first after that save
                wait()
            return real_read(*args)

        saver.write_pieces, Sampler.samples = write, read

    run = Training(flags | layout(pp=2, async_save=True), client(store, await_the_outage))
    run.until(Path("saving").exists)
    store.stop()
    Path("down").touch()
    time.sleep(30)
    store.start()
    run.wait()
    assert_same_run(run, one_process(local))
    assert f"resumes after {RUN}/iter_0000002" in runs[1].output and f"resumes after {RUN}/iter_0000004" in run.output
    assert not any(word in one.output for one in (*runs, run) for word in ("damaged", "set aside", "could not"))
    assert folders(store) == ["iter_0000008", "iter_0000010"]

    store.download(RUN, "copy")
    assert "checksums match" in command("inspect", "copy")


def test_an_outage_that_outlasts_the_patience_ends_the_run_with_its_cause(store):
    def impatient():
        retries.PATIENCE_SECONDS = 1

    run = Training(SMALL | OWN | {"save_interval": 2, "train_iters": 10**6}, client(store, impatient)).reach(3)
    store.stop()
    assert "2 saves in a row failed" in run.wait(1).output
    assert "does not answer" in run.output and "Traceback" not in run.output
    store.start()
    assert "checksums match" in command("inspect", RUN, before=store.enter)


def test_a_wrong_setup_gets_one_error_that_shows_no_secret(store):
    def refused(url=RUN, patch=lambda: None, status=2, flags=("save", "load"), **variables):
        run = train(SMALL | dict.fromkeys(flags, url), status, client(store, patch, **variables))
        assert not any(secret in run.output for secret in (SECRET, KEY, "hush", "Traceback")), run.output
        assert len(flags) > 1 or len(run.output.splitlines()) == 1, run.output
        return run.output

    def impatient():
        retries._FIRST_PATIENCE_SECONDS = 0.5

    for flags in (["save"], ["load"], ["save", "load"]):
        output = refused(flags=flags, AWS_SECRET_ACCESS_KEY="hush")
        assert output.startswith(f"error: {RUN}: ") and "refuses the credentials" in output and output.count("\n") == 1
    wrong_key = client(store, AWS_ACCESS_KEY_ID="hush")
    assert command("check", *argv_of(SMALL | OWN), status=2, before=wrong_key).count("\n") == 1
    for words, options in {
        "has no such bucket": {"url": "s3://absent/run"},
        "no credentials were found": {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None},
        "AWS_SECRET_ACCESS_KEY holds a line break": {"AWS_SECRET_ACCESS_KEY": "hush\n"},
        "does not answer; check AWS_ENDPOINT_URL": {"AWS_ENDPOINT_URL": NOBODY, "patch": impatient},
        "AWS_ENDPOINT_URL must be like": {"AWS_ENDPOINT_URL": NOBODY.replace("//", "//me:hush@")},
        "--load s3://... holds a user": {"url": "s3://me:hush/hush@bucket/run"},
        "a password or a query": {"url": f"{RUN}?X-Amz-Signature=hush"},
        "megatron-ext[object-storage]": {"patch": lambda: sys.modules.update(obstore=None)},
    }.items():
        assert words in refused(flags=["load"], **options)
    assert "hush" not in command("train", "--save", "a", "s3://me:hush@bucket", status=2, before=store.enter)
    assert store.names(BUCKET) == os.listdir() == []


def test_a_second_job_stays_out_until_the_first_freezes_which_then_commits_nothing(store):
    def on_a_node_of_its_own():
        lease._RENEWAL_SECONDS, lease.this_kernel = 0.3, lambda: str(os.getpid())

    def freeze_in_a_save():
        real = saver.write_pieces

        def write(*args):
            while not Path("freeze").exists():
                time.sleep(0.01)
            if not Path("thawed").exists():
                os.kill(os.getpid(), signal.SIGSTOP)
            return real(*args)

        saver.write_pieces = write

    flags, before = SMALL | OWN | {"save_interval": 2, "train_iters": 4}, client(store, on_a_node_of_its_own)
    first = Training(flags | {"lr": 1e-4}, client(store, on_a_node_of_its_own, freeze_in_a_save)).reach(2)
    assert f"in use by another job (process {first.pid} " in train(flags, 2, before).output
    assert "in use by another job" in command("check", *argv_of(flags), status=2, before=before)
    Path("freeze").touch()
    train(flags, before=before)
    Path("thawed").touch()
    os.kill(first.pid, signal.SIGCONT)
    assert "has taken it over" in first.wait(1).output
    for checkpoint in ("iter_0000002", "iter_0000004"):
        store.download(f"{RUN}/{checkpoint}", checkpoint)
        assert "checksums match" in command("inspect", checkpoint)
        assert manifest.read(Path(checkpoint)).flags["lr"] == GPT["lr"]


def test_a_rewind_loses_nothing_and_a_damaged_checkpoint_is_passed_over(store):
    def copies_pass_through_the_ranks():
        streams._LARGEST_COPY = 10_000

    flags = SMALL | OWN | layout(dp=2, zero=1) | {"save_interval": 3, "save_wgrads_interval": 5}
    whole = train(flags, before=store.enter)
    store.download(RUN, "before")
    rewind = flags | {"ckpt_step": 6, "lr": 1e-4}
    killed(rewind, client(store, killed_before(".iter_0000010.unfinished")))
    killed(rewind, client(store, copies_pass_through_the_ranks, killed_before("iter_0000010.superseded-2/__1")))
    assert f"set aside as {RUN}/iter_0000009.superseded" in train(rewind, before=store.enter).output
    store.download(RUN, "after")
    for name in ("iter_0000009.superseded", "iter_0000010.superseded", "iter_0000010.superseded-2"):
        ours, theirs = (
            {file.name: file.read_bytes() for file in Path(folder).iterdir()}
            for folder in (f"after/{name}", f"before/{name[:12]}")
        )
        assert ours == theirs
    assert sorted(os.listdir("after/wgrads")) == ["iter_0000005", "iter_0000010"]
    assert not list(Path("after").glob(".iter*"))

    file = next(Path("after/iter_0000010").glob("__1_*"))
    file.write_bytes((content := file.read_bytes())[:-2000] + bytes([content[-2000] ^ 1]) + content[-1999:])
    store.upload(file, f"{RUN}/iter_0000010/{file.name}")
    output = train(rewind, before=store.enter).output
    assert f"{RUN}/iter_0000010 is damaged ({file.name} fails its checksum), so iter_0000009 is used" in output
    assert "iter_0000010.damaged" in folders(store)

    store.take_requests()
    Process(lambda: prepare(argv_of(OWN)) and 0, store.enter).wait()
    assert len(store.take_requests()) <= 6, "each rank makes these"
    further = train({"load": f"{RUN}/iter_0000009.superseded"}, before=store.enter)
    assert further.values("loss") == pytest.approx(whole.values("loss")[9:], rel=1e-5)
    fetched = [one.target for one in store.take_requests() if one.method == "GET" and ".distcp" in one.target]
    assert len(fetched) == len(set(fetched)) == 2


def test_a_checkpoint_of_megatron_has_no_manifest_and_is_read_all_the_same(store):
    store.upload(ROOT / "tests/fixtures/megatron-0.21", RUN)
    assert "not ours; --finetune takes its weights" in command("inspect", RUN, before=store.enter)
    flags = {"finetune": True, "mock_data": True, "micro_batch_size": 2, "train_iters": 3, "lr": 1e-3}
    flags |= {"vocab_size": 127}
    local = train(flags | {"load": ROOT / "tests/fixtures/megatron-0.21"})
    assert_same_run(train(flags | {"load": RUN}, before=store.enter), local, loss=0, norm=0)


def test_rollbacks_go_as_on_disk(store):
    flags = GUARDED | {"save_interval_in_mins": 1e-6, "keep_checkpoints": 2}
    local = train(flags | {"save": "c"}, before=spoil_bad_batches)
    run = train(flags | OWN, before=client(store, spoil_bad_batches))
    assert len(run.events("rollback")) == 2
    assert_same_run(run, local, loss=0, norm=0)
    assert folders(store) == sorted(path.name for path in Path("c").glob("iter_*"))


def test_branches_and_the_commands_take_urls_and_store_no_secret(store, corpus):
    def run(*argv):
        outputs.append(command(*argv, before=before))
        return outputs[-1]

    before, outputs = client(store, WANDB_MODE="offline"), []
    flags = LLAMA | corpus.flags | {"num_layers": 2, "save_interval": 2, "keep_checkpoints": 1, "train_iters": 6}
    outputs.append(train(flags | OWN | {"exit_interval": 2, "wandb_project": "p"}, before=before).output)
    branch = {"branch_from": RUN, "save": f"{BUCKET}/branch/", "metrics_file": "m.jsonl"}
    killed(branch, client(store, killed_before("iter_0000004/__0_")))
    whole = train(OWN, before=before)
    assert folders(store) == ["iter_0000002", "iter_0000006"]
    assert f"for the branch in {BUCKET}/branch" in run("inspect", RUN)
    run("average", RUN, f"{RUN}/iter_0000002", "--save", f"{BUCKET}/mean")
    assert train(branch, before=before).values("loss") == whole.values("loss")
    assert not any("KEEP" in name for name in store.names(RUN))

    store.download(RUN, "copy")
    run("export-hf", RUN, "--output", "model")
    run("export-hf", "copy", "--output", "same")
    assert all(file.read_bytes() == Path("same", file.name).read_bytes() for file in Path("model").iterdir())
    run("import-hf", "model", "--save", f"{BUCKET}/imported")
    tune = {"pretrained_checkpoint": f"{BUCKET}/imported", "save": f"{BUCKET}/tuned", "load": f"{BUCKET}/tuned"}
    tune |= {"data_path": corpus.prefix, "split": "8,1,1", "micro_batch_size": 2, "train_iters": 1, "lr": 1e-4}
    assert "a save" in run("check", *argv_of(tune))
    outputs.append(train(tune, before=before).output)
    run("export-hf", f"{BUCKET}/tuned", "--output", "tuned")
    assert train({"load": f"{BUCKET}/mean", "eval_only": True}, before=before).values("valid_loss")
    run("samples", "m.jsonl", "--load", RUN)
    run("plan", "--load", RUN, "--gpu", "h100-80gb", "--gpus", 2)

    store.download(BUCKET, "bucket")
    assert list(Path("wandb").glob("offline-run-*")) and not Path("s3:").exists()
    contents = [file.read_bytes() for file in Path().rglob("*") if file.is_file()] + [text.encode() for text in outputs]
    assert not any(secret.encode() in content for content in contents for secret in (KEY, SECRET))


def test_version_4_of_the_checkpoint_loads_by_its_box_checksums(store, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures/v4")
    assert Path("run/iter_0000003", manifest.BOX_CHECKSUMS).exists()
    store.upload("run", RUN)
    expected = json.loads(Path("expected.json").read_text())["loss"]
    assert train({"load": RUN}, before=store.enter).values("loss") == pytest.approx(expected, rel=1e-5)


def test_a_recipe_in_a_store_is_run_and_explained(store):
    model = SMALL | {"train_iters": 4, "lr_decay_style": "constant", "eval_interval": 2}
    recipe = recipes.write(Path("r.yaml"), model, [{"name": name, "train_iters": 2} for name in "ab"])
    run = train(OWN | {"config": recipe, "metrics_file": "m.jsonl"}, before=store.enter)
    assert_same_run(run, train(model), loss=0, norm=0)
    assert "to the last digit" in command("explain", RUN, "--iteration", 4, before=store.enter)
