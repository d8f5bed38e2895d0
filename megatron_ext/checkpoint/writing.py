"""The last step of every save and import: the index, the tokenizer and the manifest, and then the name."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.tensors import StoredBox, index_files, write_pieces
from megatron_ext.common.files import naming, sync_file, sync_folder
from megatron_ext.tokenizer import Tokenizer


def tokenizer_fields(tokenizer: Tokenizer) -> dict[str, Any]:
    fields = {"kind": tokenizer.kind, "size": tokenizer.size, "fingerprint": tokenizer.fingerprint}
    return fields | {"description": tokenizer.describe()}


def commit(
    folder: Folder,
    iteration: int,
    stored: list[StoredBox],
    manifest: Manifest,
    tokenizer: Tokenizer,
    hf_assets: dict[str, bytes],
) -> None:
    """`manifest` lists the files of tensors, which are in the partial folder and synced."""
    partial, small = folder.partial(iteration), index_files(stored, iteration)
    small |= {f"{manifests.TOKENIZER_FOLDER}/{name}": content for name, content in tokenizer.files().items()}
    small |= {f"{manifests.HF_ASSETS_FOLDER}/{name}": content for name, content in hf_assets.items()}
    manifest = replace(
        manifest, files=manifest.files | {name: manifests.checksum(data) for name, data in small.items()}
    )
    subfolders = {partial / manifests.TOKENIZER_FOLDER, *((partial / name).parent for name in small)}
    for subfolder in subfolders:
        subfolder.mkdir(parents=True, exist_ok=True)
    for name, content in (small | {manifests.FILE: manifest.dumps()}).items():
        with open(partial / name, "wb") as file:
            file.write(content)
            sync_file(file)
    for subfolder in subfolders - {partial}:
        sync_folder(subfolder)
    folder.commit(iteration)


def write_weights(
    folder: Folder, pieces: Iterable[Piece], manifest: Manifest, tokenizer: Tokenizer, hf_assets: dict[str, bytes]
) -> None:
    """A checkpoint that belongs to no run, as iteration 0 of an empty folder."""
    name, partial = "__0_0.distcp", folder.partial(0)
    folder.lock()
    try:
        with naming(folder.path):
            partial.mkdir()
            stored, checksum = write_pieces(partial / name, pieces)
            commit(folder, 0, stored, replace(manifest, files={name: checksum}), tokenizer, hf_assets)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        folder.unlock()
