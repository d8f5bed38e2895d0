"""The flags of the batch and of the run's length, and the iterations that follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megatron_ext.config.flag import of_run, of_start

LENGTH_FLAGS = ("train_tokens", "train_iters", "train_samples")


class Point(NamedTuple):
    """How far a run has come."""

    iteration: int = 0
    samples: int = 0
    tokens: int = 0

    @staticmethod
    def of(progress: Mapping[str, Any] | None) -> "Point":
        """From a checkpoint's progress."""
        if not progress:
            return Point()
        return Point(progress["iteration"], progress["consumed_samples"], progress["consumed_tokens"])

    def since(self, earlier: "Point") -> "Point":
        return Point(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass(frozen=True)
class Batch:
    micro_batch_size: int = of_start(0, "Number of samples in one forward pass of one rank. Required.", below=2**24)
    global_batch_size: int = of_run(
        0, "Number of samples in one update. The default is the microbatch size × DP.", below=2**24
    )
    rampup_batch_size: tuple[int, ...] = of_run(
        (), "START STEP SAMPLES: grow the global batch from START, by STEP, over SAMPLES samples.", least=0
    )
    train_iters: int = of_run(
        0,
        "Length of the run in iterations. Give this, --train-samples or --train-tokens.",
        replaces=("train_samples", "train_tokens"),
    )
    train_samples: int = of_run(0, "Length of the run in samples.", replaces=("train_iters", "train_tokens"))
    train_tokens: int = of_run(
        0,
        "Length of the run in tokens, such as 30B or 1.5T. It ends with the iteration that reaches them.",
        replaces=("train_iters", "train_samples"),
        suffixes=True,
    )

    def size_at(self, consumed_samples: int) -> int:
        """The global batch of the iteration that follows `consumed_samples`."""
        if not self.rampup_batch_size or consumed_samples >= self.rampup_batch_size[2]:
            return self.global_batch_size
        start, step, samples = self.rampup_batch_size
        return start + consumed_samples * ((self.global_batch_size - start) // step) // samples * step

    def end(self, iteration: int = 0, consumed_samples: int = 0) -> tuple[int, int]:
        """The last iteration and the samples consumed by then, for a run that stands at the given point."""
        while True:
            size = self.size_at(consumed_samples)
            left = self.train_iters - iteration if self.train_iters else (self.train_samples - consumed_samples) // size
            if left <= 0:
                return iteration, consumed_samples
            steps = left
            if size < self.global_batch_size:
                start, step, samples = self.rampup_batch_size
                stages, next_stage = (self.global_batch_size - start) // step, (size - start) // step + 1
                grows_at = -(-next_stage * samples // stages)
                steps = min(left, -(-(grows_at - consumed_samples) // size))
            iteration, consumed_samples = iteration + steps, consumed_samples + steps * size

    @property
    def length_flag(self) -> str:
        """The one in which the user gives the length."""
        return next((name for name in LENGTH_FLAGS if getattr(self, name)), "train_iters")

    def reaching_its_tokens(self, seq_length: int, done: Point, in_samples: bool) -> "Batch":
        """With the iterations or the samples that --train-tokens comes to, for a run that has `done` some."""
        ramp = self.rampup_batch_size
        is_sound = len(ramp) == 3 and 0 not in ramp[:2] and (self.global_batch_size - ramp[0]) % ramp[1] == 0
        samples = done.samples + max(0, -(-(self.train_tokens - done.tokens) // max(1, seq_length)))
        probe = Batch(0, max(1, self.global_batch_size), ramp if is_sound else (), train_samples=samples)
        last, consumed = probe.end(done.iteration, done.samples)
        if consumed < samples:
            last, consumed = last + 1, consumed + probe.size_at(consumed)
        return replace(self, train_iters=0 if in_samples else last, train_samples=consumed if in_samples else 0)
