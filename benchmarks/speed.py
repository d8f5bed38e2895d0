"""`make bench`: our speed beside the peers', on the same shape, precision and device."""

import argparse
import statistics
from itertools import accumulate

import torch

from benchmarks import contenders, shapes
from benchmarks.turns import Contender, Step, race, ratio
from megatron_ext import text
from megatron_ext.runtime import device as devices


def step_memory(step: Step, device: torch.device) -> float:
    """The most that a step allocates beyond what is held between steps, by the allocator's own count."""
    if devices.is_gpu(device):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0)


def one_process(name: str, flags: shapes.Flags, rounds: int, only: list[str] | None) -> dict[str, list[float]]:
    compiled, eager = flags | {"compile": True}, flags | {"compile": False}
    field = {
        "ours": Contender(contenders.ours, compiled),
        "ours-eager": Contender(contenders.ours, eager),
        "megatron-core": Contender(contenders.stock, eager),
        "transformers": Contender(contenders.transformers, compiled),
        "transformers-eager": Contender(contenders.transformers, eager),
        "matmul": Contender(contenders.matmul, eager),
    }
    speeds, memory = race({k: v for k, v in field.items() if not only or k in only}, rounds, step_memory)
    mine = [key for key in speeds if key.startswith("ours")]
    rows = [[name, "tokens/s", *(f"{key} over it" for key in mine), "memory in a step"]]
    for key, speed in speeds.items():
        ratios = [ratio(speeds[own], speed) if own != key else "" for own in mine]
        rows.append([key, f"{statistics.median(speed):,.0f}", *ratios, text.size(memory[key]) * (key != "matmul")])
    print(text.table(rows, ""), end="\n\n", flush=True)
    return speeds


def main() -> None:
    on_gpu = torch.cuda.device_count() > 0
    known = shapes.GPU if on_gpu else shapes.CPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(known)} [all]")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the contenders to run [all]")
    options = parser.parse_args()
    if not on_gpu:
        devices.import_megatron(on_gpu)
    print("Ratios are the median over the rounds, with the quartiles. On a CPU each rank has one core.\n")
    for name in options.tables or known:
        one_process(name, known[name], options.rounds, options.only)


if __name__ == "__main__":
    main()
