"""Real Ray daemons, in a network namespace that has only loopback, with all of Ray's calls to the outside off."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.cluster import until
from tests.harness import ROOT, Recorded, argv_of
from tests.namespace import Namespace

# Made up. Only the driver has them.
KEYS = {"WANDB_API_KEY": "feedc0de" * 5, "HF_TOKEN": "hf_NotARealTokenOfAnyone"}


class RayCluster:
    def __init__(self):
        # Not under pytest's folders: a socket's path must be short.
        self.home = Path(tempfile.mkdtemp(prefix="ray"))
        # Without the file, Ray asks cloud metadata addresses. Without the last variable, it probes for its own.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "WANDB_", "HF_TOKEN"))
        }
        self.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        self.env |= {"HOME": str(self.home), "RAY_TMPDIR": str(self.home), "TMPDIR": str(self.home)}
        self.env |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
        self.namespace = Namespace()
        links = subprocess.check_output([*self.namespace.enter, "ip", "-brief", "link", "show", "up"], text=True)
        assert [line.split()[0] for line in links.splitlines()] == ["lo"]
        self._daemons = self.spawn("tests.ray_daemons", stdin=-1, stdout=-1, text=True)
        self.address = self._daemons.stdout.readline().strip()
        assert self.address, "Ray's head did not start"

    def spawn(self, module, *argv, env=None, **options):
        command = [*self.namespace.enter, sys.executable, "-m", module, *map(str, argv)]
        return subprocess.Popen(command, env=self.env | (env or {}), **options)

    def tell(self, line):
        print(line, file=self._daemons.stdin, flush=True)
        assert self._daemons.stdout.readline() == "done\n"

    def all_that_it_shows(self):
        """Its logs, and its head's tables, from which the state API and the dashboard answer."""
        self.tell(f"dump {self.home / 'tables'}")
        files = [path for path in self.home.rglob("*") if path.is_file()]
        return {str(path.relative_to(self.home)): path.read_bytes() for path in files}

    def processes(self):
        """All that this cluster has started, known by their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (env := process.environ()).get("RAY_TMPDIR") == str(self.home):
                    found.append((process, env))
        return found

    def of_jobs(self):
        """The ranks, and their children."""
        return [(process, env) for process, env in self.processes() if "MEGATRON_EXT_STATUS_FILE" in env]

    def rank(self, rank):
        ranks = [process for process, env in self.of_jobs() if env["RANK"] == str(rank)]
        return next(process for process in ranks if process.pid == os.getsid(process.pid))

    def stop(self):
        with suppress(subprocess.TimeoutExpired):
            self._daemons.communicate(timeout=20)
        for process, _ in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self._daemons.wait()
        self.namespace.close()
        shutil.rmtree(self.home, ignore_errors=True)


class RayJob(Recorded):
    def __init__(self, cluster, folder, flags, *options):
        super().__init__(folder / "metrics.jsonl")
        self.cluster, self._log = cluster, folder / "job.log"
        argv = ["ray", *argv_of(flags | {"metrics_file": self.metrics.name}), "--address", cluster.address, *options]
        env = {"WANDB_MODE": "offline", "GLOO_OF_THE_DRIVER": "1"} | KEYS
        with open(self._log, "w") as log:
            self.driver = cluster.spawn("megatron_ext", *argv, env=env, cwd=folder, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition):
        until(lambda: condition() or self.driver.poll() is not None, lambda: self.log, 240)
        assert condition(), self.log

    def trains(self, start, iterations=3):
        """Wait until the start of this number has made some iterations."""

        def steps():
            records = self.records
            starts = [place for place, record in enumerate(records) if record.get("event") == "start"]
            return sum("loss" in record for record in records[starts[start - 1] :]) if len(starts) >= start else 0

        self.until(lambda: steps() >= iterations)

    def end(self, status):
        """No process may outlive it."""
        self.until(lambda: self.driver.poll() is not None)
        assert self.driver.returncode == status, self.log
        until(lambda: not self.cluster.of_jobs(), lambda: f"left behind: {self.cluster.of_jobs()}", 15)
        return self
