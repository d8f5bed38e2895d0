"""The module of a feed-forward part with experts. No token is dropped."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.architecture import Experts
from megatron_ext.architecture.feed_forward.activations import Activation
from megatron_ext.backends.interface import Backend, ExpertRows
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.feed_forward import dispatch
from megatron_ext.nn.feed_forward.mlp import MLPModule, activate
from megatron_ext.nn.feed_forward.router import Routes, Routing
from megatron_ext.nn.part import PartModule
from megatron_ext.parallel.groups import name_of


class GroupedLinear(nn.Module):
    """One expert's rows of the weight follow another's, so that ZeRO cuts them evenly."""

    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool, backend: Backend) -> None:
        super().__init__()
        self.experts, self.multiply = experts, backend.grouped_linear(experts, inputs, outputs)
        self.weight = nn.Parameter(torch.empty(experts * outputs, inputs))
        self.bias = nn.Parameter(torch.empty(experts * outputs)) if bias else None

    def forward(self, rows: Tensor, layout: ExpertRows, bias_factors: Tensor | None = None) -> Tensor:
        output = self.multiply(rows, self.weight.unflatten(0, (self.experts, -1)), layout)
        if self.bias is None:
            return output
        # As a matmul, whose gradient is summed in fp32 and which keeps no copy of the bias for each row.
        places = torch.arange(rows.shape[0], device=rows.device)[:, None]
        is_own = (places < layout.ends) & (places >= F.pad(layout.ends[:-1], (1, 0)))
        factors = is_own if bias_factors is None else is_own * bias_factors
        return torch.addmm(output, factors.to(output.dtype), self.bias.view(self.experts, -1))


def _weighted(activation: Activation, wide: Tensor, weights: Tensor) -> Tensor:
    """The router's weight goes in here, so that its gradient needs no copy of the experts' outputs."""
    return (activate(activation, wide) * weights).to(wide.dtype)


class LocalExperts(nn.Module):
    """This rank's experts."""

    def __init__(self, part: Experts, backend: Backend) -> None:
        super().__init__()
        count, mlp = part.router.experts // backend.config.parallel.ep, part.expert
        self.linear_fc1 = GroupedLinear(count, mlp.hidden, mlp.inner_width, mlp.bias, backend)
        self.linear_fc2 = GroupedLinear(count, mlp.width, mlp.hidden, mlp.bias, backend)
        self.activate = partial(backend.fused(_weighted, dynamic=True), mlp.activation)
        self.backend, self.selective = backend, backend.config.recomputes_selectively

    def forward(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        layout = self.backend.expert_rows(counts)
        wide, weights = self.linear_fc1(layout.padded(rows), layout), layout.padded(weights)
        project = partial(self.linear_fc2, layout=layout, bias_factors=weights)
        if self.selective and self.training:
            return layout.unpadded(self.backend.recomputing(self.activate, project, wide, weights))
        return layout.unpadded(project(self.activate(wide, weights)))


class ExpertsModule(PartModule):
    router: Any
    experts: LocalExperts
    shared_experts: MLPModule
    shared_gate: Tensor

    def __init__(self, part: Experts, backend: Backend) -> None:
        shared = {"shared_experts": MLPModule(part.shared, backend)} if part.shared else {}
        super().__init__(part, backend, {"experts": LocalExperts(part, backend), **shared})
        self.routing = Routing(part.router, backend.config, backend.groups)
        self.ep, self.exchanges = name_of(backend.groups.ep, "ep"), backend.groups.ep.size() > 1
        self.has_shared, self.gates_shared = part.shared is not None, part.gates_shared

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        tokens = hidden.flatten(0, 1)
        routes = self.routing.route(tokens, self.router, context.training, context.filled)
        for name, total in routes.sums.items():
            context.add_sum(name, total)
        output = self._routed(tokens, routes).view(hidden.shape)
        if self.has_shared:
            shared = self.shared_experts(hidden, context)
            output = output + (shared * F.linear(hidden, self.shared_gate).sigmoid() if self.gates_shared else shared)
        return output

    def _routed(self, tokens: Tensor, routes: Routes) -> Tensor:
        order, places = dispatch.sort_by_expert(routes.experts)
        rows, weights = (
            dispatch.Permute.apply(tokens, order, places),
            routes.weights.flatten().gather(0, order)[:, None],
        )
        if self.exchanges:
            exchange = dispatch.Exchange(self.ep, *dispatch.plan_exchange(routes.counts.long(), self.ep))
            results = self.experts(exchange.there(rows), exchange.there(weights), exchange.counts)
            results = exchange.back(results, len(order))
        else:
            results = self.experts(rows, weights, routes.counts.long())
        return dispatch.Unpermute.apply(results, order, places)
