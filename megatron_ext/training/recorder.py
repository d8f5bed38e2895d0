"""Turns what happens in the loop into records."""

import time
from dataclasses import astuple
from functools import partial

from megatron_ext.architecture import architecture_of
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.common.places import Place
from megatron_ext.config.layout import describe_layout
from megatron_ext.data.sampler import Position
from megatron_ext.faults.collapse import Collapse
from megatron_ext.faults.stragglers import REPORT_INTERVAL, RankReport, Stragglers
from megatron_ext.job import Job, legs
from megatron_ext.metrics.dashboards import TensorBoard, Wandb
from megatron_ext.metrics.records import Record
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.planner import hardware
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.ranks import host_cores
from megatron_ext.training.trainer import Measures, Trainer


class Recorder:
    def __init__(self, trainer: Trainer, reporter: Reporter, started: float) -> None:
        self._trainer, self._reporter, self._config, self._world = trainer, reporter, trainer.config, trainer.world
        self._card = hardware.recognize(devices.name(self._world.device))
        self._stragglers = Stragglers(self._config.grid.fewest_ranks // self._config.grid.pp)
        self._collapse = Collapse(architecture_of(self._config))
        self._crowded = any(
            self._world.gather(self._world.ranks.local_size > host_cores() and not devices.is_gpu(self._world.device))
        )
        self._counted_until = started
        self._steps = self._state_bytes = self._memory_bytes = 0
        self._save_seconds = self._reported_save_seconds = self._waited = 0.0
        self.step_seconds = 0.0

    def start(self, job: Job, progress: Progress, last: int, run_id: str, loaded: Place | None) -> None:
        config, settings, parent = self._config, self._config.logging, job.start.parent
        if settings.wandb_project:
            self._reporter.add("W&B", partial(Wandb, config, run_id, self._reporter.say, parent))
        if settings.tensorboard_dir:
            first = None if config.checkpoint.eval_only else progress.iteration + 1
            self._reporter.add("--tensorboard-dir", partial(TensorBoard, settings.tensorboard_dir, first))
        if progress.iteration < last and self._world.is_rank_zero:
            layout = describe_layout(config)
            event = {"event": "start", "last_iteration": last, "layout": layout, "run_id": run_id}
            event |= {"terms": names} if (names := self._trainer.terms) else {}
            event |= {"parent": parent} if parent else {}
            event |= {"flags": config.flags() | dict(config.plugins.values), "world_size": config.world_size}
            event |= {"tokenizer": job.tokenizer.describe(), "vocab": config.vocab}
            event |= {"replay": legs.start_fields(job, progress, loaded, devices.name(self._world.device))}
            self._reporter.write({"iteration": progress.iteration + 1} | event)

    def evaluation(self, progress: Progress, results: Record) -> None:
        record = {"iteration": progress.iteration, "consumed_tokens": progress.consumed_tokens} | results
        self._reporter.write(record | {"eval_only": True} if self._config.checkpoint.eval_only else record)

    def saved(self, all_save_seconds: float) -> None:
        self._save_seconds = all_save_seconds

    def skip(self, progress: Progress, reason: str, samples: list[dict]) -> None:
        self._reporter.write({"iteration": progress.iteration, "event": "skip", "reason": reason, "samples": samples})

    def rollback(self, troubled_iteration: int, progress: Progress, replaced: Position) -> None:
        event = {"event": "rollback", "to_iteration": progress.iteration, "rollbacks": progress.rollbacks}
        event |= {"replay": legs.rollback_fields(progress, replaced)}
        self._reporter.write({"iteration": troubled_iteration} | event)

    def step(
        self,
        progress: Progress,
        measures: Measures,
        lr: float,
        samples: int,
        skipped: bool,
        started: float,
        waited: float,
    ) -> None:
        now = time.perf_counter()
        self.step_seconds = now - started
        progress.useful_seconds += 0 if skipped else self.step_seconds - waited
        progress.wall_seconds += now - self._counted_until
        self._counted_until, self._waited = now, self._waited + waited
        if self._steps % REPORT_INTERVAL == 0:
            self._exchange_reports(progress)
        self._steps += 1
        speed = samples * self._config.model.seq_length / self.step_seconds
        flops = measures.flops / self.step_seconds / self._world.size
        record = {
            "iteration": progress.iteration,
            "consumed_samples": progress.consumed_samples,
            "consumed_tokens": progress.consumed_tokens,
            "loss": measures.loss,
            **measures.terms,
            "grad_norm": measures.grad_norm,
            "lr": lr,
            "batch_size": samples,
            "step_time_s": self.step_seconds,
            "tokens_per_s": speed,
            "flops": measures.flops,
            "tflops_per_rank": flops / 1e12,
            "mfu": flops / self._card.peak_flops if self._card else None,
            "state_bytes": self._state_bytes,
            "memory_bytes": self._memory_bytes,
            "data_wait_s": waited,
            "save_wait_s": self._save_seconds - self._reported_save_seconds,
            "goodput": progress.useful_seconds / progress.wall_seconds,
            "skipped_total": progress.skipped,
            "skipped": skipped or None,
            "loss_scale": progress.loss_scale.value if progress.loss_scale else None,
            "params_norm": self._trainer.weight_norm() if self._config.logging.log_params_norm else None,
        }
        if self._config.data.packs:
            tokens = samples * self._config.model.seq_length
            record["padding_share"] = 1 - measures.totals["filled"] / tokens
            record["label_share"] = measures.totals["tokens"] / tokens
        if self._config.data.sft:
            record["chats_too_long"] = sum(cursor.too_long for cursor in progress.position.packed.values())
        self._reported_save_seconds = self._save_seconds
        self._reporter.write({field: value for field, value in record.items() if value is not None})
        if cause := self._collapse.update(measures.terms, samples * self._config.model.seq_length):
            self._reporter.write({"iteration": progress.iteration, "event": "router_collapse", "cause": cause})

    def _exchange_reports(self, progress: Progress) -> None:
        """Over the host's network, so that it never waits for a GPU."""
        layers, update = self._trainer.pace.take("layers"), self._trainer.pace.take("update")
        own = RankReport[float](
            state_bytes=self._trainer.state_bytes,
            memory_bytes=devices.peak_memory(self._world.device),
            layer_unit_seconds=layers.unit_seconds,
            layer_seconds=layers.seconds,
            update_unit_seconds=update.unit_seconds,
            update_seconds=update.seconds,
            data_wait_seconds=self._waited,
            step_seconds=self.step_seconds,
        )
        reports, self._waited = RankReport(*self._world.gather_numbers(list(astuple(own))).T), 0.0
        self._state_bytes, self._memory_bytes = int(reports.state_bytes.max()), int(reports.memory_bytes.max())
        # The first step compiles. CPU ranks that share cores are slow in turns, by the scheduler's choice.
        if not self._steps or self._crowded:
            return
        for slow in self._stragglers.update(reports):
            host = self._world.gather(self._world.ranks.host)[slow.ranks[0]]
            event = {"event": "slow_rank", "ranks": list(slow.ranks), "host": host, "cause": slow.cause}
            self._reporter.write({"iteration": progress.iteration} | event)
