"""Tokens on their way to their experts and back: sorted on this rank, then exchanged among the EP ranks.

Each step back is the transpose of a step there, and so is its gradient. Nothing is summed by atomic adds.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.parallel.groups import named
from megatron_ext.runtime import device as devices


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def sort_by_expert(experts: Tensor) -> tuple[Tensor, Tensor]:
    """The order of the flattened choices, and the place of each choice in it, as [tokens, top-k]."""
    order = experts.flatten().to(torch.int16).argsort(stable=True)
    return order, _inverse(order).view(experts.shape)


def _copies(tokens: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return tokens.index_select(0, order // places.shape[1])


def _sums(rows: Tensor, places: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or devices.is_gpu(rows.device):
        return rows[places].sum(1)
    return F.embedding_bag(places, rows, mode="sum")  # the same, without a copy of all the rows


class Permute(torch.autograd.Function):
    """A copy of each token for each of its experts, sorted."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _copies(tokens, order, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sums(grad, *ctx.saved_tensors), None, None


class Unpermute(torch.autograd.Function):
    """The sum of each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(order, places)
        return _sums(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _copies(grad, *ctx.saved_tensors), None, None


class Exchange(NamedTuple):
    """One microbatch's all-to-all."""

    group: str
    # On the host: the rows sent to each rank, and those received from each.
    sizes: Tensor
    # The rows arrive rank by rank. This sorts them by expert, and this undoes it.
    order: Tensor
    inverse: Tensor
    # The rows of each of this rank's experts.
    counts: Tensor

    def there(self, rows: Tensor) -> Tensor:
        return _there(rows, self.sizes, self.order, self.inverse, self.group)

    def back(self, rows: Tensor, sent: int) -> Tensor:
        return _back(rows, self.sizes, self.order, self.inverse, self.group, sent)


def read_sizes(sizes: Tensor) -> Tensor:
    """The one point of a layer at which the host waits for the device."""
    return sizes.to(devices.HOST)


@torch.library.custom_op("megatron_ext::plan_exchange", mutates_args=())
def plan_exchange(counts: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tensors of an `Exchange`, from this rank's rows for every expert."""
    sent = counts.view(named(group).size(), -1)
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=named(group))
    sizes = read_sizes(torch.stack([sent.sum(1), received.sum(1)]))
    experts = torch.arange(sent.shape[1], dtype=torch.int16, device=counts.device).repeat(len(sent))
    order = experts.repeat_interleave(received.flatten(), output_size=int(sizes[1].sum())).argsort(stable=True)
    return sizes, order, _inverse(order), received.sum(0)


@plan_exchange.register_fake
def _(counts: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # The compiler knows only that there is some number of rows, so one graph serves them all.
    ranks, rows = named(group).size(), torch.library.get_ctx().new_dynamic_size()
    sizes = counts.new_empty(2, ranks, device=devices.HOST)
    return sizes, counts.new_empty(rows), counts.new_empty(rows), counts.new_empty(len(counts) // ranks)


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    output = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(output, rows.detach().contiguous(), received, sent, group=named(group))
    return output


@torch.library.custom_op("megatron_ext::to_experts", mutates_args=())
def _there(rows: Tensor, sizes: Tensor, order: Tensor, inverse: Tensor, group: str) -> Tensor:
    sent, received = sizes.tolist()
    return _all_to_all(rows, sent, received, group).index_select(0, order)


@torch.library.custom_op("megatron_ext::from_experts", mutates_args=())
def _back(rows: Tensor, sizes: Tensor, order: Tensor, inverse: Tensor, group: str, count: int) -> Tensor:
    sent, received = sizes.tolist()
    return _all_to_all(rows.index_select(0, inverse), received, sent, group)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.rows, ctx.group = inputs[0].shape[0], inputs[4]
    ctx.save_for_backward(*inputs[1:4])


_there.register_fake(lambda rows, sizes, order, inverse, group: rows.new_empty(order.shape[0], *rows.shape[1:]))
_back.register_fake(lambda rows, sizes, order, inverse, group, count: rows.new_empty(count, *rows.shape[1:]))
_there.register_autograd(
    lambda ctx, grad: (_back(grad, *ctx.saved_tensors, ctx.group, ctx.rows), None, None, None, None),
    setup_context=_remember,
)
_back.register_autograd(
    lambda ctx, grad: (_there(grad, *ctx.saved_tensors, ctx.group), None, None, None, None, None),
    setup_context=_remember,
)
