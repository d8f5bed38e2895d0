"""From a checkpoint to a Hugging Face model, with at most one file's tensors in memory."""

import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.config import schema
from megatron_ext.config.sizes import EMBEDDING
from megatron_ext.hf.config import as_exported, to_hugging_face
from megatron_ext.hf.importing import WEIGHTS, WEIGHTS_INDEX
from megatron_ext.hf.names import Link, links
from megatron_ext.hf.tokenizer import exported_files
from megatron_ext.runtime.device import HOST
from megatron_ext.tokenizer import HUGGING_FACE_CONFIG, load_tokenizer

FILE_BYTES = 2**30


def _tensor(reader: Reader, link: Link, model: schema.Model, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.zeros(link.shape, device=HOST)
    if link.key in reader.boxes:  # else it is a bias that only their form has
        reader.fill(link.pieces(tensor))
    return (tensor + 1 if link.is_gain and model.apply_layernorm_1p else tensor).to(dtype)


def _write_weights(reader: Reader, model: schema.Model, vocab: int, dtype: torch.dtype, folder: Path) -> None:
    files: list[list[Link]] = [[]]
    held = total = 0
    for link in links(model, vocab):
        size = math.prod(link.shape) * dtype.itemsize
        if files[-1] and held + size > FILE_BYTES:
            files.append([])
            held = 0
        files[-1].append(link)
        held, total = held + size, total + size
    where: dict[str, str] = {}
    for number, part in enumerate(files, 1):
        name = WEIGHTS if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        save_file({link.name: _tensor(reader, link, model, dtype) for link in part}, folder / name, {"format": "pt"})
        where |= {link.name: name for link in part}
    if len(files) > 1:
        _write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": where})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def export_model(checkpoint: Path, manifest: Manifest, output: Path, dtype: torch.dtype | None) -> str:
    """Returns the architecture's name. `output` appears only when it is whole."""
    tokenizer, reader = load_tokenizer(manifest.tokenizer_flags(checkpoint)), Reader(checkpoint)
    files = tokenizer.files()
    model = as_exported(
        manifest.section(schema.Model), not files or b"Qwen2Tokenizer" in files.get(HUGGING_FACE_CONFIG, b"")
    )
    config = to_hugging_face(model, manifest.vocab)
    dtype = dtype or reader.boxes[EMBEDDING][0].dtype
    first = tokenizer.encode([""])[0]
    config |= {"bos_token_id": first[0] if first else tokenizer.eod, "eos_token_id": tokenizer.eod}
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{output.name}.", dir=output.parent))
    try:
        (partial := scratch / "model").mkdir()
        for name, content in exported_files(tokenizer).items():
            (partial / name).write_bytes(content)
        _write_weights(reader, model, manifest.vocab, dtype, partial)
        _write_json(partial / "config.json", config)
        partial.replace(output)
    finally:
        shutil.rmtree(scratch)
    return config["architectures"][0]
