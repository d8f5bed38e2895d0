"""The steps of `make gpu-check`. Each returns its figures, or raises `RuntimeError` with what is wrong."""

import json
import math
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import commands, comparisons, contenders, shapes
from benchmarks.comparisons import BF16, FP8, GPT, OFFLOAD, TE, Figures
from benchmarks.shapes import Flags
from benchmarks.turns import Contender, race
from data_tools.writer import TokenWriter
from megatron_ext.architecture import architecture_of
from megatron_ext.config.parse import to_argv
from megatron_ext.job import prepare
from megatron_ext.planner import hardware, memory
from megatron_ext.runtime import device as devices

EXAMPLES = Path(__file__).parent.parent / "examples"
GPT2_XL = shapes.shape(48, 1600, 25, 1024, 50_257, 10) | BF16 | {"train_iters": 3}
_CAP_24_GB = """
import torch
torch.cuda.set_per_process_memory_fraction(min(1.0, 24e9 / torch.cuda.get_device_properties(0).total_memory))
"""
# What a rehearsal on a CPU makes of GPT-2 124M.
_SMALL = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "seq_length": 32, "vocab_size": 256}
_SMALL |= {"micro_batch_size": 8, "global_batch_size": 8, "bf16": False}


@dataclass(frozen=True)
class Step:
    run: Callable[[], Figures]
    deadline_seconds: float
    # A measurement has the GPU to itself. The other steps spend most of their time compiling, and share it.
    alone: bool = False
    # A module without which the step is skipped.
    needs: str = ""


def _peak_memory(step: Any, device: torch.device) -> float:
    return devices.peak_memory(device)


def speed(build: Callable[..., Any], flags: Flags) -> Figures:
    speeds, peaks = race({"only": Contender(build, flags)}, rounds=3, probe=_peak_memory)
    config, tokens_per_s = prepare(to_argv(flags)).config, statistics.median(speeds["only"])
    flops = tokens_per_s * architecture_of(config).flops_per_token
    figures = {"tokens_per_s": tokens_per_s, "tflops": flops / 1e12, "peak_gib": peaks["only"] / 2**30}
    if card := hardware.recognize(device_name()):
        figures["mfu"] = flops / card.peak_flops
    if build is contenders.ours:
        figures["planned_gib"] = memory.fullest(config, hardware.Machine(card) if card else hardware.H100).total / 2**30
    return figures


def _write_text_as_bytes(prefix: str) -> float:
    """Python's documentation and source, a token for each byte, which needs no download. Returns the bytes' entropy."""
    lines = commands.python(EXAMPLES / "python_corpus.py").splitlines()
    documents = [np.frombuffer(json.loads(line)["text"].encode(), np.uint8) for line in lines]
    tokens, writer = np.concatenate(documents), TokenWriter(prefix, np.dtype("<i4"))
    writer.add_tokens(tokens.astype("<i4"))
    writer.add_lengths(np.array([len(document) for document in documents]))
    writer.finish(None, len(documents))
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(-(shares * np.log(shares)).sum())


def learns(options: Flags) -> Figures:
    """The GPT-2 124M example on real text, with a stop and a resume. It must do better than counting bytes would."""
    flags: Flags = {"config": EXAMPLES / "gpt2-124m.yaml", "tokenizer_type": "NullTokenizer", "tokenizer_model": ""}
    flags |= {"vocab_size": 50_256, "global_batch_size": 32, "train_iters": 300, "lr_warmup_iters": 30}
    flags |= {"split": "95,5,0", "eval_iters": 2} | options
    with tempfile.TemporaryDirectory() as folder:
        entropy = _write_text_as_bytes(f"{folder}/text")
        flags |= {"data_path": f"{folder}/text", "save": f"{folder}/run", "load": f"{folder}/run"}
        run = commands.train(flags | {"exit_interval": 150}) + commands.train(flags)
    first, last = commands.values(run, "loss")[0], commands.values(run, "valid_loss")[-1]
    if not abs(first - (guess := math.log(flags["vocab_size"]))) < 1:
        raise RuntimeError(f"the first loss is {first:.3g}, where an untrained model has {guess:.3g}")
    if not last < entropy:
        raise RuntimeError(f"the validation loss fell only to {last:.3f}; the bytes' frequencies give {entropy:.3f}")
    return {"first_loss": first, "valid_loss": last, "entropy_of_bytes": entropy}


def fp8_gain() -> Figures:
    sides = {"bf16": shapes.WIDE_LAYERS, "fp8": shapes.WIDE_LAYERS | FP8}
    speeds, _ = race({name: Contender(contenders.ours, flags) for name, flags in sides.items()}, rounds=3)
    bf16, fp8 = (statistics.median(speeds[name]) for name in sides)
    return {"bf16_tokens_per_s": bf16, "fp8_tokens_per_s": fp8, "fp8_over_bf16": fp8 / bf16}


def offload_fits(flags: Flags, cap: str) -> Figures:
    run = commands.train(flags | OFFLOAD, before=cap)
    peak, tokens_per_s = (commands.values(run, field)[-1] for field in ("memory_bytes", "tokens_per_s"))
    return {"peak_gib": peak / 2**30, "tokens_per_s": tokens_per_s}


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.device_count() else "CPU"


def all_steps(rehearse: bool) -> dict[str, Step]:
    """What matters most comes first, since the time may run out."""
    measured = {"tiny": GPT} if rehearse else {name: flags | {"compile": True} for name, flags in shapes.GPU.items()}
    small, te = _SMALL if rehearse else {}, "transformer_engine"
    steps = {f"speed-{n}": Step(partial(speed, contenders.ours, f), 150, alone=True) for n, f in measured.items()}
    steps["learns"] = Step(partial(learns, small), 240)
    steps |= {name: Step(run, 180) for name, run in comparisons.OURS.items() if not (rehearse and "matmuls" in name)}
    steps |= {name: Step(run, 180, needs="" if rehearse else "fla") for name, run in comparisons.RECURRENT.items()}
    if not rehearse:
        steps["te-learns"] = Step(partial(learns, TE), 240, needs=te)
        steps |= {name: Step(run, 180, needs=te) for name, run in comparisons.UNDER_TE.items()}
        steps["speed-fp8"] = Step(fp8_gain, 180, alone=True)
    for name, flags in measured.items():
        peer = partial(speed, contenders.transformers, flags)
        steps[f"transformers-{name}"] = Step(peer, 150, alone=True, needs="transformers")
        if not rehearse:
            steps[f"te-speed-{name}"] = Step(partial(speed, contenders.ours, flags | TE), 120, alone=True, needs=te)
    if not rehearse:
        steps["speed-experts"] = Step(partial(speed, contenders.ours, shapes.GPU_EXPERTS), 150, alone=True)
    large = partial(offload_fits, GPT, "") if rehearse else partial(offload_fits, GPT2_XL, _CAP_24_GB)
    return steps | {"gpt2-xl-in-24gb": Step(large, 150, alone=True)}
