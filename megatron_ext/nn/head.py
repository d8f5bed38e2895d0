"""The output layer and the loss in one, over chunks of tokens, so that the logits never exist whole."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, mappings
from torch import Tensor

from megatron_ext.architecture.terms import Term
from megatron_ext.architecture.usage import loss_chunk_tokens
from megatron_ext.model import accumulation
from megatron_ext.model.tally import Tally


def _statistics(logits: Tensor, targets: Tensor) -> Tensor:
    """For each token: the log of this rank's share of the softmax's sum, and the target's logit if it is here."""
    here = (targets >= 0) & (targets < logits.shape[1])
    picked = logits.gather(1, (targets * here)[:, None])[:, 0].float()
    if torch.compiler.is_compiling():
        log_sum = logits.float().logsumexp(1)
    else:  # in blocks, or it would make two more tensors of the logits' size
        log_sum = torch.cat([rows.float().logsumexp(1) for rows in logits.split(max(1, len(logits) // 8))])
    return torch.stack([log_sum, picked * here])


def _into_gradient(
    logits: Tensor, targets: Tensor, log_sum: Tensor, by_log_sum: Tensor, by_picked: Tensor | None
) -> None:
    by_picked = -by_log_sum if by_picked is None else by_picked
    gradient = logits.float().sub_(log_sum[:, None]).exp_().mul_(by_log_sum[:, None])
    if torch.compiler.is_compiling():
        # A comparison fuses into one kernel with the rest; uncompiled, it would cost two more passes.
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        gradient = gradient + is_target * by_picked[:, None]
    else:
        here = (targets >= 0) & (targets < logits.shape[1])
        gradient.scatter_add_(1, (targets * here)[:, None], (here * by_picked)[:, None])
    logits.copy_(gradient)


class Head(ColumnParallelLinear):
    def __init__(
        self,
        hidden_size: int,
        padded_vocab: int,
        vocab: int,
        on_gpu: bool,
        terms: list[Term],
        tally: Tally,
        **arguments: Any,
    ) -> None:
        super().__init__(hidden_size, padded_vocab, bias=False, **arguments)
        self.first_column = self.tp_group.rank() * self.output_size_per_partition
        self.real_columns = max(0, vocab - self.first_column)
        self.chunk = lambda tokens: loss_chunk_tokens(tokens, self.output_size_per_partition, on_gpu)
        # Beside the cross-entropy, and where their sums go.
        self.terms, self.tally = terms, tally
        self.statistics: Callable[..., Tensor] = _statistics
        self.into_gradient: Callable[..., None] = _into_gradient
        self.accumulates = False

    def accumulate(self) -> None:
        """Add the weight's gradient to its buffer in the forward pass. The loss may then not be scaled again."""
        self.accumulates = True

    def compile_kernels(self) -> None:
        self.statistics = torch.compile(_statistics, dynamic=False)
        self.into_gradient = torch.compile(_into_gradient, dynamic=False)

    def forward(self, hidden: Tensor, tied: Tensor | None, labels: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """The summed cross-entropy of the unmasked tokens. Its gradient is `scale` times that of all the terms.

        The scale is applied before the gradient is rounded to 16 bits, where fp16 would lose it.
        With no scale: each token's cross-entropy, and below it a 1 where its label is not the likeliest.
        """
        if self.sequence_parallel:
            hidden = mappings.gather_from_sequence_parallel_region(hidden, group=self.tp_group)
        else:
            hidden = mappings.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        weight = self.weight if tied is None else tied
        inputs = (hidden.flatten(0, 1), weight, labels.flatten() - self.first_column, mask.flatten())
        if scale is None:
            return self._score(*inputs[:3]).view(2, *labels.shape)
        if torch.is_grad_enabled():
            return _Loss.apply(*inputs, self, scale)
        return self.run(*inputs, None)[0]

    def _logits(self, hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A chunk of tokens at a time, in one buffer."""
        chunk = self.chunk(len(hidden))
        buffer = hidden.new_empty(chunk, len(weight))
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
            # Not minus infinity: a rank may hold nothing but padding, and infinity minus itself is NaN.
            logits[:, self.real_columns :].fill_(torch.finfo(logits.dtype).min / 2)
            yield rows, logits

    def _score(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        scores = []
        for rows, logits in self._logits(hidden, weight):
            log_sum, picked = self._across_ranks(self.statistics(logits.detach(), targets[rows]))
            highest, column = logits.max(1)
            best = self._gather(torch.stack([highest.float(), (column != targets[rows]).float()]))
            # Of equal logits the first wins, on any number of ranks.
            missed = best[1::2].gather(0, best[0::2].argmax(0, keepdim=True))[0]
            scores.append(torch.stack([log_sum - picked, missed]))
        return torch.cat(scores, dim=1)

    def run(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, mask: Tensor, scale: float | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The loss and, with a scale, its gradients: taking them now saves computing the logits a second time."""
        wanted = [hidden] if self.accumulates else [hidden, weight]
        grads = [] if scale is None else [torch.empty_like(tensor) for tensor in wanted]
        losses = []
        for rows, logits in self._logits(hidden, weight):
            log_sum, picked = self._across_ranks(self.statistics(logits.detach(), targets[rows]))
            losses.append(log_sum - picked)
            if scale is not None:
                slopes = self._slopes(log_sum, picked, mask[rows], scale)
                self.into_gradient(logits.detach(), targets[rows], log_sum, *slopes)
                torch.mm(logits, weight, out=grads[0][rows])
                if self.accumulates:
                    accumulation.add_matmul(weight, logits.T, hidden[rows])
                else:
                    grads[1].addmm_(logits.T, hidden[rows], beta=min(rows.start, 1))
        return (torch.cat(losses) * mask).sum(), grads

    def _slopes(self, log_sum: Tensor, picked: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor | None]:
        """The loss's slope in each token's log-sum and picked logit. The second is None if it is minus the first."""
        if not self.terms:
            return mask * scale, None
        with torch.enable_grad():
            log_sum, picked = (x.detach().requires_grad_() for x in (log_sum, picked))
            loss = log_sum - picked
            for term in self.terms:
                values = term.of_token(log_sum, picked)
                if self.tp_group.rank() == 0:
                    self.tally.add(term.name, (values.detach() * mask).sum(), mask.sum())
                if term.weight:
                    loss = loss + term.weight * values
            by_log_sum, by_picked = torch.autograd.grad(loss, (log_sum, picked), mask * scale)
        return by_log_sum, by_picked

    def _across_ranks(self, statistics: Tensor) -> tuple[Tensor, Tensor]:
        if self.tp_group.size() == 1:
            return statistics[0], statistics[1]
        gathered = self._gather(statistics)
        return gathered[0::2].logsumexp(0), gathered[1::2].sum(0)

    def _gather(self, rows: Tensor) -> Tensor:
        if self.tp_group.size() == 1:
            return rows
        gathered = rows.new_empty(len(rows) * self.tp_group.size(), rows.shape[1])
        dist.all_gather_into_tensor(gathered, rows, group=self.tp_group)
        return gathered


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, mask: Tensor, head: Head, scale: float
    ) -> Tensor:
        loss, ctx.grads = head.run(hidden, weight, targets, mask, scale)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not kept: autograd then adopts the weight's gradient without copying it.
        grads, ctx.grads = ctx.grads, None
        if len(grads) == 1:
            return grads[0], None, None, None, None, None
        return grads[0].mul_(grad), grads[1].mul_(grad), None, None, None, None
