"""Transformer Engine's fused attention. Our tokens, one sample after another, are already its packed layout."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from megatron_ext.backends.boundaries import Boundaries
from megatron_ext.mcore import patches
from megatron_ext.mcore.config import CoreConfig, core_groups

_NO_KERNEL = "No dot product attention backend is available"


@dataclass(frozen=True, eq=False)
class Visible:
    """What each query sees."""

    boundaries: Boundaries
    window: int | None
    queries: range
    make_mask: Callable[[], Any]

    @cached_property
    def for_pytorch(self) -> Any:
        return self.make_mask()


class _Kind(NamedTuple):
    """What a layer is built for, and what decides whether there is a kernel."""

    heads: int
    groups: int
    channels: int
    value_channels: int
    window: int | None
    queries: range
    packed: bool
    dropout: float
    scale: float | None
    trains: bool


class FusedAttention:
    """A plugin's part tells its heads only by its tensors, so each layer is built when it is first needed."""

    def __init__(self, core_with: Callable[..., CoreConfig], alone: dist.ProcessGroup) -> None:
        # Its last resort would keep tokens × tokens values.
        os.environ["NVTE_UNFUSED_ATTN"] = "0"
        self._core_with, self._alone = core_with, alone
        self._layers: dict[_Kind, nn.Module | None] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Visible, dropout: float, scale: float | None
    ) -> Tensor | None:
        """None where it has no fused kernel, which depends on the card, the libraries and the input."""
        boundaries, queries = visible.boundaries, visible.queries
        packed = boundaries.documents is not None
        if packed and len(queries) < boundaries.length:  # documents that end before the queries would have none
            return None
        sizes = (query.shape[2], key.shape[2], query.shape[3], value.shape[3])
        kind = _Kind(*sizes, visible.window, queries, packed, dropout, scale, torch.is_grad_enabled())
        if kind not in self._layers:
            self._layers[kind] = self._build(kind)
        if (layer := self._layers[kind]) is None:
            return None
        # It guesses their layout in memory, and takes some strided ones for dense.
        inputs, texts = [x.contiguous() for x in (query, key, value)], None
        if packed:
            inputs, edges, longest = [x.flatten(0, 1) for x in inputs], boundaries.cu_seqlens, boundaries.length
            texts = PackedSeqParams("thd", edges, edges, max_seqlen_q=longest, max_seqlen_kv=longest)
        try:
            output = layer(*inputs, None, _mask_type(kind), packed_seq_params=texts)
        except ValueError as error:
            if _NO_KERNEL not in str(error):
                raise
            self._layers[kind] = None
            return None
        return output.view(*query.shape[:3], -1)

    def _build(self, kind: _Kind) -> nn.Module:
        core = self._core_with(
            num_attention_heads=kind.heads,
            num_query_groups=kind.groups,
            window_size=None if kind.window is None else (kind.window, 0),
            # The heads are this rank's own already.
            tensor_model_parallel_size=1,
            # With this, dropout draws from the device's generator, which recomputation restores.
            sequence_parallel=True,
        )
        layer = TEDotProductAttention(
            core,
            layer_number=1,
            attn_mask_type=_mask_type(kind),
            attention_type="self",
            attention_dropout=kind.dropout,
            softmax_scale=kind.scale,
            k_channels=kind.channels,
            v_channels=kind.value_channels,
            pg_collection=core_groups(tp=self._alone, cp=self._alone),
        )
        patches.replace(layer, "qkv_format", "bshd")
        return layer.train(kind.trains)


def _mask_type(kind: _Kind) -> AttnMaskType:
    return AttnMaskType.causal_bottom_right if kind.queries.start else AttnMaskType.causal
