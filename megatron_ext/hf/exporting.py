"""From a checkpoint to a Hugging Face model, with at most one file's tensors in memory."""

import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from megatron_ext.architecture import EMBEDDING, Role
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.common.errors import RunError
from megatron_ext.common.files import naming
from megatron_ext.config import schema
from megatron_ext.hf import carried
from megatron_ext.hf.choice import export_form
from megatron_ext.hf.config import text_config, to_hugging_face
from megatron_ext.hf.family import Family
from megatron_ext.hf.names import Link, links
from megatron_ext.hf.tokenizer import exported_files
from megatron_ext.hf.weights import WEIGHTS, WEIGHTS_INDEX
from megatron_ext.runtime.device import HOST
from megatron_ext.tokenizer import HUGGING_FACE_CONFIG, Tokenizer, load_tokenizer

FILE_BYTES = 2**30


def _tensor(reader: Reader, link: Link, gain_offset: int, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.zeros(link.shape, device=HOST)
    if link.key in reader.boxes:  # else it is a bias that only their form has
        reader.fill(link.pieces(tensor))
    if link.role is Role.STATE:  # a router's bias, whose steps are too small for 16 bits
        return tensor
    return (tensor + gain_offset if link.role is Role.GAIN else tensor).to(dtype)


def _write_weights(
    reader: Reader, model: schema.Model, vocab: int, family: Family, dtype: torch.dtype, folder: Path
) -> None:
    gain_offset = int(model.apply_layernorm_1p) - int(family.stores_gain_minus_one)
    files: list[list[Link]] = [[]]
    held = total = 0
    for link in links(model, vocab, family):
        size = math.prod(link.shape) * dtype.itemsize
        if files[-1] and held + size > FILE_BYTES:
            files.append([])
            held = 0
        files[-1].append(link)
        held, total = held + size, total + size
    where: dict[str, str] = {}
    for number, part in enumerate(files, 1):
        name = WEIGHTS if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        save_file(
            {link.name: _tensor(reader, link, gain_offset, dtype) for link in part}, folder / name, {"format": "pt"}
        )
        # safetensors makes its files for their owner alone, whatever the umask.
        shutil.copymode(folder / carried.CONFIG, folder / name)
        where |= {link.name: name for link in part}
    if len(files) > 1:
        _write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": where})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _token_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    bos = tokenizer.own_bos()
    # With no word of padding, some families would assume their own tokenizer's id.
    return {"bos_token_id": tokenizer.eod if bos is None else bos, "eos_token_id": tokenizer.eod, "pad_token_id": None}


def export_model(checkpoint: Path, manifest: Manifest, output: Path, dtype: torch.dtype | None) -> str:
    """Returns the architecture's name. `output` appears only when it is whole."""
    tokenizer, reader = load_tokenizer(manifest.tokenizer_flags(checkpoint)), Reader(checkpoint)
    files = manifest.carried_files(checkpoint)
    original, original_tokenizer = carried.settings(files, carried.CONFIG), carried.settings(files, HUGGING_FACE_CONFIG)
    own = exported_files(tokenizer, original_tokenizer)
    family, model = export_form(manifest.section(schema.Model), tokenizer, original, manifest.needed_plugins)
    original = carried.lasting(text_config(original))
    dtype = dtype or reader.boxes[EMBEDDING][0].dtype
    config: dict[str, Any] = _token_ids(tokenizer) | original | to_hugging_face(model, manifest.vocab, family)
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    settings = {carried.CONFIG: config}
    if manifest.flags["eod_token"]:
        if carried.GENERATION_CONFIG in files:
            settings[carried.GENERATION_CONFIG] = carried.settings(files, carried.GENERATION_CONFIG)
        settings = {name: carried.also_ending_at(content, tokenizer) for name, content in settings.items()}
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{output.name}.", dir=output.parent))
    try:
        (partial := scratch / "model").mkdir()
        with naming(output):
            for name, content in (files | own).items():
                (partial / name).parent.mkdir(exist_ok=True)
                (partial / name).write_bytes(content)
            for name, fields in settings.items():
                _write_json(partial / name, fields)
            _write_weights(reader, model, manifest.vocab, family, dtype, partial)
        partial.replace(output)
    except SafetensorError as error:
        raise RunError(f"{output}: {error}") from None
    finally:
        shutil.rmtree(scratch)
    return config["architectures"][0]
