"""What lies around a backend's attention: RoPE, the exchange under CP, and a stream for its dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_ext.backends.interface import Backend
from megatron_ext.common.seeds import derive_seed
from megatron_ext.nn.rope import Angles, rotate
from megatron_ext.parallel.context import Sequences
from megatron_ext.runtime import device as devices


class CoreAttention:
    def __init__(self, backend: Backend, sequences: Sequences) -> None:
        config = backend.config
        self._backend, self._sequences, self._rotate = backend, sequences, backend.fused(rotate)
        self._dropout, self._tp_rank = config.model.attention_dropout, backend.groups.tp.rank()
        self._tp_ranks = config.parallel.tp
        # A CPU has no fused attention with dropout, and keeps tokens × tokens values unless they are recomputed.
        self._recomputes = not backend.on_gpu and config.recomputes_selectively
        self._needs_own_stream = not backend.on_gpu or (
            config.parallel.tp > 1 and not config.parallel.sequence_parallel
        )

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        angles: Angles | None,
        mask: Any,
        scale: float | None,
        training: bool,
        sinks: Tensor | None = None,
        observe: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Tensors are [samples, tokens, heads, channels].

        `observe` is given the largest logit of each of the layer's heads, and 0 for those that other ranks have.
        """
        if angles is not None:
            query, key = self._rotate(query, angles), self._rotate(key, angles)
        dropout = self._dropout if training else 0.0
        attend = self._with_dropout if dropout and self._needs_own_stream else self._backend.attention
        heads = query.shape[2]
        own, first = self._sequences.mixed_heads(heads), self._tp_rank * heads
        sinks = None if sinks is None else sinks[own.start : own.stop]

        def mix(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
            if observe is not None:
                largest = self._backend.max_logits(query.detach(), key.detach(), mask, scale)
                observe(F.pad(largest, (first + own.start, self._tp_ranks * heads - first - own.stop)))
            return attend(query, key, value, mask, dropout=dropout, scale=scale, sinks=sinks)

        return self._sequences.attend(mix, query, key, value, mask)

    @torch.compiler.disable
    def _with_dropout(self, *inputs: Any, **settings: Any) -> Tensor:
        attend = partial(self._on_own_stream, **settings)
        return checkpoint(attend, *inputs, use_reentrant=False) if self._recomputes else attend(*inputs)

    def _on_own_stream(self, query: Tensor, *others: Any, **settings: Any) -> Tensor:
        """This TP rank's heads get a stream of their own, while the main stream stays equal across the ranks.

        The stream is keyed by the main generator's state, so recomputation need restore only that.
        """
        generator = devices.generator(query.device)
        state = generator.get_state()
        generator.manual_seed(derive_seed(state.numpy().tobytes().hex(), self._tp_rank))
        try:
            return self._backend.attention(query, *others, **settings)
        finally:
            generator.set_state(state)
            torch.rand(1, device=query.device)
