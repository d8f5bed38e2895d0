"""From a Hugging Face model to a checkpoint, one tensor at a time."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.tensors import write_pieces
from megatron_ext.checkpoint.writing import commit, tokenizer_fields
from megatron_ext.config import schema, validate
from megatron_ext.config.parse import parse, to_argv
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Config
from megatron_ext.errors import InputError
from megatron_ext.hf.config import from_hugging_face
from megatron_ext.hf.names import Link, links
from megatron_ext.pieces import Piece
from megatron_ext.tokenizer import (
    HUGGING_FACE_FILE,
    SENTENCEPIECE_FILE,
    NullTokenizer,
    Tokenizer,
    load_tokenizer,
    model_file,
    read_json_object,
)

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
# Constants that older releases of transformers saved beside the weights.
_NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".inv_freq")
_DEFAULT_SEQ_LENGTH = 8192


def _config(source: str) -> Config:
    if not (path := model_file(source, "config.json")):
        raise InputError(f"{source} has no config.json; give a Hugging Face model's name or folder")
    try:
        flags, vocab = from_hugging_face(read_json_object(path))
    except InputError as error:
        raise InputError(f"{source} {error}") from None
    # Through the parser, so that a strange config.json meets the same checks as a strange flag.
    parsed = parse(to_argv(flags | {"vocab_size": vocab}))
    if not parsed.problems:
        parsed.values["seq_length"] = min(parsed.values["max_position_embeddings"], _DEFAULT_SEQ_LENGTH)
        config = resolve(parsed.values, vocab=parsed.values["vocab_size"])
        parsed.problems += validate.model_problems(config.model, flags)
    if parsed.problems:
        raise InputError(*(f"{path}: {problem}" for problem in parsed.problems))
    return config


def _tokenizer(source: str, vocab: int) -> Tokenizer:
    gpt2 = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}
    if model_file(source, HUGGING_FACE_FILE):
        tokenizer = load_tokenizer(schema.Tokenizer("HuggingFaceTokenizer", source))
    elif path := model_file(source, SENTENCEPIECE_FILE):
        tokenizer = load_tokenizer(schema.Tokenizer("Llama2Tokenizer", str(path)))
    elif all(paths := [model_file(source, name) for name in gpt2.values()]):
        tokenizer = load_tokenizer(schema.Tokenizer("GPT2BPETokenizer", "", str(paths[0]), str(paths[1])))
    else:
        return NullTokenizer(vocab - 1)
    if tokenizer.size > vocab:
        raise InputError(f"{source} has a tokenizer of {tokenizer.size} tokens, and embeddings for only {vocab}")
    return tokenizer


def _locate_tensors(source: str) -> dict[str, tuple[Path, str]]:
    """The file and the stored name of each tensor, by its full name. A bare decoder's names lack their first word."""
    names = [WEIGHTS]
    if not model_file(source, WEIGHTS) and (index := model_file(source, WEIGHTS_INDEX)):
        names = sorted({os.path.basename(name) for name in read_json_object(index).get("weight_map", {}).values()})
    found: dict[str, tuple[Path, str]] = {}
    for name in names:
        if not (path := model_file(source, name)):
            raise InputError(f"{source} has no {name}; only safetensors are read, since a pickle can run code")
        try:
            with safe_open(path, "pt") as file:
                found |= {key: (path, key) for key in file.keys() if not key.endswith(_NOT_WEIGHTS)}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}); download it again") from None
    return {key.removeprefix("transformer.").removeprefix("model."): place for key, place in found.items()}


def _pieces(source: str, table: list[Link], tied: bool) -> Iterator[Piece]:
    places = _locate_tensors(source)
    wanted = {link.name.removeprefix("transformer.").removeprefix("model."): link for link in table}
    if odd := sorted((places.keys() ^ wanted.keys()) - ({"lm_head.weight"} if tied else set())):
        raise InputError(
            f"{source} does not match its config.json: it {'lacks' if odd[0] in wanted else 'has'} {odd[0]}"
        )
    for name, link in wanted.items():
        # Opened anew for each tensor, so that the pages of the last one are let go.
        with safe_open(places[name][0], "pt") as file:
            tensor = file.get_tensor(places[name][1])
        if tensor.shape != link.shape or not tensor.is_floating_point():
            raise InputError(
                f"{source}: {name} is {tensor.dtype} {list(tensor.shape)}; its config.json gives {list(link.shape)}"
            )
        yield from link.pieces(tensor)


def import_model(source: str, save: str) -> tuple[Config, Tokenizer]:
    folder = Folder(save)
    if folder.is_used():
        raise InputError(f"--save {save} already holds checkpoints; give another folder")
    config = _config(source)
    tokenizer = _tokenizer(source, config.vocab)
    folder.lock()
    try:
        folder.partial(0).mkdir()
        pieces = _pieces(source, list(links(config.model, config.vocab)), config.model.tied)
        stored, checksum = write_pieces(folder.partial(0) / "__0_0.distcp", pieces)
        manifest = Manifest(config.flags(), config.vocab, tokenizer_fields(tokenizer), files={"__0_0.distcp": checksum})
        commit(folder, 0, stored, manifest, tokenizer)
    finally:
        shutil.rmtree(folder.partial(0), ignore_errors=True)
        folder.unlock()
    return config, tokenizer
