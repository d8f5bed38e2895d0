"""The load of all experts: what a step measures of it, and the state by which the routers even it.

Every rank keeps the tables of every layer. They are small, and travel in the step's one all-reduce.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from megatron_ext.architecture import Stored, architecture_of
from megatron_ext.architecture.context import own_runs
from megatron_ext.architecture.terms import FULLEST_EXPERT, IDLE_EXPERTS, router_terms
from megatron_ext.backends.interface import Backend
from megatron_ext.common.seeds import derive_seed
from megatron_ext.nn.feed_forward.router import COUNTS, NEAR_TIES, RouterState, Routing
from megatron_ext.nn.state import PartState
from megatron_ext.parallel.context import take_runs
from megatron_ext.parallel.step_metrics import StepMetrics, Totals
from megatron_ext.runtime.device import HOST

# The last update's load is kept with the optimizer's state: it is no part of the model.
LOAD_PREFIX = "optimizer.state.load."


def _forced_logits(backend: Backend, experts: int) -> Tensor:
    """For this rank's tokens of a microbatch. They follow from a token's place in its sample, whatever the layout."""
    config, groups = backend.config, backend.groups
    generator = torch.Generator().manual_seed(derive_seed(config.model.seed, "forced routes"))
    by_place = torch.randn(config.model.seq_length, experts, generator=generator, device=HOST)
    logits = take_runs(by_place, own_runs(config, groups.cp.rank()) * config.batch.micro_batch_size)
    return logits.chunk(config.parallel.tp)[groups.tp.rank()].to(backend.device)


class Balance(PartState):
    def __init__(self, routers: Mapping[int, Routing], backend: Backend, metrics: StepMetrics) -> None:
        """`routers` are this rank's, by layer."""
        config, device = backend.config, backend.device
        self._architecture = architecture_of(config)
        self._layers = self._architecture.expert_layers
        self._router = next(iter(self._layers.values())).router
        self._terms, self._rate = list(router_terms(config)), config.loss.moe_router_bias_update_rate
        self.names = [*self._terms, FULLEST_EXPERT, IDLE_EXPERTS]
        layers, experts = list(self._layers), self._router.experts
        metrics.declare(COUNTS, experts, layers=layers)
        for name in (NEAR_TIES, *self._terms):
            metrics.declare(name, layers=layers)
        self.bias, self.load = (torch.zeros(len(layers), experts, device=device) for _ in range(2))
        self._loss_scale = torch.ones((), device=device)
        forced = _forced_logits(backend, experts) if config.loss.moe_router_force_load_balancing else None
        for layer, routing in routers.items():
            row = layers.index(layer)
            routing.state = RouterState(self.bias[row], self.load[row], self._loss_scale, forced)

    def start(self, loss_scale: float) -> None:
        self._loss_scale.fill_(loss_scale)

    def measures(self, totals: Totals) -> dict[str, float]:
        counts, tokens = totals.table(COUNTS), max(1, totals[COUNTS] / self._router.topk)
        measures = {name: totals[name] / tokens for name in self._terms}
        measures[FULLEST_EXPERT] = float((counts.max(1) / counts.mean(1)).max())
        return measures | {IDLE_EXPERTS: int((counts == 0).sum()), NEAR_TIES: int(totals[NEAR_TIES])}

    def update(self, totals: Totals) -> None:
        """The counts are whole numbers, so every layout takes the same step."""
        counts = totals.on_device(COUNTS)
        total, even_total = counts.sum(1, keepdim=True), counts * self._router.experts
        self.load.copy_(even_total / total)
        if self._router.has_bias:
            self.bias.add_((total - even_total).sign().float(), alpha=self._rate)

    def stored(self) -> Iterator[tuple[str, Stored, Tensor]]:
        for row, (layer, experts) in enumerate(self._layers.items()):
            for bias in experts.state():
                yield "", self._architecture.stored(bias.under("mlp"), layer), self.bias[row]
            yield LOAD_PREFIX, self._architecture.stored(experts.per_expert("mlp.router"), layer), self.load[row]
