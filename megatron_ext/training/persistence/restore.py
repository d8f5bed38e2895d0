"""The one path by which a run gets its state: a fresh start, a resume, fine-tuning and a rollback."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

from torch import Tensor

from megatron_ext.architecture import EMBEDDING, OUTPUT
from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import iteration_of
from megatron_ext.checkpoint.manifest import Damaged, Manifest
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.checkpoint.start import Start, no_whole_checkpoint, takes_optimizer
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.common.places import Place
from megatron_ext.data.sampler import Position
from megatron_ext.optim.loss_scale import starting_scale
from megatron_ext.parallel.world import World
from megatron_ext.training.trainer import Trainer

T = TypeVar("T")


@dataclass(frozen=True)
class Restored:
    progress: Progress
    path: Place | None
    damaged: set[Place]
    manifest: Manifest | None


class OfAnEarlierPhase(Exception):
    """The next checkpoint to try is of no use to a job with this phase's flags. All ranks raise it."""

    def __init__(self, iteration: int, faults: dict[Place, str]) -> None:
        self.iteration, self.faults = iteration, faults


def restore(trainer: Trainer, start: Start, say: Callable[[str], None]) -> Restored:
    if not start.manifest:
        return _restore_from(start.path, None, trainer, start, say)
    world, faults = trainer.world, dict[Place, str]()
    for path in start.candidates:
        if faults and (iteration := iteration_of(path) or 0) < trainer.config.began.iteration:
            if start.in_place:
                raise OfAnEarlierPhase(iteration, faults)
            break
        try:
            manifest = _on_all_ranks(world, partial(_verified, path, trainer))
            restored = _restore_from(path, manifest, trainer, start, say)
        except Damaged as damage:
            faults[path] = str(damage)
        else:
            for bad, cause in faults.items():
                say(f"warning: {bad} is damaged ({cause}), so {path.name} is used")
            return replace(restored, damaged=set(faults))
    raise no_whole_checkpoint(str(start.candidates[0].parent), [f"{path.name}: {why}" for path, why in faults.items()])


def _on_all_ranks(world: World, work: Callable[[], T]) -> T:
    """A collective. If any rank finds damage, all raise it."""
    fault = None
    try:
        result = work()
    except Damaged as damage:
        fault = str(damage)
    if fault := next(filter(None, world.gather(fault)), None):
        raise Damaged(fault)
    return result


def _verified(path: Place, trainer: Trainer) -> Manifest:
    manifest, world = manifests.read(path), trainer.world
    manifests.verify_for_reading(
        path, manifest, manifests.share_of(manifest, world.rank, world.size), trainer.heartbeat
    )
    return manifest


def _restore_from(
    path: Place | None, manifest: Manifest | None, trainer: Trainer, start: Start, say: Callable[[str], None]
) -> Restored:
    config = trainer.config
    progress = Progress(Position.first(config))
    with_optimizer = False
    if manifest and manifest.progress and not start.weights_only:
        progress = Progress.from_json(manifest.progress)
        with_optimizer = start.trains_on and takes_optimizer(manifest, config, start)
    if start.recipe and progress.point == config.began:  # another batch or blend has other gradient norms
        progress.recent_norms, progress.skipped_in_a_row = [], 0
        progress.scheduled_save, progress.save_due = progress.iteration, False
    trainer.clear()
    if path:
        reader = Reader(path)
        _on_all_ranks(trainer.world, partial(_load, trainer, reader, with_optimizer, manifest))
        for note in reader.padding_notes(config.vocab):
            say(str(note))
    else:
        trainer.initialize()
    trainer.weights.sync_parameters()
    if not with_optimizer:
        progress.updates = 0
    progress.loss_scale = starting_scale(config.precision, progress.loss_scale)
    return Restored(progress, path, set(), manifest)


def _load(trainer: Trainer, reader: Reader, with_optimizer: bool, manifest: Manifest | None) -> None:
    reader.check_shapes(trainer.config, manifest)
    stored_vocab = manifest.vocab if manifest else trainer.config.vocab
    layers = trainer.config.model.num_layers + (manifest.flags["mtp_num_layers"] if manifest else 0)
    # A fine-tune may have added layers for multi-token prediction.
    added = {shard for _, shard, _ in trainer.state(False) if (shard.placement.stored.layer or 0) >= layers}
    trainer.initialize(added)
    state = (one for one in trainer.state(with_optimizer) if one[1] not in added)
    pieces = (replace(p, key=prefix + p.key) for prefix, shard, tensor in state for p in shard.pieces(tensor))
    reader.fill(_old_rows(pieces, reader, stored_vocab), trainer.heartbeat)


def _old_rows(pieces: Iterator[Piece], reader: Reader, stored_vocab: int) -> Iterator[Piece]:
    """What there is to read. The rows of tokens that the checkpoint lacks are set to the mean of those that it has.

    A new token's logit is then the mean of the old ones, so the model's predictions hardly move.
    """

    @cache
    def mean_row(key: str) -> Tensor:
        return sum(slab.data.double().sum(0) for slab in reader.slabs(key)) / stored_vocab  # type: ignore[return-value]

    for piece in pieces:
        old = max(0, stored_vocab - piece.offset[0])
        if piece.key not in (EMBEDDING, OUTPUT) or old >= len(piece.data):
            yield piece
            continue
        piece.data[old:] = mean_row(piece.key)[piece.offset[1] :][: piece.data.shape[1]].to(piece.data)
        if old:
            yield replace(piece, data=piece.data[:old])
