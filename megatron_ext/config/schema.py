"""All flags together. Each is declared once, in a `*_flags.py` beside this file.

The parser, the YAML keys, `--help`, the reference page and what a start inherits come from these declarations.
A default of 0 or "" that the flag itself would refuse means "not given"; `resolve` fills in those that are derived.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron_ext.config import model_flags
from megatron_ext.config.batch_flags import Batch, Point
from megatron_ext.config.data_flags import Data, TokenizerFlags
from megatron_ext.config.flag import Flag
from megatron_ext.config.grid import Grid
from megatron_ext.config.layout_flags import Kernels, Memory, Parallel, Precision
from megatron_ext.config.model_flags import Model
from megatron_ext.config.optimizer_flags import Optimizer
from megatron_ext.config.plugins import Plugins
from megatron_ext.config.run_flags import Checkpoint, Evaluation, Extensions, Faults, Logging, Loss, Schedule


@dataclass(frozen=True)
class Config:
    model: Model
    loss: Loss
    data: Data
    tokenizer: TokenizerFlags
    batch: Batch
    optimizer: Optimizer
    schedule: Schedule
    precision: Precision
    parallel: Parallel
    memory: Memory
    kernels: Kernels
    checkpoint: Checkpoint
    faults: Faults
    evaluation: Evaluation
    logging: Logging
    extensions: Extensions
    # Not sections: the ranks at hand, the tokens that the model can predict, and the values of the plugins' flags.
    world_size: int
    vocab: int
    plugins: Plugins
    # Flags that a rehearsal on CPUs has replaced, with the values that the run keeps.
    rehearsed: tuple[tuple[str, Any], ...] = ()
    # Where the length, the batch's ramp and the schedule count from: the start of the run, or of its phase.
    began: Point = Point()  # noqa: RUF009

    def counted_from(self, began: Point, here: Point) -> "Config":
        """For a run that stands `here`, which matters if its earlier samples had another length."""
        batch, schedule = self.batch, self.schedule
        if batch.train_tokens:
            in_samples = schedule.lr_decay_samples or schedule.lr_warmup_samples or schedule.lr_wsd_decay_samples
            batch = batch.reaching_its_tokens(self.model.seq_length, here.since(began), bool(in_samples))
        return dataclasses.replace(self, batch=batch, began=began)

    def size_at(self, consumed_samples: int) -> int:
        """The global batch of the iteration that follows `consumed_samples`."""
        return self.batch.size_at(consumed_samples - self.began.samples)

    def sizes(self, here: Point, last: int) -> Iterator[int]:
        """The global batch of each iteration from `here` to `last`."""
        consumed = here.samples
        for _ in range(here.iteration, last):
            yield (size := self.size_at(consumed))
            consumed += size

    def end(self, here: Point) -> Point:
        """Where the run or its phase ends, if it goes on from `here`."""
        done = here.since(self.began)
        last, samples = self.batch.end(done.iteration, done.samples)
        tokens = here.tokens + (samples - done.samples) * self.model.seq_length
        return Point(self.began.iteration + last, self.began.samples + samples, tokens)

    @cached_property
    def grid(self) -> Grid:
        return self.parallel.grid(self.world_size)

    @property
    def dp(self) -> int:
        return self.grid.dp

    @property
    def shard_size(self) -> int:
        """The ranks that share one copy of the sharded state."""
        return (self.memory.zero_shard_size or self.grid.weight_copies) if self.memory.zero_stage else 1

    @property
    def expert_shard_size(self) -> int:
        """The same for experts: those of their holders that lie within the ranks which share the other weights."""
        within = max(1, self.shard_size * self.grid.tp // self.grid.ep)
        return math.gcd(within, self.grid.expert_copies) if self.memory.zero_stage else 1

    @property
    def microbatches(self) -> int:
        return self.batch.global_batch_size // (self.dp * self.batch.micro_batch_size)

    @property
    def microbatch_tokens(self) -> int:
        """Those that one rank's matmuls see."""
        return self.batch.micro_batch_size * self.model.seq_length // self.grid.cp

    @property
    def recomputes_selectively(self) -> bool:
        return self.memory.recompute_granularity == "selective"

    @property
    def overlaps_tp(self) -> bool:
        return self.parallel.tp_comm_overlap and self.parallel.sequence_parallel and self.kernels.backend.overlaps_tp

    @property
    def overlaps_ep(self) -> bool:
        """FSDP cannot be in two passes at once, and neither a plain pipeline nor one microbatch has two to pair."""
        parallel = self.parallel
        can_pair = self.memory.zero_stage < 2 and (parallel.pp == 1 or parallel.vpp > 1)
        is_asked = parallel.overlap_moe_expert_parallel_comm and parallel.ep > 1
        return is_asked and can_pair and self.batch.global_batch_size > self.dp * self.batch.micro_batch_size

    @property
    def defers_all_reduce(self) -> bool:
        """Whether the replicas of hybrid ZeRO sum their gradients once in a step, and not after each microbatch.

        With offload they do not, since the partial sums would stay on the GPU.
        """
        is_hybrid = self.memory.zero_stage > 1 and self.shard_size < self.grid.weight_copies
        return is_hybrid and not self.memory.cpu_offload

    @property
    def padded_vocab(self) -> int:
        multiple = self.model.make_vocab_size_divisible_by * self.parallel.tp
        return -(-self.vocab // multiple) * multiple

    def flags(self) -> dict[str, Any]:
        """The value of every flag, by field name, as a checkpoint keeps it."""
        values = {name: value for section in SECTIONS for name, value in vars(getattr(self, section)).items()}
        return values | dict(self.rehearsed)


SECTIONS: dict[str, Any] = {
    f.name: f.type for f in dataclasses.fields(Config) if dataclasses.is_dataclass(f.type) and f.type is not Plugins
}
FLAGS = {field.name: Flag.of(field) for section in SECTIONS.values() for field in dataclasses.fields(section)}


def names_in(*sections: Any) -> list[str]:
    return [field.name for section in sections for field in dataclasses.fields(section)]


YARN_FLAGS = ("rotary_scaling_factor", *(name for name in FLAGS if "yarn" in name), "mscale", "mscale_all_dim")
# What a later stage of a run may change, to reach a longer context with the same weights.
STRETCH_FLAGS: tuple[str, ...] = ("rotary_base", "window_rotary_base", "use_rope_scaling", "rope_scaling_factor")
STRETCH_FLAGS += ("rotary_seq_len_interpolation_factor", "rope_type", *YARN_FLAGS)
MUON_FLAGS = tuple(name for name in FLAGS if name.startswith("muon_"))
EXPERT_FLAGS = tuple(name for name in FLAGS if name.startswith("moe_"))
LATENT_FLAGS = tuple(name for name in names_in(model_flags.LatentAttentionFlags) if name != "multi_latent_attention")
DELTA_NET_FLAGS, MAMBA_FLAGS = tuple(names_in(model_flags.DeltaNetFlags)), tuple(names_in(model_flags.MambaFlags))
