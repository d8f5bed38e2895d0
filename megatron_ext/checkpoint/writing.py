"""The last step of every save and import: the index, the tokenizer and the manifest, and then the commit."""

from collections.abc import Iterable
from dataclasses import replace

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.tensors import StoredBox, index_files, write_pieces
from megatron_ext.common.files import naming
from megatron_ext.tokenizer import Tokenizer


def commit(
    folder: Folder,
    iteration: int,
    stored: list[StoredBox],
    manifest: Manifest,
    tokenizer: Tokenizer,
    hf_assets: dict[str, bytes],
) -> None:
    """`manifest` lists the files of tensors, which are in the partial folder and synced."""
    small = index_files(stored, iteration)
    small |= {f"{manifests.TOKENIZER_FOLDER}/{name}": content for name, content in tokenizer.files().items()}
    small |= {f"{manifests.HF_ASSETS_FOLDER}/{name}": content for name, content in hf_assets.items()}
    manifest = replace(
        manifest, files=manifest.files | {name: manifests.checksum(data) for name, data in small.items()}
    )
    folder.commit(iteration, small | {manifests.FILE: manifest.dumps()})


def write_weights(
    folder: Folder, pieces: Iterable[Piece], manifest: Manifest, tokenizer: Tokenizer, hf_assets: dict[str, bytes]
) -> None:
    """A checkpoint that belongs to no run, as iteration 0 of an empty folder."""
    name, partial = folder.tensor_file(0), folder.partial(0)
    folder.lock()
    try:
        with naming(str(folder.path)):
            folder.begin(0)
            partial.mkdir()
            stored, checksum = write_pieces(partial / name, pieces)
            commit(folder, 0, stored, replace(manifest, files={name: checksum}), tokenizer, hf_assets)
    finally:
        folder.discard(0)
        folder.unlock()
