"""From a checkpoint to a Hugging Face model, with at most one file's tensors in memory."""

import json
import math
import re
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from megatron_ext.architecture import EMBEDDING, OUTPUT, Role, describe
from megatron_ext.checkpoint.manifest import HF_ASSETS_FOLDER, Manifest
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.common.errors import InputError, RunError
from megatron_ext.common.places import Place
from megatron_ext.config import schema
from megatron_ext.data.token_file import Chats
from megatron_ext.hf import assets, mup, rescaling
from megatron_ext.hf.choice import Form, export_form
from megatron_ext.hf.config import around, to_hugging_face
from megatron_ext.hf.generation import generation_settings
from megatron_ext.hf.names import Link, copies, links
from megatron_ext.hf.staging import staged
from megatron_ext.hf.tokenizer import model_files
from megatron_ext.hf.weights import WEIGHTS, WEIGHTS_INDEX
from megatron_ext.runtime.device import HOST
from megatron_ext.tokenizer import HUGGING_FACE_CONFIG, load_tokenizer

FILE_BYTES = 2**30


class _Tensors:
    """A checkpoint's weights, as the export has them."""

    def __init__(self, reader: Reader, model: schema.Model, vocab: int, form: Form, dtype: torch.dtype) -> None:
        self._reader, self.dtype = reader, dtype
        self._factors = mup.factors(model, form.model), rescaling.factors(mup.without_mup(model), form.model)
        # What we, and what they, leave out of a gain.
        self._offsets = int(model.apply_layernorm_1p), int(form.family.stores_gain_minus_one)
        self.links = list(links(form.model, vocab, form.family))
        if form.model.tied and form.family.stores_tied_head:
            head = next(name.theirs for name in form.family.ends if OUTPUT.startswith(name.ours))
            self.links += [replace(link, name=f"{head}weight") for link in self.links if link.key == EMBEDDING]
        whole = {link.key: link for link in self.links if link.key in (EMBEDDING, OUTPUT)}
        self.links += [replace(whole[key], name=name) for name, key in copies(form.model, form.family).items()]
        if model.tied:  # and their form may not be
            self.links = [replace(link, key=EMBEDDING) if link.key == OUTPUT else link for link in self.links]
        if form.multimodal:
            old, new = form.multimodal.prefix
            self.links = [replace(link, name=re.sub(f"^{re.escape(old)}", new, link.name)) for link in self.links]

    def read(self, link: Link) -> torch.Tensor:
        tensor = torch.zeros(link.shape, device=HOST)
        if link.key in self._reader.boxes:  # else it is a bias that only their form has
            self._reader.fill(link.pieces(tensor))
        if link.weight.role is Role.STATE:  # a router's bias, whose steps are too small for 16 bits
            return tensor
        ours, theirs = self._offsets if link.weight.role is Role.GAIN else (0, 0)
        scalings = [factors for by_name in self._factors if set(factors := by_name.get(link.weight.name, [1])) != {1}]
        if scalings:
            tensor += ours
            for factors in scalings:
                _scale_rows(tensor, link, factors)
            tensor -= theirs
        elif ours != theirs:
            tensor += ours - theirs
        if self.dtype == torch.float16 and (largest := tensor.abs().max().item()) > torch.finfo(self.dtype).max:
            raise InputError(f"{link.name} reaches {largest:.3g}, which fp16 cannot hold; give --dtype bf16")
        return tensor.to(self.dtype)


def _scale_rows(tensor: torch.Tensor, link: Link, factors: list[float]) -> None:
    """Our rows take the factors in turn."""
    axis, by_row = -len(link.weight.own_shape), torch.tensor(factors, device=HOST)
    for piece in link.pieces(tensor):
        rows = torch.arange(piece.data.shape[axis], device=HOST) + piece.offset[axis]
        piece.data.movedim(axis, -1).mul_(by_row[rows % len(factors)])


def _write_weights(tensors: _Tensors, folder: Path, tower: Path | None) -> None:
    """`tower` is a file of tensors that goes out as it is."""
    files: list[list[Link]] = [[]]
    held = total = 0
    for link in tensors.links:
        size = math.prod(link.shape) * tensors.dtype.itemsize
        if files[-1] and held + size > FILE_BYTES:
            files.append([])
            held = 0
        files[-1].append(link)
        held, total = held + size, total + size
    where: dict[str, str] = {}
    count = len(files) + bool(tower)
    names = (
        [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)] if count > 1 else [WEIGHTS]
    )
    if tower:
        shutil.copyfile(tower, folder / names[-1])
        with safe_open(tower, "pt") as file:
            where = dict.fromkeys(file.keys(), names[-1])
            total += sum(file.get_tensor(key).nbytes for key in where)
    for name, part in zip(names, files, strict=False):
        save_file({link.name: tensors.read(link) for link in part}, folder / name, {"format": "pt"})
        # safetensors makes its files for their owner alone, whatever the umask.
        shutil.copymode(folder / assets.CONFIG, folder / name)
        where |= {link.name: name for link in part}
    if count > 1:
        (folder / WEIGHTS_INDEX).write_bytes(_json({"metadata": {"total_size": total}, "weight_map": where}))


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _dtype_of(manifest: Manifest, reader: Reader) -> torch.dtype:
    """What the model computed in. A run stores its fp32 master weights, and servers would take fp32 down to fp16."""
    if manifest.flags["bf16"] or manifest.flags["fp16"]:
        return torch.bfloat16 if manifest.flags["bf16"] else torch.float16
    return reader.boxes[EMBEDDING][0].dtype


def export_model(
    checkpoint: Place, manifest: Manifest, output: Path, dtype: torch.dtype | None, servers: Collection[str] = ()
) -> Form:
    """`output` appears only when it is whole."""
    model, reader = manifest.section(schema.Model), Reader(checkpoint)
    imported = manifest.local_folder(checkpoint, HF_ASSETS_FOLDER)
    runs_own = load_tokenizer(manifest.tokenizer_flags(checkpoint))
    tokenizer = assets.text_tokenizer(runs_own, imported)
    form = export_form(model, tokenizer, imported, manifest.needed_plugins)
    form.require_right_in(servers)
    tensors = _Tensors(reader, model, manifest.vocab, form, dtype or _dtype_of(manifest, reader))

    length, has_chosen_end = model.max_position_embeddings, bool(manifest.flags["eod_token"])
    chats = Chats(**manifest.chats) if manifest.chats else None
    files = assets.read(imported, assets.UNCHANGED) | model_files(tokenizer, imported, length, has_chosen_end, chats)
    # The last id, which stands in where there is no tokenizer, says nothing of an imported model's documents.
    end = runs_own.eod if has_chosen_end or runs_own.files() else None
    settings = json.loads(files.get(HUGGING_FACE_CONFIG, "{}"))
    ids, generation = generation_settings(tokenizer, settings, end, imported, length, chats.turn_ends if chats else ())
    config = ids | to_hugging_face(form.model, manifest.vocab, form.family)
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(tensors.dtype).removeprefix("torch."))
    if form.multimodal:
        config = around(config, assets.settings(imported, assets.CONFIG))
        files |= assets.read(imported, assets.PROCESSORS)
    if not any(block.attends for block in describe(form.model, 0).blocks):
        generation["use_cache"] = False  # the cache of transformers needs a layer that attends
    files |= {assets.CONFIG: _json(config), assets.GENERATION_CONFIG: _json(generation)}
    if form.limits:  # for whoever gets the folder
        files["README.md"] = (
            f"# {form.class_name}\n\nWhen you serve this model, know that {form.where_it_runs()}.\n".encode()
        )
    try:
        with staged(output) as folder:
            for name, content in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
            _write_weights(tensors, folder, imported / assets.VISION_TOWER if form.multimodal else None)
    except SafetensorError as error:
        raise RunError(f"{output}: {error}") from None
    return form
