"""The recurrent layers' scan in PyTorch, for a CPU: a chunk of tokens at a time, in fp32, with its backward pass.

Each token multiplies the state S by its decay, and adds key ⊗ u. In Mamba-2, u is step × value. Under the delta rule
it is step × (value - key · S), and a chunk's u's solve one triangular system. The output is query · S.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

# The tokens that it takes at once.
CHUNK = 32
# What has decayed by more than e to this is lost in fp32's rounding.
FORGOTTEN = -30.0


def _exp(log_decay: Tensor) -> Tensor:
    """Exactly 0 for what is forgotten. Denormal numbers would slow each matmul tenfold."""
    return F.threshold(log_decay, FORGOTTEN, -torch.inf).exp_()


def _chunks(x: Tensor, groups: int) -> list[Tensor]:
    """Views of [samples, tokens, heads, ...], each as [samples, groups, a group's heads, tokens, channels]."""
    x = x if x.dim() == 4 else x[..., None]
    return list(x.unflatten(2, (groups, -1)).movedim(1, 3).split(CHUNK, dim=3))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


class _Chunk:
    """Its tokens' inputs, and what follows from those and from the state before them."""

    def __init__(self, inputs: Sequence[Tensor], state: Tensor | None, corrects: bool) -> None:
        self.query, self.key, self.value, log_decay, self.step = (x.float().contiguous() for x in inputs)
        shape = (*self.value.shape[:3], self.key.shape[-1], self.value.shape[-1])
        self.state, self.corrects = self.value.new_zeros(shape) if state is None else state, corrects
        # The decay from the chunk's start to each token, from token j to token i, and from each token to the end.
        # Each is a sum of its own terms. A difference of running sums would lose digits, and could not hold -inf.
        self.from_start = _exp(log_decay.cumsum(-2))
        self.between = _exp(log_decay.expand(*log_decay.shape[:-1], log_decay.shape[-2]).tril(-1).cumsum(-2)).tril_()
        self.to_end, self.over_all = self.between[..., -1, :, None], self.from_start[..., -1:, :]

    @cached_property
    def overlaps(self) -> Tensor:
        """Of each key with those before it."""
        return (self.key @ self.key.mT).tril_(-1) * self.between

    @cached_property
    def scores(self) -> Tensor:
        return self.query @ self.key.mT * self.between

    @cached_property
    def errors(self) -> Tensor:
        """Against the state before the chunk."""
        return self.value - self.from_start * (self.key @ self.state)

    @cached_property
    def written(self) -> Tensor:
        if not self.corrects:
            return self.step * self.value
        system = self.step * self.overlaps
        return torch.linalg.solve_triangular(system, self.step * self.errors, upper=False, unitriangular=True)

    def output(self) -> Tensor:
        return (self.scores @ self.written).addcmul_(self.from_start, self.query @ self.state)

    def next_state(self) -> Tensor:
        return (self.key.mT @ (self.to_end * self.written)).addcmul_(self.over_all, self.state)

    def gradients(self, of_output: Tensor, of_next: Tensor) -> tuple[list[Tensor], Tensor]:
        """Of its inputs, and of the state before it."""
        query, key, state, written = self.query, self.key, self.state, self.written
        of_written = (self.scores.mT @ of_output).addcmul_(self.to_end, key @ of_next)
        of_scores, of_read = of_output @ written.mT, self.from_start * of_output
        # What passes through each decay, times its gradient: between tokens, from the state, and into the next state.
        of_query, of_key = of_read @ state.mT, (self.to_end * written) @ of_next.mT
        passed, from_state, to_state = of_scores * self.scores, _dot(of_query, query), _dot(of_key, key)
        of_scores *= self.between
        of_query += of_scores @ key
        of_key += of_scores.mT @ query
        of_state = (query.mT @ of_read).addcmul_(self.over_all, of_next)
        if self.corrects:
            system = (self.step * self.overlaps).mT
            solved = torch.linalg.solve_triangular(system, of_written, upper=True, unitriangular=True)
            of_value, of_step = self.step * solved, _dot(solved, self.errors - self.overlaps @ written)
            of_overlaps, of_read = (of_value @ written.mT).tril_(-1).neg_(), -self.from_start * of_value
            passed.addcmul_(of_overlaps, self.overlaps)
            of_overlaps *= self.between
            of_reader = of_read @ state.mT
            from_state += _dot(of_reader, key)
            of_key += of_reader.add_((of_overlaps + of_overlaps.mT) @ key)
            of_state += key.mT @ of_read
        else:
            of_value, of_step = self.step * of_written, _dot(of_written, self.value)
        # A token's decay acts on all that begins before it and ends at it or later.
        before = F.pad(passed[..., :-1], (1, 0)).cumsum(-1).add_(from_state).tril_().sum(-2)[..., None]
        through = self.over_all * (of_next * state).sum((-2, -1), keepdim=True)
        of_decay = before + F.pad(to_state[..., :-1, :], (0, 0, 1, 0)).cumsum(-2) + through
        return [of_query.sum(2, keepdim=True), of_key.sum(2, keepdim=True), of_value, of_decay, of_step], of_state


def forward(inputs: Sequence[Tensor], corrects: bool) -> Tensor:
    groups, output, state = inputs[0].shape[2], inputs[2].new_empty(inputs[2].shape), None
    for result, *own in zip(*(_chunks(x, groups) for x in (output, *inputs)), strict=True):
        chunk = _Chunk(own, state, corrects)
        result.copy_(chunk.output())
        state = chunk.next_state()
    return output


def backward(grad: Tensor, inputs: Sequence[Tensor], corrects: bool) -> list[Tensor]:
    """It first runs through the chunks again, without their outputs."""
    groups, gradients = inputs[0].shape[2], [x.new_empty(x.shape) for x in inputs]
    given, wanted = (list(zip(*(_chunks(x, groups) for x in xs), strict=True)) for xs in (inputs, gradients))
    chunks: list[_Chunk] = []
    for own in given:
        chunks.append(_Chunk(own, chunks[-1].next_state() if chunks else None, corrects))
    of_state = None
    for results, of_output in zip(wanted[::-1], _chunks(grad, groups)[::-1], strict=True):
        chunk = chunks.pop()
        of_state = torch.zeros_like(chunk.state) if of_state is None else of_state
        found, of_state = chunk.gradients(of_output.float().contiguous(), of_state)
        for result, gradient in zip(results, found, strict=True):
            result.copy_(gradient)
    return gradients
