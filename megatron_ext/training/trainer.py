"""This rank's model and optimizer, and the three things done with them: gradients, an update, an evaluation."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor, nn

from megatron_ext.architecture import architecture_of
from megatron_ext.architecture.terms import loss_terms
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.schema import Config
from megatron_ext.data.loader import Rows
from megatron_ext.faults.stragglers import Pace
from megatron_ext.model.balance import Balance
from megatron_ext.model.gpt import build_chunks
from megatron_ext.model.initialize import draw
from megatron_ext.model.inputs import Microbatch, cut, microbatches
from megatron_ext.model.placement import whole
from megatron_ext.model.tally import Tally
from megatron_ext.optim.update import Update
from megatron_ext.runtime import device as devices
from megatron_ext.runtime.ranks import rank_cores
from megatron_ext.runtime.world import World
from megatron_ext.training import warm_up
from megatron_ext.zero.ddp import DDP
from megatron_ext.zero.fsdp import FSDP
from megatron_ext.zero.interface import DataParallel, Observer, Shard, storage_bytes
from megatron_ext.zero.ownership import Ownership


@dataclass(frozen=True)
class Measures:
    """What all ranks know, and know alike, once the gradients are in."""

    loss: float
    grad_norm: float
    # Turns the summed, scaled gradients into those of the mean loss.
    unscale: float
    # The names of the requests that any rank raised.
    requests: set[str]
    # The mean of each named term.
    terms: dict[str, float]
    # Of the whole model on the whole batch, with attention inside the batch's own documents where it is masked.
    flops: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """One rank's part of the model, with its weights, their gradients and their update."""

    def __init__(self, config: Config, world: World, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.config, self.world, self.heartbeat = config, world, heartbeat
        self._seed_dropout(0)
        self.tally = Tally([term.name for term in loss_terms(config)], world.device)
        self.chunks = build_chunks(config, world.device, self.tally)
        kind = FSDP if config.memory.zero_stage > 1 else DDP
        self.weights: DataParallel = kind(self.chunks, config, world)
        self.optimizer = Update(self.weights, config, world)
        self.ownership = Ownership(self.weights.shards, config, world)
        self.balance = Balance(config, world.device) if architecture_of(config).expert_layers else None
        for chunk in self.chunks:
            chunk.balance = self.balance
        stored = self.balance.stored() if self.balance else ()
        self._routers = [(prefix, Shard(whole(one), range(len(row)), row)) for prefix, one, row in stored]
        self.ownership.owned |= {shard for _, shard in self._routers if world.leads}
        ends = world.pp.rank() in (0, config.parallel.pp - 1)
        self.reads_data = (
            ends or config.data.reset_attention_mask or (config.data.reset_position_ids and config.model.rope)
        )
        self.state_bytes = 0
        self.pace = Pace(world.device)
        self._elements = sum(len(shard.span) for shard in self.weights.shards)
        # Each shard's, from `compute_gradients` until the update.
        self.gradients: list[Tensor] = []
        self._first_step = True
        # The kinds of pass that the chunks have run: with gradients or not, and with document boundaries or not.
        self._warm: set[tuple[bool, bool]] = set()

    @property
    def terms(self) -> list[str]:
        """The fields that this model adds to each record."""
        return self.tally.names + (self.balance.names if self.balance else [])

    def clear(self) -> None:
        """Zero the state. The vocabulary's padding is no part of any piece, and stays zero from here on."""
        for tensor in chain(self.optimizer.tensors(), (shard.master for _, shard in self._routers)):
            tensor.zero_()

    def initialize(self) -> None:
        architecture = architecture_of(self.config)
        with ThreadPoolExecutor(rank_cores(self.world.ranks), "initialize") as threads:
            for shard in self.weights.shards:
                self.heartbeat()
                for piece in shard.pieces():
                    draw(piece, shard.placement.stored, architecture, self.config.model.seed, threads)

    def state(self, with_optimizer: bool) -> Iterator[tuple[str, Shard, Tensor]]:
        """What a checkpoint keeps: each flat tensor, its shard, and the prefix of its checkpoint name."""
        yield from (("", shard, shard.master) for shard in self.weights.shards)
        yield from ((prefix, s, s.master) for prefix, s in self._routers if with_optimizer or not prefix)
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
        requests: Callable[[], dict[str, bool]] = dict,
    ) -> Measures:
        """`requests` is called as late as can be, and gives the same names in the same order on every rank."""
        whole_rows, rows, self.gradients = rows, self._own_tokens(rows), []
        self.weights.zero_gradients()
        self._warm_up(rows, samples)
        self.tally.clear()
        self._seed_dropout(iteration)
        # Dividing by all tokens now keeps fp16 in range. The masked ones are accounted for once they are counted.
        scale = loss_scale / (samples * self.config.model.seq_length)
        if self.balance:
            self.balance.start(scale)
        with self.weights.watch(self.measure_state) if self._first_step else nullcontext():
            totals = self._loss_totals(self._run_pipeline(rows, samples, scale), rows)
        self.gradients = self.weights.gradients()
        self.ownership.sum_gradients(self.gradients)
        if self._first_step:
            self._first_step = False
            self.measure_state()
        own = requests()
        on_host = torch.tensor([self._flops_share(whole_rows), *own.values()], dtype=torch.float64, device=devices.HOST)
        uploaded = devices.upload(on_host, self.world.device)
        square = self.ownership.squared_norm(self.gradients)
        reports = self.balance.reports.flatten() if self.balance else totals[:0]
        shares = torch.cat([reports, totals, square[None], uploaded, *self.tally.totals()])
        sums, self._reports = self.sum_everywhere(shares), shares[: len(reports)]
        loss, tokens, square_sum, *rest = sums[len(reports) :]
        (flops, *raised), terms = rest[: len(uploaded)], self.tally.means(rest[len(uploaded) :])
        terms |= self.balance.measures(sums[: len(reports)]) if self.balance else {}
        unscale = 1 / (scale * max(tokens, 1))
        norm = math.sqrt(square_sum) * unscale
        return Measures(loss / max(tokens, 1), norm, unscale, set(compress(own, raised)), terms, flops)

    def update(
        self, measures: Measures, number: int, lr: float, vocabulary_lr: float, observe: Observer | None = None
    ) -> None:
        limit = self.config.optimizer.clip_grad
        clip = min(1.0, limit / (measures.grad_norm + 1e-6)) if limit else 1.0
        with self.pace.measure("update", self._elements):
            self.optimizer.step(self.gradients, measures.unscale * clip, number, lr, vocabulary_lr, observe)
        if self.balance:
            self.balance.update(self._reports)
        self.weights.publish()

    def score(self, rows: Rows | None) -> np.ndarray:
        """For each token of one global batch's `rows`: its loss, a 1, and a 1 if its label is not the likeliest.

        They are 0 where the token is masked, or is another rank's to count. So the ranks' results add up.
        """
        samples, own = self.config.batch.global_batch_size, self._own_tokens(rows)
        for chunk in self.chunks:
            chunk.eval()
        with torch.no_grad():
            self._warm_up(own, samples)
            outputs = self._run_pipeline(own, samples, None)
        for chunk in self.chunks:
            chunk.train()
        scores = np.zeros((3, samples // self.config.dp, self.config.model.seq_length))
        if outputs and own is not None and self.world.tp.rank() == 0:
            losses, missed = torch.cat(outputs, dim=1).to(devices.HOST).numpy()
            columns = np.concatenate(self.chunks[0].context.runs)
            scores[:, :, columns] = np.where(own.loss_mask > 0, [losses, own.loss_mask, missed], 0)
        return scores

    def weight_norm(self) -> float:
        square = self.ownership.squared_norm([shard.master for shard in self.weights.shards])
        return math.sqrt(self.sum_everywhere(square[None])[0])

    def sum_everywhere(self, values: Tensor) -> list[float]:
        """The one point of a step at which the host waits for the device."""
        if self.world.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def _seed_dropout(self, iteration: int) -> None:
        """TP ranks share a stream, unless sequence parallelism gives each its own tokens."""
        world = self.world
        tp_rank = world.tp.rank() if self.config.parallel.sequence_parallel else 0
        parts = (self.config.model.seed, "dropout", iteration, world.place.weight_copy, world.place.pp, tp_rank)
        model_parallel_cuda_manual_seed(derive_seed(*parts))

    def _own_tokens(self, rows: Rows | None) -> Rows | None:
        return rows if rows is None or self.config.parallel.cp == 1 else cut(rows, self.chunks[0].context.runs)

    def _microbatches(self, rows: Rows | None, samples: int) -> list[Microbatch]:
        return microbatches(rows, samples // (self.config.dp * self.config.batch.micro_batch_size), self.world.device)

    def _warm_up(self, rows: Rows | None, samples: int) -> None:
        """Once for each kind of pass that is compiled apart."""
        kind = torch.is_grad_enabled(), rows is not None and rows.documents is not None
        if self.config.parallel.pp > 1 and kind not in self._warm:
            batch = self._microbatches(rows, samples)[0]
            warm_up.run_chunks_apart(self.chunks, self.weights, batch, self.world, self.heartbeat)
            if not self._warm:
                warm_up.connect_stages(self.chunks, self.world)
            self._warm.add(kind)

    def _run_pipeline(self, rows: Rows | None, samples: int, scale: float | None) -> list[Tensor]:
        """All microbatches forward and, with a scale, backward. The last stage returns the head's output for each."""
        config, modules = self.config, self.weights.modules
        batches = self._microbatches(rows, samples)

        def forward(queue: Iterator[Microbatch], module: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
            self.heartbeat()
            output = module(next(queue), scale, self.pace.measure if scale else None)
            return output, lambda result: (result, 0, result.detach())

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(batches) for _ in modules],
            model=modules,
            num_microbatches=len(batches),
            # The schedule divides this by CP.
            seq_length=config.batch.micro_batch_size * config.model.seq_length,
            micro_batch_size=1,
            forward_only=scale is None,
        )

    def _flops_share(self, rows: Rows | None) -> float:
        """The first stage's first TP rank counts the rows, in equal parts with its CP ranks."""
        place = self.world.place
        if rows is None or place.tp or place.pp:
            return 0
        architecture = self.chunks[0].architecture
        flops = sum(length * architecture.flops_per_token_of(length) for length in rows.attended_lengths())
        return flops / self.config.parallel.cp

    def _loss_totals(self, losses: list[Tensor], rows: Rows | None) -> Tensor:
        """This rank's share of (loss sum, tokens)."""
        totals = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        if losses and rows is not None and self.world.tp.rank() == 0:
            totals[0].add_(torch.stack(losses).double().sum())
            totals[1].add_(int((rows.loss_mask > 0).sum()))
        return totals
