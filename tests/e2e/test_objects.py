"""`common.objects` against a real S3 server."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_ext.common import objects
from tests.object_store import BUCKET
from tests.processes import Process

pytestmark = pytest.mark.slow


def test_reads_writes_and_listings(store):
    def work():
        url, content = f"{BUCKET}/a b/c%20#é", bytes(range(256)) * 40
        etag = objects.put(url, content, new=True)
        objects.put(f"{BUCKET}/a b/d/empty", b"")
        (found,) = (level := objects.listing(f"{BUCKET}/a b/")).objects
        assert (found.url, found.size, found.etag, level.folders) == (url, len(content), etag, [f"{BUCKET}/a b/d"])
        assert objects.head(url).etag == etag and len(objects.listing(BUCKET, recursive=True).objects) == 2
        assert objects.read(f"{BUCKET}/a b/d/empty") == objects.read(url, len(content), 5) == b""
        with ThreadPoolExecutor(8) as threads:
            parts = threads.map(lambda start: objects.read(url, start, 999, etag), range(0, len(content), 999))
            assert b"".join(parts) == content
        file = objects.open_reader(url, 100)
        assert (file.seek(-9, os.SEEK_END), file.read(), file.seek(3), file.read(2))[1::2] == (content[-9:], b"\3\4")

        with pytest.raises(FileExistsError):
            objects.put(url, content, new=True)
        objects.put(url, b"other" * 999, etag=etag)
        for stale in (lambda: objects.put(url, b"", etag=etag), lambda: file.read(999)):
            with pytest.raises(objects.Changed):
                stale()
        objects.delete(url, f"{BUCKET}/absent")
        with pytest.raises(KeyError), objects.Writer(url) as writer:
            writer.write(bytes(2**25 + 1))
            raise KeyError
        with pytest.raises(FileNotFoundError) as caught:
            objects.read(url)
        assert caught.value.filename == url

    Process(work, store.enter).wait()


def test_forks_of_a_client_are_clients(store):
    def work(depth=2):
        objects.put(url := f"{BUCKET}/{depth}", b"before")
        if depth:
            if not (child := os.fork()):
                sys.exit(work(depth - 1))
            assert os.waitpid(child, 0)[1] == 0
        assert objects.read(url) == b"before"

    Process(work, store.enter).wait()
    assert store.names(BUCKET) == ["0", "1", "2"]


def test_an_upload_in_parts_outlasts_a_crash_of_the_server(store, tmp_path):
    def work():
        def tick():
            time.sleep(1)
            print("other threads run")

        content = os.urandom(2**20 + 1) * 70
        with objects.Writer(f"{BUCKET}/large") as writer:
            writer.write(content[: 2**25 + 5])
            print("begun")
            while "stopped" not in (tmp_path / "state").read_text():
                time.sleep(0.01)
            writer.write(content[2**25 + 5 :])
            threading.Thread(target=tick).start()
        assert objects.read(f"{BUCKET}/large") == content

    (tmp_path / "state").touch()
    client = Process(work, store.enter)
    client.until(lambda: "begun" in client.output)
    store.stop()
    (tmp_path / "state").write_text("stopped")
    client.until(lambda: "other threads run" in client.output)
    store.start()
    client.wait()
