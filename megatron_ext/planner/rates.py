"""The speeds that the planner assumes for kernels and transfers.

Each GPU has its own few constants in `hardware.py`. Those below hold for all. `benchmarks/published.py` names the ones
that are fitted, to our own jobs' modelled steps and to published runs. The rest are estimates. The fit sets them on
this module, so read them as `rates.NAME`.
"""

from megatron_ext.config.schema import Config
from megatron_ext.planner.hardware import Machine

# Fused attention's speed, over a large matmul's. A query costs as much as if it saw so many more keys.
ATTENTION_SHARE, LOST_KEYS = 0.487, 350
# Of that speed: with heads of at most 64 channels; and on Hopper and B200, by any other kernel than cuDNN's.
NARROW_HEAD_SHARE, OTHER_KERNEL_SHARE = 0.8, 0.55
# A matmul of k-wide matrices on one GPU runs at k / (k + this) of full speed.
HALF_SPEED_WIDTH = 219
# The speed of the experts' matmuls, with their router and their sorting, over that of plain ones of their shapes.
GROUPED_SHARE = 0.864
# Norms, activations, RoPE and residuals: passes over a layer's activations, forward and backward together.
PASSES_COMPILED, PASSES_EAGER = 2.83, 10.3
# The passes that rounding to FP8 adds: with a scale for each tensor, and with blocks.
PASSES_FP8, PASSES_FP8_BLOCKS = 0.892, 4.41
# The host's time to launch one layer's forward and backward kernels. With small microbatches the GPU waits for it.
LAUNCH_SECONDS, LAUNCH_SECONDS_WITH_TP = 0.00229, 0.00438
# The share of that time that a compiled block takes, and the factor by which FP8 raises any layer's.
COMPILED_LAUNCHES, FP8_LAUNCHES = 0.4, 1.35
# The share of a link's rated speed that collectives reach: inside a node, and between nodes.
LINK_SHARE, NETWORK_SHARE = 0.701, 0.632
# The latency of one step of a ring: inside a node, and between nodes.
LINK_HOP_SECONDS, HOP_SECONDS = 6e-6, 2e-5
# Even a hidden transfer takes some of the GPU, and each round of them makes all ranks wait for the slowest.
HIDDEN_TRANSFER_COST, ROUND_COST = 0.15, 0.00915
# The share of a link's rated speed that an all-to-all reaches, with its wait for the rank that has the most to do.
ALL_TO_ALL_SHARE = 0.632
# What each hop to the experts takes beside its bytes: its latency, and its share of the counts, the lists and the wait.
EXPERT_HOP_SECONDS = 0.0001
# The host's time that a layer's experts add, by themselves and under EP.
EXPERT_SECONDS, EP_SECONDS = 1e-3, 4.5e-3
# A scan's passes over its heads' keys and values and its chunks' states: forward, forward again, and backward.
SCAN_PASSES = 34.9
# The host's time for a scan's kernels.
SCAN_SECONDS = 0.002
FP32_SHARE = 1 / 15
# The share of FP8's higher peak that its matmuls reach.
FP8_SHARE = 0.651
# What --tp-comm-overlap leaves of a transfer's time, as its pieces slow the matmul; and the host's time for a piece.
OVERLAP_COST, PIECE_SECONDS = 0.451, 5e-5
# Bytes that the norm and AdamW read and write for a parameter, and the bytes a second that one rank's CPUs manage.
UPDATE_BYTES, HOST_MEMORY_BANDWIDTH = 42, 30e9


def matmul_speed(config: Config, machine: Machine, narrowest: float, precision: str = "") -> float:
    share = FP32_SHARE if (precision or config.precision.name) == "fp32" and machine.on_gpu else 1
    return machine.gpu.peak_flops * machine.gpu.matmul_share * share * narrowest / (narrowest + HALF_SPEED_WIDTH)


def ring(machine: Machine, size: float, ranks: int, stride: int) -> float:
    """One all-gather or reduce-scatter of `size` bytes, among `ranks` ranks that are `stride` apart."""
    gpu = machine.gpu
    speed, latency = gpu.link_bandwidth * LINK_SHARE, LINK_HOP_SECONDS
    if ranks * stride > machine.linked_gpus:
        # A group has the network cards of those of its members that share a node.
        speed = min(speed, gpu.network_bandwidth * NETWORK_SHARE * max(1, machine.linked_gpus // stride))
        latency = HOP_SECONDS
    return (ranks - 1) * (size / ranks / (speed * 1e9) + latency)


def all_to_all(machine: Machine, size: float, ranks: int, stride: int = 1) -> float:
    """Each of `ranks` ranks that are `stride` apart sends `size` bytes, in equal parts to all."""
    near = min(ranks, max(1, machine.linked_gpus // stride))
    within, across = (near - 1) / machine.gpu.link_bandwidth, (ranks - near) / machine.gpu.network_bandwidth
    return max(within, across) * size / ranks / (ALL_TO_ALL_SHARE * 1e9) + HOP_SECONDS * (ranks > 1)


def unhidden(transfers: float, cover: float) -> float:
    return max(transfers - cover, HIDDEN_TRANSFER_COST * transfers)
