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


def serve(model, prompt, *options, transformers_4=False):
    """Converts an export, and gives the prompt's tokens, the log-probabilities after each, and the end token."""
    gguf_file, results, arrays = (model.with_suffix(suffix) for suffix in (".gguf", ".results", ".npz"))

    def work():
        sys.path[:0] = [str(CONVERTER.parent), str(CONVERTER.parent / "gguf-py")]
        sys.argv = list(map(str, [CONVERTER, model, "--outfile", gguf_file, "--outtype", "f32"]))
        if transformers_4:
            env = os.environ | {"PYTHONPATH": str(FOLDER / "transformers-4")}
            subprocess.run([sys.executable, *sys.argv], env=env, check=True)
        else:  # in this fork, which has imported torch already
            runpy.run_path(str(CONVERTER), run_name="__main__")
        argv = [FOLDER / "bin/llama-results", "--model", gguf_file, "--prompt", prompt, "--output", results]
        subprocess.run([*argv, "--ctx-size", "256", *EXACT, *options], check=True)
        from gguf import GGUFReader

        fields = GGUFReader(gguf_file).fields
        end = fields["tokenizer.ggml.eos_token_id"].contents()
        np.savez(
            arrays,
            end=end,
            spelled=fields["tokenizer.ggml.tokens"].contents(end),
            **{tensor.name: tensor.data for tensor in GGUFReader(results).tensors},
        )

    Process(work).wait()
    with np.load(arrays) as found:
        logits = torch.from_numpy(found["logits"]).reshape(len(found["tokens"]), -1)
        end = found["end"].item(), found["spelled"].item()
        return SimpleNamespace(tokens=found["tokens"].tolist(), log_probabilities=logits.log_softmax(-1), end=end)
