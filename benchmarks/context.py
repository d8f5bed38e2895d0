"""Context parallelism on one long sample: a rank's activations, the speed of two ranks, and how evenly they work."""

import argparse
import time

import torch

from benchmarks import contenders, shapes
from benchmarks.speed import step_memory
from benchmarks.turns import Contender, Step, race, ratio
from megatron_ext.common.text import table
from megatron_ext.mcore.loading import import_megatron

MODEL = shapes.shape(4, 384, 8, 4096, 1024, 1) | shapes.LLAMA | {"num_query_groups": 2, "distributed_backend": "gloo"}
FORMS = ("a2a", "allgather")


def _cut(cp: int, form: str) -> shapes.Flags:
    return MODEL | {"nproc": cp, "context_parallel_size": cp, "cp_comm_type": (form,)}


def _unevenness(step: Step, device: torch.device) -> float:
    """The busier rank's processor time over the other's. A rank that waits for its peer sleeps."""
    started = time.thread_time()
    step()
    torch.distributed.all_gather(seconds := [torch.zeros(()) for _ in "ab"], torch.tensor(time.thread_time() - started))
    return float(max(seconds) / min(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    import_megatron(on_gpu=False)
    four = {"one": Contender(contenders.ours, MODEL)} | {
        form: Contender(contenders.ours, _cut(4, form)) for form in FORMS
    }
    _, memory = race(four, 1, step_memory)
    two = {form: Contender(contenders.ours, _cut(2, form)) for form in FORMS}
    speeds, _ = race({"apart": Contender(contenders.ours, MODEL, copies=2)} | two, rounds)
    _, uneven = race(two, 1, _unevenness)
    rows = [["form", "CP4: a step's memory over one rank's", "CP2 over two independent processes", "busier rank"]]
    for form in FORMS:
        share = memory[form] / memory["one"]
        rows.append([form, f"{share:.2f}", ratio(speeds[form], speeds["apart"]), f"{uneven[form]:.2f}"])
    print(table(rows, ""))


if __name__ == "__main__":
    main()
