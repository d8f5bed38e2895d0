"""The mean of several checkpoints' weights, a few rows at a time."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.checkpoint.writing import write_weights
from megatron_ext.common.errors import InputError
from megatron_ext.common.places import Place
from megatron_ext.runtime.device import set_host_allocator
from megatron_ext.tokenizer import load_tokenizer


def _means(readers: list[Reader]) -> Iterator[Piece]:
    for key in readers[0].weight_shapes():
        for slab in readers[0].slabs(key):
            total = slab.data.double()
            for reader in readers[1:]:
                reader.fill([slab])
                total += slab.data
            slab.data.copy_(total.div_(len(readers)))
            yield slab


def average(found: dict[Place, Manifest], target: Folder) -> None:
    """The result has the flags, the tokenizer and the validation mixture of the last one."""
    set_host_allocator(hand_back=True)  # the holes that the slabs leave in the heap can double the peak
    paths = list(found)
    last, readers = found[paths[-1]], [Reader(path) for path in paths]
    for reader in readers[:-1]:
        if unequal := sorted(reader.weight_shapes().items() ^ readers[-1].weight_shapes().items()):
            raise InputError(f"{reader.folder} and {paths[-1]} differ in {unequal[0][0]}; give those of one model")
    names = [str(path.absolute()) for path in paths]
    manifest = replace(last, progress=None, has_optimizer=False, run_id="", slurm_job="", parent=None, averaged=names)
    ancestors = sorted({ancestor for one in found.values() for ancestor in one.lineage})
    trained = {identity: path for one in found.values() for identity, path in one.trained.items()}
    manifest = replace(manifest, kept="", command="", ancestors=ancestors, trained=trained)
    tokenizer = load_tokenizer(last.tokenizer_flags(paths[-1]))
    write_weights(target, _means(readers), manifest, tokenizer, last.hf_assets(paths[-1]))
