"""The module of a feed-forward part with experts. No token is dropped."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_ext.architecture import Experts
from megatron_ext.config.schema import Config
from megatron_ext.model import dispatch
from megatron_ext.backends.local.grouped_matmul import grouped_matmul
from megatron_ext.model.parts import MLPModule, PartModule, activate
from megatron_ext.nn.feed_forward.router import RouterState, Routes, Routing


class GroupedLinear(nn.Module):
    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.experts = experts
        self.weight = nn.Parameter(torch.empty(experts * outputs, inputs))
        self.bias = nn.Parameter(torch.empty(experts * outputs)) if bias else None

    def forward(self, rows: Tensor, ends: Tensor, bias_factors: Tensor | None = None) -> Tensor:
        output = grouped_matmul(rows, self.weight.unflatten(0, (self.experts, -1)), ends)
        if self.bias is None:
            return output
        experts = (torch.arange(rows.shape[0], device=rows.device)[:, None] >= ends).sum(1)
        # In fp32, since its gradient is a sum that is rounded at each of an expert's rows.
        bias = self.bias.float().view(self.experts, -1).index_select(0, experts)
        return output + (bias if bias_factors is None else bias * bias_factors).to(output.dtype)


class LocalExperts(nn.Module):
    """This rank's experts."""

    def __init__(self, part: Experts, config: Config) -> None:
        super().__init__()
        count, mlp = part.router.experts // config.parallel.ep, part.expert
        self.linear_fc1 = GroupedLinear(count, mlp.hidden, mlp.inner_width, mlp.bias)
        self.linear_fc2 = GroupedLinear(count, mlp.width, mlp.hidden, mlp.bias)
        self.function, self.gated = mlp.activation.function, mlp.activation.gated
        self.selective = config.recomputes_selectively

    def forward(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        """Runs the layer that they are part of. FSDP's hooks for them thus fire around its graph, not inside it."""
        return layer(*inputs)

    def compute(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0).int()
        wide = self.linear_fc1(rows, ends)
        if self.selective and self.training:
            return checkpoint(self._narrow, wide, weights, ends, use_reentrant=False, preserve_rng_state=False)
        return self._narrow(wide, weights, ends)

    def _narrow(self, wide: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        # The router's weight goes in here, so that its gradient needs no copy of the experts' outputs.
        weighted = (activate(self.function, self.gated, wide) * weights).to(wide.dtype)
        return self.linear_fc2(weighted, ends, weights)


class ExpertsModule(PartModule):
    router: Any
    experts: LocalExperts
    shared_experts: MLPModule
    shared_gate: Tensor

    def __init__(self, part: Experts, config: Config) -> None:
        shared = {"shared_experts": MLPModule(part.shared, config)} if part.shared else {}
        super().__init__(part, config, {"experts": LocalExperts(part, config), **shared})
        self.routing, self.exchanges = Routing(part.router, config), config.parallel.ep > 1
        self.has_shared, self.gates_shared = part.shared is not None, part.gates_shared

    def forward(self, hidden: Tensor, state: RouterState) -> tuple[Tensor, Tensor | None]:
        """The output, and the router's report."""
        tokens = hidden.flatten(0, 1)
        routes = self.routing.route(tokens, self.router.weight, state, self.training)
        output = self._routed(tokens, routes).view(hidden.shape)
        if self.has_shared:
            shared = self.shared_experts(hidden)
            output = output + (shared * F.linear(hidden, self.shared_gate).sigmoid() if self.gates_shared else shared)
        return output, routes.report

    def _routed(self, tokens: Tensor, routes: Routes) -> Tensor:
        order, places = dispatch.sort_by_expert(routes.experts)
        rows, weights = dispatch.Spread.apply(tokens, order, places), routes.weights.flatten().gather(0, order)[:, None]
        if self.exchanges:
            exchange = dispatch.Exchange(*dispatch.plan_exchange(routes.counts.long()))
            results = self.experts.compute(exchange.there(rows), exchange.there(weights), exchange.counts)
            results = exchange.back(results, len(order))
        else:
            results = self.experts.compute(rows, weights, routes.counts.long())
        return dispatch.Collect.apply(results, order, places)
