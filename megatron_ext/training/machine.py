"""What --auto-parallel plans for under a launcher: the nodes as they are, and the same on every rank."""

import json
from collections import Counter
from dataclasses import asdict, replace

import torch.distributed as dist

from megatron_ext.common.notes import Note, warning
from megatron_ext.config.schema import Config
from megatron_ext.planner import hardware
from megatron_ext.planner.hardware import GPU, Machine
from megatron_ext.runtime import link
from megatron_ext.runtime.ranks import Ranks


def detect_machine(config: Config, ranks: Ranks, store: dist.Store) -> tuple[Machine, list[Note]]:
    """The node with the fewest ranks, the card with the least memory, and the measured link. And notes on them."""
    store.append("local ranks", f"{ranks.local_rank} ")  # type: ignore[attr-defined]
    if ranks.local_rank == 0:
        own = hardware.machine_of(hardware.detect() if config.parallel.distributed_backend != "gloo" else None, 1)
        store.append("cards", json.dumps([asdict(own.gpu), own.on_gpu]) + "\n")  # type: ignore[attr-defined]
    if store.add("described", 1) == ranks.size:
        store.set("all described", "")
    store.wait(["all described"])

    nodes_with = Counter(store.get("local ranks").split())
    nodes, most = nodes_with[b"0"], len(nodes_with)
    fewest = sum(count == nodes for count in nodes_with.values())
    cards = [Machine(GPU(**gpu), fewest, on_gpu) for gpu, on_gpu in map(json.loads, store.get("cards").splitlines())]
    machine = min(cards, key=lambda card: card.gpu.memory_gib)
    if not machine.on_gpu:
        machine = replace(machine, gpu=replace(machine.gpu, memory_gib=machine.gpu.memory_gib / most))
    if nodes == 1:
        return machine, []
    if not (speed := link.measure(config, ranks, store, most)):
        return machine, [warning("--auto-parallel could not measure the link between nodes, and takes it to be fast")]
    measured = replace(machine.gpu, network_bandwidth=speed / 1e9, link_domain=0)
    note = Note(f"--auto-parallel measured {8 * speed / 1e9:.3g} Gbit/s between nodes, for each rank")
    return replace(machine, gpu=measured), [note]
