"""--qk-clip, from Kimi K2: after an update, heads whose logits passed the threshold have their weights scaled down."""

import numpy as np
import torch

from megatron_ext.architecture import architecture_of
from megatron_ext.config.schema import Config
from megatron_ext.parallel.zero.interface import Shard
from megatron_ext.runtime.device import upload


def clip(shards: list[Shard], max_logits: np.ndarray, config: Config) -> None:
    """`max_logits` is [layers, heads]. Heads that share a key all take the factor of the worst of them."""
    threshold, layers = config.optimizer.qk_clip_threshold, architecture_of(config).clipped_layers
    too_large = {layer: row for layer, row in zip(layers, max_logits, strict=True) if row.max() > threshold}
    for shard in shards:
        layer, weight = shard.placement.stored.layer, shard.placement.stored.weight
        if layer is None or layer not in too_large:
            continue
        rows = layers[layer].logit_rows(config.optimizer.qk_clip_alpha)
        if not (runs := rows.get(weight.name.removeprefix("self_attention."))):
            continue
        widths, powers = zip(*runs, strict=True)
        heads = too_large[layer][: layers[layer].unwrapped.heads]  # type: ignore[attr-defined]
        worst = heads.reshape(weight.shape[0] // sum(widths), -1).max(1, initial=threshold)
        factors = torch.from_numpy((threshold / worst[:, None]) ** np.repeat(powers, widths)).float().view(-1, 1)
        factors, axis = upload(factors, shard.master.device), len(shard.placement.stored.index)
        for piece in shard.pieces():
            count = piece.data.shape[axis]
            piece.data.view(count, -1).mul_(factors.narrow(0, piece.offset[axis], count))
