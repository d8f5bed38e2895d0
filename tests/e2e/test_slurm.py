"""The sbatch scripts, against real SLURM daemons."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_ext.runtime.ranks import Ranks, first_host, from_environment
from tests import cluster as clusters
from tests import namespace, recipes, wandb_files
from tests.harness import GPT, ROOT, Recorded, argv_of, assert_same_run, data_command, layout, one_process

FOUR_RANKS = ["--nodes", 2, "--ntasks-per-node", 2]
TP_AND_PP = layout(tp=2, pp=2, vpp=2, zero=1, nproc=None)


@pytest.fixture(scope="module")
def cluster():
    namespace.require("slurmctld", "slurmd", "sbatch", "munged")
    cluster = clusters.Cluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "a b 'c' \"d\" $(touch ran) $HOME").mkdir()
    yield path
    assert not list(tmp_path.rglob("ran"))


def reach(job, run, iteration):
    job.until(lambda: max(run.values("iteration"), default=0) >= iteration)


@pytest.mark.slow
def test_one_submission_runs_a_recipe_through_a_preemption_and_a_crash(cluster, folder):
    model = GPT | {"train_iters": 60, "lr": 3e-4, "lr_decay_style": "constant", "eval_interval": 10}
    phases = [{"name": "a", "train_iters": 10}, {"name": "b", "train_iters": 40}, {"name": "c", "train_iters": 10}]
    phases[2] |= layout(tp=2, zero=3, nproc=None)
    flags = {"config": recipes.write(folder / "recipe.yaml", model | TP_AND_PP, phases)}
    flags |= {"save": folder / "ckpt", "save_interval": 5, "async_save": True}
    flags |= {"metrics_file": folder / "m.jsonl", "wandb_project": "test", "wandb_exp_name": folder.name}
    # The variable hides the job from squeue, and the one task of `check` cannot have all four GPUs.
    job = cluster.submit("train.sbatch", [*FOUR_RANKS, "--gpus", 4], argv_of(flags), folder, SQUEUE_PARTITION="urgent")
    reach(job, run := Recorded(folder / "m.jsonl"), 3)
    cluster.run("scancel", "--signal", "USR2", "--batch", job.number)
    job.until(lambda: len(run.events("start")) == 2)
    reach(job, run, max(13, run.events("start")[1]["iteration"] + 7))
    job.rank(3).kill()

    assert job.end() == ("COMPLETED", 2), job.log
    assert "on a signal" in job.log
    assert run.events("start")[-1]["layout"].endswith("DP 2, ZeRO stage 3")
    assert "rank 3 on n2 is dead or frozen" in job.log
    assert_same_run(run, one_process(model))
    ids, config, rows = wandb_files.read(folder / "ckpt")
    assert (len(ids), config["wandb_exp_name"]) == (1, folder.name)
    assert list({row["iteration"]: row["lm loss"] for row in rows if "lm loss" in row}.values()) == run.values("loss")
    assert not list(folder.glob(".slurm*"))


@pytest.mark.slow
def test_an_array_task_requeues_only_itself_though_squeue_times_out(cluster, folder):
    (programs := folder.parent / "bin").mkdir()
    (programs / "squeue").write_text(
        f'#!/bin/sh\nrmdir {programs}/failed 2>/dev/null && exec {shutil.which("squeue")} "$@"\n'
        f'mkdir {programs}/failed; echo "Socket timed out on send/recv operation" >&2; exit 1\n'
    )
    (programs / "squeue").chmod(0o755)
    # The last task has the array's own number. Only it stops early.
    for task, stop in enumerate(("null", 3)):
        (folder / f"{task}.yaml").write_text(f"exit-interval: {stop}\n")
    (programs / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@" --config "$SLURM_ARRAY_TASK_ID.yaml"\n')
    (programs / "python").chmod(0o755)
    (folder / "c.yaml").write_text("save: c$SLURM_ARRAY_TASK_ID\n")
    argv, env = [*argv_of(GPT | {"train_iters": 5}), "--config", "c.yaml"], {"PYTHON": str(programs / "python")}
    env |= {"PATH": f"{programs}:{os.environ['PATH']}", "CHECK": "0"}
    job = cluster.submit("train.sbatch", ["--array", "0-1", "--ntasks", 1], argv, folder, **env)
    job.end()
    assert sorted(job.field("RestartCnt")) == ["0", "1"], job.log
    assert len(list(folder.glob("c[01]/iter_0000005"))) == 2


@pytest.mark.slow
def test_a_job_that_is_preempted_by_cancel_is_requeued_though_it_cannot_save_in_time(cluster, folder):
    flags = GPT | {"train_iters": 10**6, "save": folder / "ckpt", "metrics_file": folder / "m.jsonl"}
    job = cluster.submit("train.sbatch", ["--ntasks", 1], argv_of(flags), folder, CHECK="0")
    reach(job, Recorded(folder / "m.jsonl"), 2)
    # A pipe that nobody reads, in the place of its next files, holds the save up for good.
    (rank := job.rank(0)).suspend()
    reached = Recorded(folder / "m.jsonl").values("iteration")[-1]
    for iteration in range(reached, reached + 500):
        (partial := folder / f"ckpt/.iter_{iteration:07}.partial").mkdir()
        os.mkfifo(partial / "__0_0.distcp")
    rank.send_signal(signal.SIGUSR1)
    rank.resume()
    cluster.run("sbatch", "--partition", "urgent", *FOUR_RANKS, "--output", "/dev/null", "--wrap", "true")
    job.until(lambda: job.field("RestartCnt") == ["1"])
    assert "ended by SLURM" in job.log
    assert not list(folder.glob("ckpt/iter_*"))
    cluster.run("scancel", job.number)
    job.end()


@pytest.mark.slow
def test_a_wrong_flag_is_not_requeued(cluster, folder):
    argv = argv_of(GPT | {"tensor_model_parallel_size": 3})
    job = cluster.submit("train.sbatch", ["--nodes", 2, "--gpus", 4], argv, folder)
    assert job.end() == ("FAILED", 0)
    assert job.log.count("needs a multiple of 3 ranks") == 1
    assert "has 2 GPUs for 1 tasks" in job.log


@pytest.mark.slow
def test_scancel_saves_and_is_not_requeued(cluster, folder):
    flags = GPT | {"train_iters": 10**6, "save": folder / "ckpt", "metrics_file": folder / "m.jsonl"}
    job = cluster.submit("train.sbatch", ["--ntasks", 1], argv_of(flags), folder)
    reach(job, Recorded(folder / "m.jsonl"), 2)
    cluster.run("scancel", job.number)
    assert job.end() == ("CANCELLED", 0), job.log
    assert list(folder.glob("ckpt/iter_*"))


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_a_job_without_progress_gives_up(cluster, folder):
    flags = GPT | {"train_iters": 10**6, "distributed_timeout_minutes": 0.15, "metrics_file": folder / "m.jsonl"}
    job = cluster.submit("train.sbatch", ["--nodes", 2, "--ntasks", 2], argv_of(flags), folder, MAX_TRIES="1")
    reach(job, Recorded(folder / "m.jsonl"), 30)
    job.rank(1).send_signal(signal.SIGSTOP)
    assert job.end() == ("FAILED", 0), job.log
    assert "rank 1 on n2 is dead or frozen" in job.log
    assert job.log.count("is dead or frozen") == 1
    assert "giving up" in job.log


@pytest.mark.slow
def test_preprocessing_as_an_array(cluster, folder, corpus):
    lines = corpus.text.read_text().splitlines(keepends=True)
    for number in range(3):
        (folder / f"{number}.jsonl").write_text(
            "".join(lines[number * len(lines) // 3 : (number + 1) * len(lines) // 3])
        )
    argv = [folder / "parts", "--input", folder, "--tokenizer-model", corpus.tokenizer, "--append-eod"]
    assert cluster.submit("preprocess.sbatch", ["--array", "0-1"], argv, folder).end()[0] == "COMPLETED"
    data_command("merge", "--input", folder / "parts", "--output-prefix", folder / "all")
    assert (folder / "all.bin").read_bytes() == Path(corpus.prefix + ".bin").read_bytes()
    next((folder / "parts").glob("part-00001*.idx")).unlink()
    assert "part 1 of 2" in data_command(
        "merge", "--input", folder / "parts", "--output-prefix", folder / "all", status=2
    )


@pytest.mark.slow
def test_the_selftest(cluster, folder):
    flags = argv_of(GPT | layout(tp=2, sp=True, nproc=None))
    job = cluster.submit("selftest.sbatch", ["--nodes", 2, "--ntasks", 2, "--gpus", 4], flags, folder)
    assert job.end() == ("COMPLETED", 0), job.log
    assert "equals one process" in job.log
    assert re.search(r"with --tp-comm-overlap, this job's layers run \d+\.\d\d times as fast", job.log)


def test_the_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("slurm/*"), *ROOT.glob("examples/*.sh"), ROOT / ".ci/run", *ROOT.glob("tests/*/*.sh")]
    done = subprocess.run([Path(sys.executable).with_name("shellcheck"), *scripts], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_ranks_from_slurms_variables():
    env = {"SLURM_STEP_NUM_TASKS": "7", "SLURM_PROCID": "6", "SLURM_LOCALID": "0", "SLURM_NODEID": "3"}
    env |= {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_STEP_NODELIST": "localhost,n[1-3]", "SLURM_JOB_ID": "41"}
    ranks = from_environment(env)
    assert (ranks.rank, ranks.size, ranks.local_size, ranks.address) == (6, 7, 1, "localhost")
    assert ranks.port != from_environment(env | {"SLURM_JOB_ID": "42"}).port
    enroot = {"RANK": "2", "WORLD_SIZE": "7", "LOCAL_RANK": "0", "MASTER_ADDR": "n1", "MASTER_PORT": "99"}
    ranks = from_environment(env | enroot | {"SLURM_PROCID": "2", "SLURM_NODEID": "1"})
    assert (ranks.rank, ranks.local_size, ranks.launcher, ranks.address, ranks.port) == (2, 2, "srun", "n1", 99)
    assert from_environment(env | enroot | {"LOCAL_WORLD_SIZE": "8"}).launcher == "torchrun"
    mpi = {
        f"OMPI_COMM_WORLD_{name}": n
        for name, n in {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}.items()
    }
    assert from_environment(mpi | {"MASTER_ADDR": "n1", "MASTER_PORT": "99"}) == Ranks(5, 8, 1, 4, "mpirun", "n1", 99)
    assert from_environment({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}).size == 1
    assert first_host("rack[2-3]-gpu[07,09-11],x1") == "rack2-gpu07"
