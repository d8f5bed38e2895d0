"""A real S3 server, MinIO, in a network namespace that has only loopback. Its clients must run in there too."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from megatron_ext.common import objects
from tests import namespace
from tests.processes import Process

MINIO = Path(__file__).parents[1] / ".venv-minio" / "bin" / "minio"
KEY, SECRET = "made-up-key", "made-up-secret-7f3a9c"
BUCKET = "s3://bucket"
# The namespace is the server's own, so these ports are free. Nothing listens on the last.
SERVER, PROXY, NOBODY = (f"http://127.0.0.1:{port}" for port in (9000, 9001, 9002))

_AWAIT_SERVER = f"""
import time, urllib.request
for _ in range(1200):
    try:
        urllib.request.urlopen("{SERVER}/minio/health/cluster", timeout=5)
        break
    except OSError:
        time.sleep(0.05)
else:
    raise SystemExit("MinIO did not start")
"""


class Request(NamedTuple):
    method: str
    # The path and the query, as in /bucket/key?uploads.
    target: str
    range: str


class ObjectStore:
    """It has one bucket, `BUCKET`. Clients reach it through a proxy, which counts their requests."""

    def __init__(self):
        namespace.require("setpriv")
        if not MINIO.exists():
            (pytest.fail if os.environ.get("REQUIRE_CLUSTERS") else pytest.skip)("run `make minio` first")
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = Path(self._temporary.name)
        for name in ("home", f"disk/{BUCKET.removeprefix('s3://')}"):
            (self._folder / name).mkdir(parents=True)
        self.environment = {
            "HOME": str(self._folder / "home"),
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": PROXY,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.namespace = namespace.Namespace()
        self.delay(0)
        self.take_requests()
        script, ports = Path(__file__).with_name("counting_proxy.py"), (url.split(":")[2] for url in (PROXY, SERVER))
        self._proxy = self._daemon([sys.executable, "-I", script, *ports, self._folder], stdout=subprocess.PIPE)
        assert self._proxy.stdout.readline(), "the proxy did not start"
        self.start()

    def _daemon(self, command, variables=(), **options):
        environment = {"PATH": os.environ["PATH"], **self.environment, **dict(variables)}
        command = [*self.namespace.enter, "setpriv", "--pdeathsig", "KILL", *command]
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **options)

    def start(self):
        """Also after `stop`, with all that was stored."""
        variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        command = [MINIO, "server", "--quiet", "--address", SERVER.removeprefix("http://"), self._folder / "disk"]
        self._server = self._daemon(command, variables, stdout=subprocess.DEVNULL)
        assert not self._daemon([sys.executable, "-I", "-c", _AWAIT_SERVER]).wait()

    def stop(self):
        """As in a crash."""
        self._server.kill()
        self._server.wait()

    def close(self):
        self.stop()
        self._proxy.kill()
        self._proxy.communicate()
        self.namespace.close()
        self._temporary.cleanup()

    def enter(self, **variables):
        """Make this process a client. It is meant for the `before` of a `Process`. None unsets a variable."""
        self.namespace.join()
        tempfile.tempdir = os.environ["TMPDIR"] = str(self._folder / "home")
        for name in list(os.environ):
            if name.upper().startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.upper().endswith("_PROXY"):
                del os.environ[name]
        os.environ.update({name: value for name, value in (self.environment | variables).items() if value is not None})

    def delay(self, seconds):
        """From now on the proxy holds each request for this long."""
        (self._folder / "delay").write_text(str(seconds))

    def take_requests(self):
        """Those that the proxy has seen since the last call."""
        with open(self._folder / "requests", "a+") as log:
            log.seek(0)
            requests = [Request(*json.loads(line)) for line in log]
            log.truncate(0)
        return requests

    def call(self, function):
        """What `function` returns, as JSON, in a client that goes past the proxy."""

        def run():
            (self._folder / "result").write_text(json.dumps(function()))

        Process(run, lambda: self.enter(AWS_ENDPOINT_URL=SERVER)).wait()
        return json.loads((self._folder / "result").read_text())

    def names(self, url):
        """Of all objects below `url`, relative to it."""
        return self.call(lambda: [one.url[len(url) + 1 :] for one in objects.listing(url, recursive=True).objects])

    def upload(self, path, url):
        """A file, or all files below a folder."""

        def run():
            for file in filter(Path.is_file, [Path(path), *Path(path).rglob("*")]):
                objects.put(url + str(file).removeprefix(str(path)), file.read_bytes())

        self.call(run)

    def download(self, url, path):
        """An object, or all objects below a prefix."""

        def run():
            for one in objects.listing(url, recursive=True).objects or [objects.head(url)]:
                file = Path(str(path) + one.url.removeprefix(url))
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(objects.read(one.url))

        self.call(run)


@pytest.fixture
def store():
    store = ObjectStore()
    yield store
    store.close()
