"""This rank's model and optimizer, and the three things done with them: gradients, an update, an evaluation."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ext.architecture import architecture_of
from megatron_ext.architecture.context import own_runs
from megatron_ext.architecture.terms import MAX_LOGIT
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.schema import Config
from megatron_ext.data.loader import Rows, looking_ahead
from megatron_ext.faults.stragglers import Pace
from megatron_ext.mcore.layers import seed_dropout
from megatron_ext.mcore.schedules import Pipeline
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.head import Head, Objective
from megatron_ext.nn.initialize import draw
from megatron_ext.nn.inputs import Microbatch, cut, microbatches
from megatron_ext.nn.model import LocalModel
from megatron_ext.nn.stage import RunBlocks, Sums
from megatron_ext.optim import qk_clip
from megatron_ext.optim.update import Update
from megatron_ext.parallel import pairing
from megatron_ext.parallel.placement import whole
from megatron_ext.parallel.step_metrics import StepMetrics, Totals
from megatron_ext.parallel.world import World
from megatron_ext.parallel.zero.ddp import DDP
from megatron_ext.parallel.zero.fsdp import FSDP
from megatron_ext.parallel.zero.interface import DataParallel, Observer, Shard, storage_bytes
from megatron_ext.parallel.zero.ownership import Ownership
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.ranks import rank_cores
from megatron_ext.training import warm_up


@dataclass(frozen=True)
class Measures:
    """What all ranks know, and know alike, once the gradients are in."""

    loss: float
    grad_norm: float
    # Turns the summed, scaled gradients into those of the mean loss.
    unscale: float
    # The names of the requests that any rank has raised.
    requests: set[str]
    # The mean of each named term.
    terms: dict[str, float]
    # Of the whole model on the whole batch, with attention inside the batch's own documents where it is masked.
    flops: float
    totals: Totals

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """One rank's part of the model, with its weights, their gradients and their update."""

    def __init__(self, config: Config, world: World, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.config, self.world, self.heartbeat = config, world, heartbeat
        self._seed_dropout(0)
        self.metrics = StepMetrics(world.device)
        for name in ("loss", "squared norm"):
            self.metrics.declare(name)
        self.model = LocalModel(config, world.groups, world.device, self.metrics)
        self.stages = self.model.stages
        for stage in self.stages:
            stage.run_blocks = partial(self._timed, stage.run_blocks)
        kind = FSDP if config.memory.zero_stage > 1 else DDP
        self.weights: DataParallel = kind(self.stages, config, world)
        self.pipeline = Pipeline(
            self.model.core, world.groups.for_megatron(), self.weights.no_sync, self.weights.start_gathers
        )
        if config.overlaps_ep:
            self.pipeline.pair_passes(partial(pairing.run_together, world.device))
        self.optimizer = Update(self.weights, config, world)
        self.ownership = Ownership(self.weights.shards, config, world)
        stored = (one for state in self.model.states for one in state.stored())
        self._part_state = [(prefix, Shard(whole(one), range(len(row)), row)) for prefix, one, row in stored]
        self.ownership.owned |= {shard for _, shard in self._part_state if world.is_rank_zero}
        self.ownership.owned |= self.optimizer.owners_shards()
        self.reads_data = (
            world.place.pp in (0, config.parallel.pp - 1)
            or config.data.reset_attention_mask
            or (config.data.reset_position_ids and config.model.rope)
            or architecture_of(config).has_plugin_parts
        )
        self._own_runs = own_runs(config, world.groups.cp.rank())
        self.state_bytes = 0
        self.pace = Pace(world.device)
        self._elements = sum(len(shard.span) for shard in self.weights.shards)
        # Each shard's, from `compute_gradients` until the update.
        self.gradients: list[Tensor] = []
        self._first_step = True
        # The kinds of pass that the stages have run: with gradients or not, and with document boundaries or not.
        self._warm: set[tuple[bool, bool]] = set()

    @property
    def terms(self) -> list[str]:
        """The fields that this model adds to each record."""
        return self.model.terms

    def clear(self) -> None:
        """Zero the state. The vocabulary's padding is no part of any piece, and stays zero from here on."""
        for tensor in chain(self.optimizer.tensors(), (shard.master for _, shard in self._part_state)):
            tensor.zero_()

    def initialize(self, only: Container[Shard] | None = None) -> None:
        architecture = architecture_of(self.config)
        with ThreadPoolExecutor(rank_cores(self.world.ranks), "initialize") as threads:
            for shard in (shard for shard in self.weights.shards if only is None or shard in only):
                self.heartbeat()
                for piece in shard.pieces():
                    draw(piece, shard.placement.stored, architecture, self.config.model.seed, threads)

    def state(self, with_optimizer: bool) -> Iterator[tuple[str, Shard, Tensor]]:
        """What a checkpoint keeps: each flat tensor, its shard, and the prefix of its checkpoint name."""
        yield from (("", shard, shard.master) for shard in self.weights.shards)
        yield from ((prefix, s, s.master) for prefix, s in self._part_state if with_optimizer or not prefix)
        if with_optimizer:
            yield from ((f"optimizer.state.{name}.", shard, tensor) for name, shard, tensor in self.optimizer.state())

    def measure_state(self) -> None:
        held = storage_bytes(chain(self.weights.tensors(), self.optimizer.tensors()), self.world.device)
        self.state_bytes = max(self.state_bytes, held)

    def compute_gradients(
        self,
        rows: Rows | None,
        samples: int,
        iteration: int,
        loss_scale: float = 1.0,
        requests: Callable[[], Mapping[str, bool]] = dict,
    ) -> Measures:
        """`requests` is called as late as can be, and gives the same names in the same order on every rank."""
        whole_rows, rows, self.gradients = rows, self._own_tokens(rows), []
        self.weights.zero_gradients()
        self._warm_up(rows, samples)
        self.metrics.clear()
        self._seed_dropout(iteration)
        # Dividing by all tokens now keeps fp16 in range. The masked ones are accounted for once they are counted.
        scale = loss_scale / (samples * self.config.model.seq_length)
        self.model.start_step(scale * self._share_of_labels(whole_rows))
        with self.weights.watch(self.measure_state) if self._first_step else nullcontext():
            losses = self._run_pipeline(rows, samples, partial(Head.loss, scale=scale))
        self.gradients = self.weights.gradients()
        self.ownership.sum_gradients(self.gradients)
        if self._first_step:
            self._first_step = False
            self.measure_state()
        counts = bool(losses) and self.world.place.tp == 0
        for loss in losses if counts else ():
            self.metrics.add("loss", loss)
        self.metrics.add("squared norm", self.ownership.squared_norm(self.gradients))
        self.metrics.give("tokens", (rows.loss_mask > 0).sum() if counts and rows else 0)
        self.metrics.give("filled", (rows.filled > 0).sum() if counts and rows and rows.filled is not None else 0)
        self.metrics.give("flops", self._flops_share(whole_rows))
        own_requests = requests()
        for name, is_raised in own_requests.items():
            self.metrics.give(f"request {name}", is_raised)
        totals = self.metrics.reduce()
        tokens = max(totals["tokens"], 1)
        unscale = 1 / (scale * tokens)
        return Measures(
            loss=totals["loss"] / tokens,
            grad_norm=math.sqrt(totals["squared norm"]) * unscale,
            unscale=unscale,
            requests={name for name in own_requests if totals[f"request {name}"]},
            terms=self.model.measures(totals, tokens),
            flops=totals["flops"],
            totals=totals,
        )

    def _share_of_labels(self, rows: Rows | None) -> float:
        """The sum of all gradients is divided by the labels. This makes that of a router's terms a mean over tokens."""
        if rows is None or rows.filled is None or not self.config.model.num_experts:
            return 1.0
        labels, tokens = self.world.sum_numbers(np.array([(rows.loss_mask > 0).sum(), (rows.filled > 0).sum()], float))
        return float(max(labels, 1) / max(tokens, 1))

    def update(
        self, measures: Measures, number: int, lr: float, vocabulary_lr: float, observe: Observer | None = None
    ) -> None:
        limit = self.config.optimizer.clip_grad
        clip = min(1.0, limit / (measures.grad_norm + 1e-6)) if limit else 1.0
        with self.pace.measure("update", self._elements):
            self.optimizer.step(self.gradients, measures.unscale * clip, number, lr, vocabulary_lr, observe)
        if self.config.optimizer.qk_clip:
            qk_clip.clip(self.weights.shards, measures.totals.table(MAX_LOGIT), self.config)
        for state in self.model.states:
            state.update(measures.totals)
        self.weights.sync_parameters()

    def score(self, rows: Rows | None, samples: int = 0) -> np.ndarray:
        """For each token of one global batch's `rows`: its loss, a 1, and a 1 if its label is not the likeliest.

        They are 0 where the token is masked, or is another rank's to count. So the ranks' results add up.
        """
        samples, own = samples or self.config.batch.global_batch_size, self._own_tokens(rows)
        self.model.train(False)
        with torch.no_grad():
            self._warm_up(own, samples)
            outputs = self._run_pipeline(own, samples, Head.score)
        self.model.train(True)
        scores = np.zeros((3, samples // self.config.dp, self.config.model.seq_length))
        if outputs and own is not None and self.world.groups.tp.rank() == 0:
            losses, missed = torch.cat(outputs, dim=1).to(devices.HOST).numpy()
            columns = np.concatenate(self._own_runs)
            scores[:, :, columns] = np.where(own.loss_mask > 0, [losses, own.loss_mask, missed], 0)
        return scores

    def weight_norm(self) -> float:
        square = self.ownership.squared_norm([shard.master for shard in self.weights.shards])
        return math.sqrt(self.world.sum_numbers(np.array([square.item()]))[0])

    def _seed_dropout(self, iteration: int) -> None:
        """TP ranks share a stream, unless sequence parallelism gives each its own tokens."""
        world = self.world
        tp_rank = world.groups.tp.rank() if self.config.parallel.sequence_parallel else 0
        parts = (self.config.model.seed, "dropout", iteration, world.place.weight_copy, world.place.pp, tp_rank)
        seed_dropout(derive_seed(*parts), world.place.tp)

    def _own_tokens(self, rows: Rows | None) -> Rows | None:
        if rows is not None and self.stages[-1].ahead:
            rows = looking_ahead(rows, len(self.stages[-1].ahead))
        return rows if rows is None or self.config.parallel.cp == 1 else cut(rows, self._own_runs)

    def _microbatches(self, rows: Rows | None, samples: int) -> list[Microbatch]:
        count = samples // (self.config.dp * self.config.batch.micro_batch_size)
        return microbatches(rows, count, self.config, self.world.device)

    def _warm_up(self, rows: Rows | None, samples: int) -> None:
        """Once for each kind of pass that is compiled apart."""
        kind = torch.is_grad_enabled(), rows is not None and rows.documents is not None
        if self.config.parallel.pp > 1 and kind not in self._warm:
            batch = self._microbatches(rows, samples)[0]
            warm_up.run_stages_apart(self.stages, self.weights, batch, self.heartbeat)
            if not self._warm:  # in the middle of a schedule, NCCL can hang as it connects
                self.pipeline.connect(self.world.device)
            self._warm.add(kind)

    def _run_pipeline(self, rows: Rows | None, samples: int, objective: Objective) -> list[Tensor]:
        """The last stage returns the objective's result for each microbatch."""

        def forward(module: nn.Module, batch: Microbatch) -> Tensor:
            self.heartbeat()
            return module(batch, objective)

        tokens = self.config.batch.micro_batch_size * self.config.model.seq_length
        self.weights.prefetch()
        return self.pipeline.run(self.weights.modules, self._microbatches(rows, samples), tokens, forward)

    def _timed(
        self, run: RunBlocks, numbers: Sequence[int], hidden: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Sums]:
        units = 0 if pairing.is_paired() else len(numbers)  # a pair's time says nothing of these layers alone
        with self.pace.measure("layers", units) if context.training else nullcontext():
            return run(numbers, hidden, context)

    def _flops_share(self, rows: Rows | None) -> float:
        """The first stage's first TP rank counts the rows, in equal parts with its CP ranks."""
        place = self.world.place
        if rows is None or place.tp or place.pp:
            return 0
        architecture = architecture_of(self.config)
        flops = sum(length * architecture.flops_per_token_of(length) for length in rows.attended_lengths())
        return flops / self.config.parallel.cp
