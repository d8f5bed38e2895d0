"""The training loop."""

import time
from collections.abc import Callable, Iterator

from megatron_ext.config import sizes
from megatron_ext.data.loader import Rows, load
from megatron_ext.data.sampler import Draw, Position, Sampler
from megatron_ext.job import Job
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.optim import loss_scale
from megatron_ext.optim.schedule import LearningRate
from megatron_ext.progress import Progress
from megatron_ext.runtime.world import World
from megatron_ext.training.summary import summary
from megatron_ext.training.trainer import Trainer


class Run:
    def __init__(self, job: Job, world: World, reporter: Reporter, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.job, self.config, self.world, self.reporter = job, job.config, world, reporter
        self.trainer = Trainer(job.config, world, heartbeat)
        self.rates = LearningRate(job.config.schedule, job.config.batch)
        self.progress = Progress(Position(job.config.model.seed, job.config.model.seq_length))
        self.state_bytes = 0

    def start(self) -> None:
        config, progress = self.config, self.progress
        self.trainer.clear()
        self.trainer.initialize()
        self.trainer.weights.publish()
        progress.loss_scale = loss_scale.starting_scale(config.precision, None)
        self.reporter.say(summary(self.job, self.trainer))
        last, _ = config.batch.end()
        self.reporter.write({"iteration": 1, "event": "start", "last_iteration": last})
        self.last, self.batches = last, self._batches("train", progress.position, self._sizes(last))

    def run(self) -> int:
        self.start()
        config, progress, last = self.config, self.progress, self.last
        while progress.iteration < last:
            self.iterate()
            if progress.iteration % config.logging.eval_interval == 0 or progress.iteration == last:
                self._evaluate("valid")
        self._evaluate("test")
        return 0

    def _sizes(self, last: int) -> Iterator[int]:
        consumed = self.progress.consumed_samples
        for _ in range(self.progress.iteration, last):
            yield (size := self.config.batch.size_at(consumed))
            consumed += size

    def _batches(self, split: str, position: Position, batch_sizes: Iterator[int]) -> Iterator[tuple[Draw, Rows | None]]:
        sampler = Sampler(self.job.datasets[split], position)
        return load(sampler, batch_sizes, self.config.data, self.world.dp.rank(), self.config.dp, self.trainer.reads_data)

    def iterate(self) -> None:
        draw, rows = next(self.batches)
        config, progress, started = self.config, self.progress, time.perf_counter()
        rates = self.rates.after(progress.iteration, progress.consumed_samples)
        scale = progress.loss_scale.value if progress.loss_scale else 1.0
        measures = self.trainer.compute_gradients(rows, len(draw.samples), progress.iteration + 1, scale)
        if measures.finite:
            progress.updates += 1
            self.trainer.update(measures, progress.updates, *rates)
        progress.skipped += not measures.finite
        progress.loss_scale = loss_scale.next_scale(progress.loss_scale, config.precision, not measures.finite)
        progress.iteration += 1
        progress.consumed_samples += len(draw.samples)
        self.state_bytes = self.state_bytes or max(self.world.gather(self.trainer.state_bytes))
        seconds = time.perf_counter() - started
        speed = len(draw.samples) * config.model.seq_length / seconds
        record = {
            "iteration": progress.iteration,
            "consumed_samples": progress.consumed_samples,
            "loss": measures.loss,
            "grad_norm": measures.grad_norm,
            "lr": rates[0],
            "step_time_s": seconds,
            "tokens_per_s": speed,
            "tflops_per_rank": speed * sizes.flops_per_token(config) / config.world_size / 1e12,
            "state_bytes": self.state_bytes,
            "skipped_total": progress.skipped,
        }
        if config.logging.log_params_norm:
            record["params_norm"] = self.trainer.weight_norm()
        self.reporter.write(record | ({} if measures.finite else {"skipped": True}))

    def _evaluate(self, split: str) -> None:
        config = self.config
        if self.job.datasets.get(split):
            start = Position(config.model.seed, config.model.seq_length)
            batches = self._batches(split, start, iter([config.batch.global_batch_size] * config.logging.eval_iters))
            loss = self.trainer.evaluate(rows for _, rows in batches)
            self.reporter.write({"iteration": self.progress.iteration, f"{split}_loss": loss})
