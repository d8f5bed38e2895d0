"""`make gpu-check`: on one GPU, test the GPU path against the CPU's result, then measure its speed.

`--rehearse` runs the same steps, tiny, on a CPU. That tests this script, and says nothing about a GPU.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch

from benchmarks import commands, contenders, shapes
from benchmarks.shapes import Flags
from benchmarks.turns import Contender, race, ratio
from megatron_ext.config import sizes
from megatron_ext.config.parse import to_argv
from megatron_ext.job import prepare
from megatron_ext.planner import hardware

GPT = shapes.shape(2, 256, 4, 128, 1000, 4, 8) | {"train_iters": 6, "lr": 1e-3}
LLAMA = GPT | shapes.LLAMA | {"num_query_groups": 2}
BOUNDARIES = {"reset_position_ids": True, "reset_attention_mask": True, "eod_mask_loss": True}
FP16 = {"fp16": True, "initial_loss_scale": 1024}
GPT2_XL = shapes.shape(48, 1600, 25, 1024, 50_257, 10) | {"bf16": True, "train_iters": 3}
OFFLOAD = {"cpu_offload": True, "recompute_granularity": "full"}
_CAP_24_GB = """
import torch
torch.cuda.set_per_process_memory_fraction(min(1.0, 24e9 / torch.cuda.get_device_properties(0).total_memory))
"""


@cache
def _on_cpu(flags: tuple) -> list:
    return commands.train(dict(flags) | {"distributed_backend": "gloo"})


def _compare(run: list, reference: list, loss: float, norm: float) -> str:
    worst = []
    for field, tolerance in (("loss", loss), ("grad_norm", norm)):
        pairs = zip(commands.values(run, field), commands.values(reference, field), strict=True)
        worst.append(max(abs(ours / theirs - 1) for ours, theirs in pairs))
        if not worst[-1] <= tolerance:
            raise RuntimeError(f"{field} is off by {worst[-1]:.1e}, and the tolerance is {tolerance:.0e}")
    return f"loss within {worst[0]:.0e}, gradient norm within {worst[1]:.0e}"


def equals_cpu(model: Flags, options: Flags) -> str:
    tolerances = (3e-3, 5e-2) if {"bf16", "fp16"} & set(options) else (1e-5, 1e-4)
    return _compare(commands.train(model | options), _on_cpu(tuple(model.items())), *tolerances)


def te_equals_ours(model: Flags) -> str:
    flags = model | {"bf16": True}
    return _compare(
        commands.train(flags | {"transformer_impl": "transformer_engine"}), commands.train(flags), 3e-3, 5e-2
    )


def resumes_exactly() -> str:
    flags = LLAMA | {"bf16": True, "deterministic_mode": True, "hidden_dropout": 0.1, "attention_dropout": 0.1}
    with tempfile.TemporaryDirectory() as folder:
        saved = flags | {"save": folder, "load": folder, "async_save": True}
        resumed = commands.train(saved | {"exit_interval": 3}) + commands.train(saved)
    return _compare(resumed, commands.train(flags), 0, 0)


def offload_fits(flags: Flags, cap: str) -> str:
    run = commands.train(flags | OFFLOAD, before=cap)
    peak, speed = commands.values(run, "memory_bytes")[-1], commands.values(run, "tokens_per_s")[-1]
    return f"peak {peak / 1e9:.1f} GB, {speed:,.0f} tokens/s"


def speed(flags: Flags, compiled: bool) -> str:
    flags = flags | {"compile": compiled}
    field = {"ours": Contender(contenders.ours, flags)}
    if importlib.util.find_spec("transformers"):
        field["theirs"] = Contender(contenders.transformers, flags)
    speeds, _ = race(field, rounds=3)
    median = statistics.median(speeds["ours"])
    flops = median * sizes.flops_per_token(prepare(to_argv(flags)).config)
    card = hardware.recognize(torch.cuda.get_device_name()) if torch.cuda.device_count() else None
    mfu = f", MFU {flops / card.peak_flops:.1%}" if card else ""
    peer = f"{ratio(*speeds.values())} times compiled transformers" if "theirs" in speeds else "no transformers here"
    return f"{median:,.0f} tokens/s, {flops / 1e12:.3g} TFLOP/s{mfu}; {peer}"


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok    {name}: {check()}", flush=True)
    except (RuntimeError, EOFError, TypeError, ValueError) as error:
        print(f"FAIL  {name}: {error!s}", flush=True)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse, started = parser.parse_args().rehearse, time.monotonic()
    if not rehearse and not torch.cuda.device_count():
        print("error: torch finds no GPU here; run this on a machine that has one", file=sys.stderr)
        return 2
    tests: dict[str, Callable[[], str]] = {
        "GPT-2, fp32": partial(equals_cpu, GPT, {}),
        "GPT-2, bf16": partial(equals_cpu, GPT, {"bf16": True, "zero_stage": 1, "overlap_param_gather": True}),
        "GPT-2, fp16": partial(equals_cpu, GPT, FP16),
        "Llama, bf16": partial(equals_cpu, LLAMA, {"bf16": True}),
        "Llama, bf16, ZeRO-3 and offload": partial(equals_cpu, LLAMA, {"bf16": True, **OFFLOAD}),
        "Llama, bf16, document boundaries": partial(equals_cpu, LLAMA | BOUNDARIES, {"bf16": True}),
        "a resume with dropout is bit-identical": resumes_exactly,
    }
    if importlib.util.find_spec("transformer_engine") and not rehearse:
        tests |= {f"TE equals ours, {n}": partial(te_equals_ours, m) for n, m in (("GPT-2", GPT), ("Llama", LLAMA))}
    else:
        print("skip  Transformer Engine is not installed")
    large, cap = (GPT, "") if rehearse else (GPT2_XL, _CAP_24_GB)
    tests["GPT-2 XL at batch 10, with offload, under 24 GB"] = partial(offload_fits, large, cap)
    # Most of a test's time is compilation on the host, so they share the GPU. The measurements do not.
    with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 2)) as pool:
        passed = list(pool.map(_report, tests, tests.values()))
    for name, flags in ({"tiny": GPT} if rehearse else shapes.GPU).items():
        passed.append(_report(name, partial(speed, flags, compiled=not rehearse)))
    print(f"{sum(passed)} passed, {len(passed) - sum(passed)} failed, in {time.monotonic() - started:.0f} s")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
