"""llama.cpp's own converter and runtime, which `make llama-cpp` installs."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.harness import ROOT
from tests.processes import Process

FOLDER = ROOT / ".venv-llama-cpp"
CONVERTER = FOLDER / "converter/convert_hf_to_gguf.py"
# One thread, and nothing in 16 bits that can be had in 32.
EXACT = ("--threads", "1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--device", "none")


def require():
    if not CONVERTER.is_file():
        (pytest.fail if os.environ.get("REQUIRE_LLAMA_CPP") else pytest.skip)("run `make llama-cpp` first")


def serve(model, prompt, *options):
    """Converts an export, and gives the prompt's tokens and the log-probabilities after each."""
    gguf_file, results, arrays = (model.with_suffix(suffix) for suffix in (".gguf", ".results", ".npz"))

    def work():
        sys.path.insert(0, str(CONVERTER.parent))
        sys.argv = list(map(str, [CONVERTER, model, "--outfile", gguf_file, "--outtype", "f32"]))
        runpy.run_path(str(CONVERTER), run_name="__main__")
        argv = [FOLDER / "bin/llama-results", "--model", gguf_file, "--prompt", prompt, "--output", results]
        subprocess.run([*argv, "--ctx-size", "256", *EXACT, *options], check=True)
        from gguf import GGUFReader

        np.savez(arrays, **{tensor.name: tensor.data for tensor in GGUFReader(results).tensors})

    Process(work).wait()
    with np.load(arrays) as found:
        logits = torch.from_numpy(found["logits"]).reshape(len(found["tokens"]), -1)
        return SimpleNamespace(tokens=found["tokens"].tolist(), log_probabilities=logits.log_softmax(-1))
