"""What a part knows of a microbatch beside its hidden states, and its ways to the tokens that other ranks hold.

Hidden states are [samples × tokens, 1, hidden], one sample after another. megatron-core's schedules see one long
sequence, and attention sees [samples, tokens] through a view, so that no activation is ever transposed.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_ext.architecture import Block
from megatron_ext.architecture.rope import Rope
from megatron_ext.architecture.terms import MAX_LOGIT
from megatron_ext.backends.interface import Backend
from megatron_ext.common.errors import RunError
from megatron_ext.nn.attend import CoreAttention
from megatron_ext.nn.inputs import Microbatch
from megatron_ext.nn.means import mean_name
from megatron_ext.nn.rope import Angles, tables
from megatron_ext.parallel.collectives import gather_tokens
from megatron_ext.parallel.context import sequences_of, take_runs
from megatron_ext.parallel.groups import name_of


def require_shape(value: object, first_axes: Sequence[int], source: str, axes: str) -> None:
    """For what a plugin returns. A wrong shape might be broadcast in silence."""
    if not isinstance(value, Tensor) or value.shape[: len(first_axes)] != first_axes or value.dim() < 3:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise RunError(f"{source} gives {found}; give one tensor of {axes}, which here begins with {list(first_axes)}")


class Contexts:
    """Makes each microbatch's context for some blocks, and keeps what is the same in all of them."""

    def __init__(self, blocks: Iterable[Block], backend: Backend) -> None:
        config, blocks = backend.config, list(blocks)
        self.sequences, self._backend = sequences_of(config, backend.groups.cp), backend
        self.attention: Callable[..., Tensor] = CoreAttention(backend, self.sequences)
        self.tp, self.tp_rank = name_of(backend.groups.tp, "tp"), backend.groups.tp.rank()
        self._resets_positions = config.data.reset_position_ids
        self._windows = {block.mixer.window for block in blocks if block.attends}
        self.clips = config.optimizer.qk_clip
        length = config.model.seq_length
        self._tables = {
            rope: [self._own_rows(table).to(backend.device) for table in tables(rope, length, backend.groups.alone)]
            for rope in {block.mixer.rope for block in blocks}
            if rope
        }
        # By window, for samples without document boundaries.
        self._masks: dict[int | None, Any] = {}
        self._has_plugin_parts = any(block.plugin_parts for block in blocks)

    def _own_rows(self, table: Tensor) -> Tensor:
        """Where positions are counted by document, a token may need any row."""
        return table if self._resets_positions else take_runs(table, self.sequences.runs)

    def of(self, batch: Microbatch, training: bool) -> "ForwardContext":
        angles = {
            rope: (cos[batch.positions], sin[batch.positions]) if self._resets_positions else (cos, sin)
            for rope, (cos, sin) in self._tables.items()
        }
        masks = self._masks if batch.boundaries.documents is None else {}
        for window in self._windows - masks.keys():
            masks[window] = self.sequences.mask(partial(self._backend.mask, batch.boundaries, window))
        context = ForwardContext(self, batch, training, angles, masks)
        if self._has_plugin_parts:  # each is a transfer to the device, which our own parts do not need
            context.cu_seqlens, context.offsets = batch.boundaries.cu_seqlens, batch.boundaries.offsets
            torch._dynamo.maybe_mark_dynamic(context.cu_seqlens, 0)
        return context


class ForwardContext:
    """`docs/extending.md` describes the public members."""

    cu_seqlens: Tensor
    offsets: Tensor

    def __init__(
        self,
        shared: Contexts,
        batch: Microbatch,
        training: bool,
        angles: dict[Rope, Angles],
        masks: dict[int | None, Any],
    ) -> None:
        self.positions, self.loss_mask, self.training = batch.positions, batch.loss_mask, training
        self._shared, self._samples = shared, batch.boundaries.samples
        # Like `loss_mask`, but 0 only at padding. None where samples have none.
        self.filled = batch.filled
        # Each token's document, of whole samples. None unless parts must stay inside documents.
        self.documents = batch.boundaries.documents
        self._all_angles, self._all_masks = angles, masks
        # The rest is for one block.
        self._angles: Angles | None = None
        self._mask: Any = None
        self._scale: float | None = None
        self._recorded: tuple[str, ...] = ()
        self._measures_logits = False
        self.sums: dict[str, Tensor] = {}

    def for_block(self, block: Block) -> "ForwardContext":
        """It is chosen outside the block's graph, which thus serves every layer of its kind."""
        own, mixer = copy.copy(self), block.mixer
        own._angles = self._all_angles[mixer.rope] if mixer.rope else None
        own._mask = self._all_masks[mixer.window] if block.attends else None
        own._scale, own._recorded, own.sums = mixer.softmax_scale, block.records, {}
        own._measures_logits = self._shared.clips and self.training and bool(mixer.logit_rows(1))
        return own

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Causal attention over three of [tokens, 1, heads, channels], with the block's RoPE, window and scale."""
        query, key, value = (self._by_sample(x) for x in (query, key, value))
        settings = self._angles, self._mask, self._scale, self.training, sinks
        mixed = self._shared.attention(query, key, value, *settings, self._keep_max if self._measures_logits else None)
        return mixed.reshape(-1, 1, *mixed.shape[2:])

    __call__ = attend

    def over_samples(self, function: Callable[..., Tensor], *inputs: Tensor, weights: Sequence[Tensor] = ()) -> Tensor:
        """`function(*inputs, *weights)` on whole samples, which it takes and returns as [samples, tokens, heads, ...].

        The inputs and the result are [tokens, 1, heads, ...], with this rank's tokens.
        """
        shared, count = self._shared, len(inputs[0])
        if isinstance(weights, Tensor):
            raise RunError("a plugin gives over_samples a tensor for `weights`; give a list of them")
        for x in inputs:
            require_shape(x, (count, 1), "a plugin, as an input of over_samples,", "[tokens, 1, heads, ...]")

        def checked(*arguments: Tensor) -> Tensor:
            result = function(*arguments)
            require_shape(result, arguments[0].shape[:2], "a function in over_samples", "[samples, tokens, heads, ...]")
            return result

        is_on_split_stream = count * shared.sequences.ranks < self._samples * shared.sequences.length
        whole = [gather_tokens(x.contiguous(), shared.tp) if is_on_split_stream else x for x in inputs]
        result = shared.sequences.apply(checked, [self._by_sample(x) for x in whole], weights)
        result = result.reshape(-1, 1, *result.shape[2:])
        return result.narrow(0, shared.tp_rank * count, count) if is_on_split_stream else result

    def record(self, name: str, values: Tensor) -> None:
        """The mean of `values` becomes a field of the step's record."""
        if name not in self._recorded:
            raise RunError(f"a plugin's part records {name!r}; list that name in the part's `records`")
        total = values.detach().float().sum()
        self.add_sum(mean_name(name), torch.stack([total, torch.full_like(total, values.numel())]))

    def add_sum(self, name: str, total: Tensor) -> None:
        """To a value that a `PartState` has declared. An evaluation adds nothing."""
        if self.training:
            self.sums[name] = self.sums[name] + total.detach() if name in self.sums else total.detach()

    def _keep_max(self, logits: Tensor) -> None:
        self.sums[MAX_LOGIT] = torch.maximum(self.sums[MAX_LOGIT], logits) if MAX_LOGIT in self.sums else logits

    def _by_sample(self, x: Tensor) -> Tensor:
        return x.reshape(self._samples, -1, *x.shape[2:])
