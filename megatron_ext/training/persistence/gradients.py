"""--save-wgrads-interval: each rank writes the gradients of the shards that it owns."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_ext.checkpoint import gradients
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.tensors import write_pieces
from megatron_ext.common.errors import describe_os_error, failure_of
from megatron_ext.common.places import remove_tree
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.runtime.device import HOST
from megatron_ext.training.persistence import copies
from megatron_ext.training.trainer import Trainer


def _pieces(trainer: Trainer, unscale: float) -> Iterator[Piece]:
    for shard, gradient in zip(trainer.weights.shards, trainer.gradients, strict=True):
        if shard in trainer.ownership.owned:
            yield from (replace(piece, data=piece.data.to(HOST).float() * unscale) for piece in shard.pieces(gradient))


def save_if_due(trainer: Trainer, iteration: int, unscale: float, reporter: Reporter) -> None:
    """A collective. Call it before the update, which overwrites the gradients. A failure does not end the run."""
    flags, world = trainer.config.checkpoint, trainer.world
    if not (flags.save and flags.save_wgrads_interval) or iteration % flags.save_wgrads_interval:
        return
    folder = gradients.folder_of(flags.save, iteration)
    partial = gradients.partial_of(folder)
    if error := world.broadcast(failure_of(lambda: gradients.begin(folder)) if world.is_rank_zero else None):
        return _warn(reporter, iteration, error)
    try:
        partial.mkdir(parents=True, exist_ok=True)
        pieces = _pieces(trainer, unscale)
        result: Any = write_pieces(partial / f"__{world.rank}_0.distcp", pieces, trainer.heartbeat)[0]
    except OSError as failure:
        result = describe_os_error(failure)
    results, drift = world.gather(result), copies.drift(trainer)
    if not world.is_rank_zero:
        return
    error = next((result for result in results if isinstance(result, str)), None)
    stored = (box for boxes in results for box in boxes)
    error = error or failure_of(lambda: gradients.commit(folder, stored, iteration, drift))
    if error:
        failure_of(lambda: remove_tree(partial))
        _warn(reporter, iteration, error)


def _warn(reporter: Reporter, iteration: int, error: str) -> None:
    reporter.say(f"warning: the gradients of iteration {iteration} could not be saved: {error}")
