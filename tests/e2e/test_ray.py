import re
import shutil
import signal
from dataclasses import replace

import pytest
import yaml

from megatron_ext.checkpoint.folder import Folder
from megatron_ext.elastic.order import Order, check_node, view_of
from megatron_ext.elastic.sizes import Sizes, fill
from megatron_ext.job.layouts import Checked
from megatron_ext.planner import hardware
from tests import namespace, recipes, wandb_files
from tests.harness import GPT, ROOT, argv_of, assert_same_run, command, one_process, write_tokens
from tests.processes import Process
from tests.ray_cluster import KEYS, RayCluster, RayJob

FLAGS = GPT | {"train_iters": 60, "lr": 2e-4}
ELASTIC = FLAGS | {"micro_batch_size": None, "save": "ckpt", "save_interval": 2, "keep_checkpoints": 2}
# While there is a file named `slow`, a microbatch takes half a second. A file named `crash` ends it.
PLUGIN = """
import os, time
from megatron_ext import Plugin

plugin = Plugin("pace")

@plugin.metric("pace")
def pace(log_sum, picked):
    assert "GLOO_OF_THE_DRIVER" in os.environ, "gloo's variables are passed on"
    assert not os.path.exists("crash"), "the planted crash"
    time.sleep(0.5 * os.path.exists("slow"))
    return picked
"""


@pytest.fixture
def cluster(tmp_path):
    namespace.require()
    (tmp_path / "pace.py").write_text(PLUGIN)
    cluster = RayCluster()
    yield cluster
    cluster.stop()


@pytest.mark.slow
@pytest.mark.alone
def test_a_job_follows_its_nodes_on_one_curve(cluster, tmp_path):
    (tmp_path / "slow").touch()
    cluster.tell("add first")
    cluster.tell("add second")
    model = FLAGS | {"lr_decay_style": "constant", "eval_interval": 55}
    phases = [{"name": "a", "train_iters": 55}, {"name": "b", "train_iters": 5}]
    recipe = recipes.write(tmp_path / "recipe.yaml", model | ELASTIC, phases)
    job = RayJob(cluster, tmp_path, {"config": recipe, "plugin": "pace.py", "wandb_project": "test"})
    job.trains(1)
    cluster.rank(3).parent().kill()
    job.trains(2)
    cluster.tell(f"remove {cluster.rank(0).environ()['NODE']}")
    job.trains(3)
    cluster.tell("add third")
    job.trains(4, 1)
    (tmp_path / "slow").unlink()
    job.end(0)

    assert re.findall(r"ray: starting (\d) CPU ranks on (\d)", job.log) == [
        ("4", "2"),
        ("4", "2"),
        ("2", "1"),
        ("4", "2"),
    ]
    assert "were lost" in job.log
    assert job.log.count("Gbit/s between nodes") == 4  # the last phase tells it again
    assert "to grow from 2 to 4 ranks" in job.log
    assert all(start["iteration"] > 1 for start in job.events("start")[1:])
    assert_same_run(job, one_process(model))
    ids, _, rows = wandb_files.read(tmp_path / "ckpt")
    assert len(ids) == 1
    assert rows[-1]["iteration"] == FLAGS["train_iters"]
    assert not list((tmp_path / "ckpt").glob(".ray-*"))


@pytest.mark.slow
@pytest.mark.alone
def test_the_ways_in_which_a_job_ends_early(cluster, tmp_path):
    """In one test, since a cluster takes long to start."""
    flags = ELASTIC | {"plugin": "pace.py", "load": "ckpt"}

    job = RayJob(cluster, tmp_path, flags, "--min-ranks", 2)
    job.until(lambda: "waiting, as the cluster has room for 0 ranks, and --min-ranks is 2" in job.log)
    (marker,) = (tmp_path / "ckpt").glob(".ray-*")
    marker.unlink()
    cluster.tell("add only")
    assert "does not see the driver's --save ckpt" in job.end(2).log
    assert "starting" not in job.log

    # Only the trainer itself finds this one.
    folder = Folder(str(tmp_path / "ckpt"))
    folder.lock()
    job = RayJob(cluster, tmp_path, flags, "--max-ranks", 1).end(2)
    folder.unlock()
    assert job.log.count("ray: starting") == job.log.count("in use by another job") == 1

    (tmp_path / "slow").touch()
    job = RayJob(cluster, tmp_path, flags | {"save_interval": 100}, "--max-ranks", 1)
    job.trains(1, 1)
    assert KEYS.items() <= cluster.rank(0).environ().items()
    job.driver.send_signal(signal.SIGINT)
    job.end(0)
    saved = (tmp_path / "ckpt/latest_checkpointed_iteration.txt").read_text().strip()
    assert f"ray: stopped; iteration {saved} is saved" in job.log
    assert len(job.values("loss")) == int(saved) < 100

    (tmp_path / "crash").touch()
    job = RayJob(cluster, tmp_path, flags, "--max-ranks", 1, "--max-tries", 2).end(1)
    assert job.log.count("ray: starting") == job.log.count("AssertionError: the planted crash") == 2
    assert "2 starts in a row saved nothing new" in job.log

    shown = cluster.all_that_it_shows() | {"the job's log": job.log.encode()}
    assert all(name in shown["tables"] for name in (b"Node.start", b"check_node")) and any(
        "raylet" in name for name in shown
    )
    assert [name for name, content in shown.items() if any(key.encode() in content for key in KEYS.values())] == []


@pytest.mark.parametrize(
    ("flags", "words", "expected"),
    [
        ({"lr": None}, [], "--lr"),
        ({"global_batch_size": None}, [], "--global-batch-size"),
        ({"nproc": 2}, [], "give --max-ranks instead"),
        ({}, ["--min-ranks", 3, "--max-ranks", 2], "--max-ranks 2 is below --min-ranks 3"),
        ({}, ["--min-ranks", 7, "--max-ranks", 7], "no number of ranks from 7 to 7"),
        ({"mock_data": None, "data_path": "absent"}, [], "absent.idx"),
        ({}, [], "--address nowhere is neither"),
    ],
)
def test_wrong_flags_are_refused_before_the_cluster_is_asked(flags, words, expected):
    assert expected in command("ray", *argv_of(FLAGS | flags), "--address", "nowhere", *words, status=2)


def test_a_node_with_other_files_is_told_apart(tmp_path, monkeypatch):
    flags = FLAGS | {"mock_data": None, "data_path": "tokens", "split": "1,0,0", "eval_iters": 0, "save": "ckpt"}
    order = Order("ray-1", [*argv_of(flags), "--config", "job.yaml"], str(tmp_path / "driver"), {}, 1)
    nodes = {"driver": (1, 7), "same": (1, 7), "tokens": (2, 7), "config": (1, 8), "save": (1, 7)}
    for name, (token, seed) in nodes.items():
        (tmp_path / name / "ckpt").mkdir(parents=True)
        write_tokens(tmp_path / name / "tokens", [[token] * 500] * 4)
        (tmp_path / name / "job.yaml").write_text(f"seed: {seed}\n")
        if name != "save":
            (tmp_path / name / order.marker("ckpt")).touch()
    monkeypatch.chdir(order.folder)
    expected = view_of(order, order.prepare()[0])

    def problem(name):
        return (
            Process(lambda: print(check_node(replace(order, folder=str(tmp_path / name)), expected).problem))
            .wait()
            .output
        )

    assert problem("same") == "\n"
    assert "other token files" in problem("tokens")
    assert "another --config file" in problem("config")
    assert "does not see the driver's --save" in problem("save")
    assert "No such file" in problem("absent")


def test_no_message_about_an_order_shows_its_keys():
    assert KEYS["HF_TOKEN"] not in repr(Order("ray-1", [], "", KEYS, 1))


def test_it_takes_as_many_ranks_as_the_batch_and_the_memory_allow():
    held = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "context_parallel_size": 1}
    sizes = Sizes([Checked("", GPT | held | {"micro_batch_size": 1}, 203, [])], 1, None)
    assert sizes.place({"a": 4, "b": 4, "c": 3}, None) == {"a": 3, "b": 3}
    assert fill({"a": 2, "b": 8, "c": 8}, 17) == {"b": 8, "c": 8, "a": 1}
    large = {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "seq_length": 2048, "bf16": True}
    sizes = Sizes([Checked("", large | {"global_batch_size": 64, "cpu_offload": False}, 32_000, [])], 1, 16)
    assert sizes.place({"a": 2}, hardware.find("a100-40gb")) == {}
    assert sizes.place(dict.fromkeys("abc", 8), hardware.find("a100-40gb")) == {"a": 8, "b": 8}


def test_the_kuberay_example_has_sound_flags(tmp_path):
    """With its files in place, all that it lacks is a cluster."""
    shutil.copy(ROOT / "examples/llama3-8b.yaml", tmp_path)
    write_tokens(tmp_path / "web_text_document", [list(range(9000))] * 1000)
    job = yaml.safe_load((ROOT / "examples/kuberay/job.yaml").read_text())
    _, *argv = job["spec"]["entrypoint"].replace("/training", str(tmp_path)).split()
    without_tokenizer = ["--tokenizer-type", "NullTokenizer", "--tokenizer-model", ""]
    output = command(*argv, *without_tokenizer, "--address", "nowhere", status=2)
    assert re.findall("error: .{20}", output) == ["error: --address nowhere is"]


def test_the_kuberay_example_starts_on_its_least_ranks_and_leaves_time_to_save():
    job = yaml.safe_load((ROOT / "examples/kuberay/job.yaml").read_text())["spec"]
    (workers,) = job["rayClusterSpec"]["workerGroupSpecs"]
    gpus = int(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert f"--min-ranks {workers['replicas'] * gpus} " in job["entrypoint"]
    assert int(yaml.safe_load(job["runtimeEnvYAML"])["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"]) >= 300
