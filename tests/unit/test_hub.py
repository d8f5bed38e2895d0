"""A tokenizer by its name, from a mirror of the Hub that sends none of the Hub's error codes."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from tokenizers import Tokenizer, models

from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.tokenizer import load_tokenizer
from tests.processes import Process

TEMPLATE = "{{ messages[0].content }}"


def start_mirror(cache):
    """Returns what it serves, by name: a file's bytes, or a status."""
    tokenizer = Tokenizer(models.BPE({"<end>": 0, "a": 1}, []))
    tokenizer.add_special_tokens(["<end>"])
    files = {"tokenizer.json": tokenizer.to_str().encode(), "chat_template.jinja": TEMPLATE.encode()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = files.get(self.path.removeprefix("/lab/model/resolve/main/"), 404)
            status, content = (found, b"") if isinstance(found, int) else (200, found)
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            if content:
                self.send_header("X-Repo-Commit", "0" * 40)
                self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    constants = huggingface_hub.constants
    url = f"http://127.0.0.1:{server.server_port}"
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE, constants.ENDPOINT = False, os.fspath(cache), url
    return files


def load(name="lab/model"):
    return load_tokenizer(schema.TokenizerFlags(tokenizer_model=name, eod_token="<end>"))


def test_the_first_start_takes_what_the_repository_has(tmp_path):
    def start():
        start_mirror(tmp_path)
        assert (load().size, list(load().chat_templates.values())) == (2, [TEMPLATE])
        with pytest.raises(InputError, match=r"lab/other has no tokenizer\.json.*check the name"):
            load("lab/other")

    Process(start).wait()


def test_a_failed_download_does_not_cost_the_next_start_its_chat_template(tmp_path):
    def start():
        files = start_mirror(tmp_path)
        files["chat_template.jinja"] = 403
        with pytest.raises(InputError, match="nor to be had from the Hugging Face Hub"):
            load()
        files["chat_template.jinja"] = TEMPLATE.encode()
        assert list(load().chat_templates.values()) == [TEMPLATE]

    Process(start).wait()
