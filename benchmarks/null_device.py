"""`make bench DEVICE=null`: what a step asks of a GPU, beside the peers. It measures nothing of the GPU's own time."""

import argparse
import importlib
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import contenders, shapes
from benchmarks.titan import torchtitan
from benchmarks.turns import WARM_UP_STEPS, Contender, Running, Step, timed
from megatron_ext.common import text
from megatron_ext.config.parse import to_argv
from megatron_ext.job import Job, prepare
from megatron_ext.planner import hardware, memory, timing
from tests.dry_run.trace import Trace

_MICROBATCHES = 4


def _stock(job: Job, world: Any) -> Iterator[Step]:
    """Its optimizer gathers Python objects through the device, which would give back zeros."""

    def gather_alone(gathered: list, own: object, **_: object) -> None:
        gathered[:] = [own]

    torch.distributed.all_gather_object = gather_alone  # type: ignore[assignment]
    # To tune the kernels of its loss, Inductor would copy the logits to the host, which has no room for them.
    tuner = importlib.import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    tuner.copy_args_to_cpu_if_needed = lambda *_, **__: {}
    yield from contenders.stock(job, world)


def counted(step: Step, device: torch.device) -> dict[str, Any]:
    torch.cuda.reset_peak_memory_stats(device)
    with tempfile.NamedTemporaryFile() as file:
        os.environ["NULL_DEVICE_TRACE"] = file.name
        step()
        del os.environ["NULL_DEVICE_TRACE"]
        trace = Trace.read(file.name)
    launches = Counter(trace.kernels) + Counter(f"copy {direction}" for _, _, direction, _ in trace.calls("copy"))
    return {"launches": launches, "waits": trace.host_waits, "peak": torch.cuda.max_memory_allocated(device)}


def measure(field: dict[str, Contender], rounds: int) -> dict[str, dict[str, Any]]:
    """Kernels take no time here, so a step's time is the host's."""
    running: dict[str, Running] = {}
    try:
        for name, contender in field.items():
            running[name] = Running(contender)
            for _ in range(WARM_UP_STEPS):
                running[name].ask(timed)
        seconds = [{name: one.ask(timed) for name, one in running.items()} for _ in range(rounds)]
        return {
            name: one.ask(counted) | {"host": statistics.median(turn[name] for turn in seconds)}
            for name, one in running.items()
        }
    finally:
        for one in running.values():
            one.close()


def compare(name: str, options: argparse.Namespace) -> None:
    flags = shapes.GPU[name] | {"compile": True}
    flags |= {"global_batch_size": _MICROBATCHES * flags["micro_batch_size"]}
    builds = {"ours": contenders.ours, "transformers": contenders.transformers, "megatron-core": _stock}
    builds |= {"torchtitan": torchtitan} if flags.get("swiglu") else {}
    field = {key: Contender(build, flags) for key, build in builds.items()}
    field["ours-zero-3"] = Contender(contenders.ours, flags | {"zero_stage": 3})
    field["ours-megatron"] = Contender(contenders.ours, flags | {"transformer_impl": "megatron"})
    field["ours-te"] = Contender(contenders.ours, flags | {"transformer_impl": "transformer_engine"})
    field["megatron-core-te"] = Contender(_stock, flags | {"transformer_impl": "transformer_engine"})
    results = measure({key: one for key, one in field.items() if key in (options.only or field)}, options.rounds)
    rows = [[name, "peak memory", "launches", "host waits", "host time"]]
    for key, one in results.items():
        launches = f"{one['launches'].total():,}"
        rows.append([key, text.size(one["peak"]), launches, str(one["waits"]), f"{one['host'] * 1e3:.0f} ms"])
    config = prepare(to_argv(flags)).config
    planned = timing.step_time(config, hardware.Machine(hardware.find("h100")), memory.stages(config)).total
    print(text.table(rows, ""), f"The planner's step on an H100: {planned * 1e3:.0f} ms\n", sep="\n", flush=True)
    for key, one in results.items() if options.kernels else ():
        print(key, *(f"{count:6} {kernel[:150]}" for kernel, count in one["launches"].most_common()), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(shapes.GPU)} [all]")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the contenders to run [all]")
    parser.add_argument("--kernels", action="store_true", help="also count each kernel")
    options = parser.parse_args()
    if unknown := set(options.models) - set(shapes.GPU):
        parser.error(f"no model {unknown.pop()}")
    print(f"One step of {_MICROBATCHES} microbatches, compiled, in bf16. Launches are kernels and copies.\n")
    for name in options.models or shapes.GPU:
        compare(name, options)


if __name__ == "__main__":
    main()
