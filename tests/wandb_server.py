"""As much of a W&B server as the real client needs, on loopback. It keeps the rows and exit codes of each run."""

import gzip
import json
from collections import defaultdict
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.processes import Process


class Runs:
    def __init__(self):
        self.rows, self.exit_codes = defaultdict(list), defaultdict(list)

    def answer(self, query, variables):
        name = variables.get("name")
        if "upsertBucket" in query:
            project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "team"}}
            bucket = {"id": name, "name": name, "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.rows[name])}, "inserted": True}}
        if "RunResumeStatus" in query:
            return {"model": {"id": "p", "name": "p", "entity": {"name": "team"}, "bucket": self._resumed(name)}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {}

    def _resumed(self, name):
        if not (rows := self.rows.get(name)):
            return None
        counts = {"historyLineCount": len(rows), "logLineCount": 0, "eventsLineCount": 0}
        tails = {"historyTail": json.dumps([json.dumps(rows[-1])]), "eventsTail": "[]", "summaryMetrics": "{}"}
        return {"id": name, "name": name, "config": "{}", "tags": [], "wandbConfig": '{"t": 1}'} | counts | tails

    def take_stream(self, run, body):
        history = body.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
        # As on the real server, lines are written at their offset, over any that are there.
        rows, start = [json.loads(line) for line in history["content"]], history["offset"]
        self.rows[run][start : start + len(rows)] = rows
        if body.get("complete"):
            self.exit_codes[run].append(body.get("exitcode", 0))


@contextmanager
def serve(refuses=False):
    """Gives the address, and a function that fetches the rows and exit codes. Its threads are in a process apart."""
    runs = Runs()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self._reply(200, vars(runs) if self.path == "/held" else {})

        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
            if refuses:
                self._reply(401, {"errors": [{"message": "user is not logged in"}]})
            elif self.path.endswith("file_stream"):
                runs.take_stream(self.path.split("/")[-2], body)
                self._reply(200, {})
            else:
                self._reply(200, {"data": runs.answer(body.get("query", ""), body.get("variables") or {})})

        def _reply(self, status, content):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        process = Process(server.serve_forever)

    def held():
        with closing(HTTPConnection(*server.server_address)) as connection:
            connection.request("GET", "/held")
            return json.load(connection.getresponse())

    try:
        yield f"http://127.0.0.1:{server.server_port}", held
    finally:
        process.kill()
