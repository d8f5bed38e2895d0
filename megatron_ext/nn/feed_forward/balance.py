"""The load of all experts: what a step measures of it, and the state by which the routers even it.

Every rank keeps the tables of every layer. They are small, and travel in the step's one all-reduce.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_ext.architecture import Stored, architecture_of
from megatron_ext.architecture.context import own_runs
from megatron_ext.architecture.terms import FULLEST_EXPERT, IDLE_EXPERTS, router_terms
from megatron_ext.common.seeds import derive_seed
from megatron_ext.config.schema import Config
from megatron_ext.nn.feed_forward.router import RouterState
from megatron_ext.runtime.device import HOST

# The last update's load is kept with the optimizer's state: it is no part of the model.
LOAD_PREFIX = "optimizer.state.load."


def _forced_logits(config: Config, experts: int) -> Tensor:
    """For this rank's tokens of a microbatch. They follow from a token's place in its sample, whatever the layout."""
    generator = torch.Generator().manual_seed(derive_seed(config.model.seed, "forced routes"))
    by_place = torch.randn(config.model.seq_length, experts, generator=generator, device=HOST)
    runs = own_runs(config, parallel_state.get_context_parallel_rank()) * config.batch.micro_batch_size
    logits = torch.cat([by_place[run.start : run.stop] for run in runs])
    return logits.chunk(config.parallel.tp)[parallel_state.get_tensor_model_parallel_rank()]


class Balance:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._architecture = architecture_of(config)
        self._layers = self._architecture.expert_layers
        self._rows = {layer: row for row, layer in enumerate(self._layers)}
        self._router = next(iter(self._layers.values())).router
        self._terms, self._rate = list(router_terms(config)), config.loss.moe_router_bias_update_rate
        self.names = [*self._terms, FULLEST_EXPERT, IDLE_EXPERTS]
        layers, experts = len(self._layers), self._router.experts
        self.bias, self.load = (torch.zeros(layers, experts, device=device) for _ in range(2))
        self.loss_scale = torch.ones((), device=device)
        # A row for each layer: the sum of its router's reports.
        self.reports = torch.zeros(layers, experts + 1 + len(self._terms), dtype=torch.float64, device=device)
        forced = _forced_logits(config, experts).to(device) if config.loss.moe_router_force_load_balancing else None
        self._states = {
            layer: RouterState(self.bias[row], self.load[row], self.loss_scale, forced)
            for layer, row in self._rows.items()
        }

    def state_of(self, layer: int) -> RouterState:
        return self._states[layer]

    def start(self, loss_scale: float) -> None:
        self.reports.zero_()
        self.loss_scale.fill_(loss_scale)

    def add(self, reports: dict[int, Tensor]) -> None:
        """By layer, for one microbatch in one chunk."""
        first = self._rows[min(reports)]
        self.reports[first : first + len(reports)] += torch.stack(list(reports.values()))

    def measures(self, summed: Sequence[float]) -> dict[str, float]:
        """From the sum of all ranks' `reports`."""
        table = np.reshape(summed, self.reports.shape)
        counts, ties, terms = np.split(table, [self._router.experts, self._router.experts + 1], axis=1)
        means = terms.sum(0) / (counts.sum() / self._router.topk)
        measures = dict(zip(self._terms, means.tolist(), strict=True))
        measures[FULLEST_EXPERT] = float((counts.max(1) / counts.mean(1)).max())
        return measures | {IDLE_EXPERTS: int((counts == 0).sum()), "near_ties": int(ties.sum())}

    def update(self, summed: Tensor) -> None:
        """The counts are whole numbers, so every layout takes the same step."""
        counts = summed.view(self.reports.shape)[:, : self._router.experts]
        total, even_total = counts.sum(1, keepdim=True), counts * self._router.experts
        self.load.copy_(even_total / total)
        if self._router.has_bias:
            self.bias.add_((total - even_total).sign().float(), alpha=self._rate)

    def stored(self) -> Iterator[tuple[str, Stored, Tensor]]:
        """What a checkpoint keeps, with the prefix of its name."""
        for layer, experts in self._layers.items():
            row = self._rows[layer]
            for bias in experts.state():
                yield "", self._architecture.stored(bias.under("mlp"), layer), self.bias[row]
            yield LOAD_PREFIX, self._architecture.stored(experts.per_expert("mlp.router"), layer), self.load[row]
