"""A real SLURM of two nodes, with its own munge, in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.harness import ROOT
from tests.namespace import Namespace

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
KillWait=5
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=n1,n2 Default=YES State=UP
PartitionName=urgent Nodes=n1,n2 State=UP PriorityTier=10
"""


def until(condition, explain, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            pytest.fail(explain())
        time.sleep(0.1)
    return result


class Cluster:
    def __init__(self):
        # Not under pytest's folders: a socket's path must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm"))
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "SBATCH"))}
        self.env |= {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self.env |= {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "WANDB_MODE": "offline"}
        self._daemons = []
        self._namespace = Namespace()
        self._enter = self._namespace.enter

    def start(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=os.uname().nodename.split(".")[0]))
        # SLURM counts a GPU only if it has a device file. Any will do.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o400)
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        self._spawn(
            "munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())
        )
        until((folder / "munge.socket").exists, self.logs, 20)
        self._spawn("slurmctld", "-D")
        for node in ("n1", "n2"):
            self._spawn("slurmd", "-D", "-N", node)
        until(lambda: self.run("sinfo", "-hNp", "all", "-o%t", check=False).split() == ["idle"] * 2, self.logs, 60)

    def _spawn(self, *argv):
        with open(self.folder / f"{argv[0]}.out", "a") as log:
            self._daemons.append(subprocess.Popen([*self._enter, *argv], env=self.env, stdout=log, stderr=log))

    def logs(self):
        return "\n".join(f"{path.name}:\n{path.read_text()[-600:]}" for path in self.folder.glob("*.out"))

    def run(self, *argv, cwd=None, env=None, check=True):
        done = subprocess.run(
            [*self._enter, *map(str, argv)], env=self.env | (env or {}), cwd=cwd, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def submit(self, script, options, argv, folder, **env):
        output = ["--parsable", "--output", "job.log"]
        number = self.run("sbatch", *output, *options, ROOT / "slurm" / script, *argv, cwd=folder, env=env)
        return Job(self, number, folder / "job.log")

    def processes(self):
        """Those of this cluster's jobs, known by their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                env = process.environ()
                if env.get("SLURM_CONF") == self.env["SLURM_CONF"] and "SLURM_JOB_ID" in env:
                    found.append((process, env))
        return found

    def stop(self):
        for process, _ in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for daemon in reversed(self._daemons):
            daemon.terminate()
            try:
                daemon.wait(10)
            except subprocess.TimeoutExpired:
                daemon.kill()
        self._namespace.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Job:
    def __init__(self, cluster, number, log):
        self.cluster, self.number, self._log = cluster, number, log

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        return self.cluster.run("squeue", "-h", "-t", "all", "-j", self.number, "-O", name).split()

    def until(self, condition):
        return until(condition, lambda: self.log + self.cluster.logs())

    def rank(self, rank):
        return next(
            p for p, env in self.cluster.processes() if env.get("SLURM_STEP_ID") and env["SLURM_PROCID"] == str(rank)
        )

    def end(self):
        """Its last state, and how often it was requeued. No process may outlive it."""
        self.until(lambda: not {"PENDING", "RUNNING", "COMPLETING", "CONFIGURING"} & set(self.field("State")))
        until(lambda: not self.cluster.processes(), lambda: f"left behind: {self.cluster.processes()}", 15)
        return self.field("State")[0], int(self.field("RestartCnt")[0])
