"""From a Hugging Face model to a checkpoint, one tensor at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from megatron_ext import validation
from megatron_ext.architecture import EMBEDDING, OUTPUT, Role
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.manifest import Manifest, tokenizer_fields
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.checkpoint.writing import write_weights
from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note
from megatron_ext.config.parse import parse, to_argv
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Config
from megatron_ext.hf import assets
from megatron_ext.hf.config import fp8_block, from_hugging_face, text_config
from megatron_ext.hf.families import FAMILIES
from megatron_ext.hf.family import Family, Fields
from megatron_ext.hf.names import Link, copies, links
from megatron_ext.hf.weights import WEIGHTS, WEIGHTS_INDEX, Weights, file_names, short_name
from megatron_ext.tokenizer import NullTokenizer, Tokenizer, read_json_object
from megatron_ext.tokenizer.folder import open_pretrained
from megatron_ext.tokenizer.hub import model_folder

_DEFAULT_SEQ_LENGTH = 8192
_HEAD = "lm_head.weight"
Say = Callable[[Note], None]


def _config(source: str, folder: Path) -> Config:
    if not (path := folder / assets.CONFIG).is_file():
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
        parsed.problems += validation.model_problems(config.model, flags)
    if parsed.problems:
        raise InputError(*(f"{path}: {problem}" for problem in parsed.problems))
    return config


def _tokenizer(source: str, folder: Path, vocab: int, say: Say) -> Tokenizer:
    if not (tokenizer := open_pretrained(str(folder))):
        say(Note(f"{source} has no tokenizer that can be read, so the checkpoint takes token ids as they are"))
        return NullTokenizer(vocab - 1)
    if not tokenizer.added_tokens().issuperset(range(vocab, tokenizer.size)):
        raise InputError(f"{source} has a tokenizer of {tokenizer.size} tokens, and embeddings for only {vocab}")
    if tokenizer.size > vocab:
        say(
            Note(
                f"the model has no embedding for {text.plural(tokenizer.size - vocab, 'added token')} of its "
                f"tokenizer, from {tokenizer.spelling(vocab)!r} on; each starts as the mean of the others"
            )
        )
    return tokenizer


def _settle_the_head(config: Config, family: Family, weights: Weights, say: Say) -> Config:
    """A tied model may store its one matrix under either name or both. If the two differ, it is not tied."""
    if not config.model.tied or _HEAD not in weights.places:
        return config
    embedding = next(short_name(one.name) for one in links(config.model, config.vocab, family) if one.key == EMBEDDING)
    if embedding in weights.places and not torch.equal(weights.read(embedding), weights.read(_HEAD)):
        say(Note(f"config.json ties {_HEAD} to the embedding, but the two differ, so the model is imported untied"))
        return replace(config, model=replace(config.model, untie_embeddings_and_output_weights=True))
    weights.places.setdefault(embedding, weights.places.pop(_HEAD))
    return config


def _settle_the_predictors(config: Config, family: Family, settings: Fields, weights: Weights, say: Say) -> Config:
    """The tensors count them. A config.json may not tell of them, or tell of some that a fine-tune has lost."""
    if not (predictors := family.predictors):
        return config
    first = next(name.theirs for name in predictors.names if name.ours == "merge.eh_proj.")
    names = (short_name(first.format(layer=config.model.num_layers + depth)) for depth in range(predictors.most))
    count = len(list(takewhile(lambda name: f"{name}weight" in weights.places, names)))
    if isinstance(stated := settings.get(predictors.count), int) and stated > count:
        say(Note(f"config.json's {predictors.count} is {stated}, but the model has the tensors of {count}"))
    model = replace(config.model, mtp_num_layers=count)
    ends = {link.key: short_name(link.name) for link in links(config.model, config.vocab, family)}
    for name, key in ((short_name(name), key) for name, key in copies(model, family).items()):
        if name in weights.places and ends[key] in weights.places:
            is_equal, place = torch.equal(weights.read(name), weights.read(ends[key])), weights.places.pop(name)
            if not is_equal:
                weights.left_out["of multi-token prediction, where the model's own takes its place"].append(place.key)
    return replace(config, model=model)


def _filter(link: Link, table: list[Link], weights: Weights) -> Tensor:
    """transformers joins the parts of a convolution as it loads them, and cuts it evenly as it saves it."""
    parts = [one for one in table if (one.key, one.index) == (link.key, link.index)]
    tensors, rows = [weights.read(short_name(one.name)) for one in parts], [one.shape[0] for one in parts]
    if all(tensor.shape[1:] == link.shape[1:] for tensor in tensors) and sum(map(len, tensors)) == sum(rows):
        tensors = list(torch.cat(tensors).split(rows))
    return tensors[parts.index(link)]


def _pieces(source: str, weights: Weights, table: list[Link], new_tokens: int) -> Iterator[Piece]:
    wanted = {short_name(link.name): link for link in table}
    if odd := sorted(weights.places.keys() ^ wanted.keys()):
        raise InputError(
            f"{source} does not match its config.json: it {'lacks' if odd[0] in wanted else 'has'} {odd[0]}"
        )
    for name, link in wanted.items():
        tensor = _filter(link, table, weights) if link.weight.role is Role.FILTER else weights.read(name)
        if tensor.shape != link.shape or not tensor.is_floating_point():
            raise InputError(
                f"{source}: {name} is {tensor.dtype} {list(tensor.shape)}; its config.json gives {list(link.shape)}"
            )
        if new_tokens and link.key in (EMBEDDING, OUTPUT):
            mean = tensor.mean(0, dtype=torch.float32).to(tensor.dtype)
            tensor = torch.cat([tensor, mean.expand(new_tokens, -1)])
            link = replace(link, global_shape=tuple(tensor.shape), rows=[range(len(tensor))])
        yield from link.pieces(tensor)


def import_model(source: str, save: str, say: Say) -> tuple[Config, Tokenizer]:
    target = Folder(save)
    if target.is_used():
        raise InputError(f"--save {save} already holds checkpoints; give another folder")
    # The small files first: a model that is refused costs no download.
    folder = model_folder(source, [*assets.PATTERNS, WEIGHTS_INDEX])
    config = _config(source, folder)
    tokenizer, files = _tokenizer(source, folder, config.vocab, say), assets.read(folder)
    settings = text_config(assets.settings(folder, assets.CONFIG))
    family = FAMILIES[settings["model_type"]]
    weights = Weights(source, model_folder(source, {WEIGHTS, *file_names(folder)}), family, fp8_block(settings))
    if weights.is_quantized:
        say(Note("its quantized weights are multiplied by their scales, and stored in bf16"))
    if (
        family.multimodal
        and "text_config" in assets.settings(folder, assets.CONFIG)
        and (tower := weights.take_vision_tower())
    ):
        say(Note(f"{text.plural(len(tower), 'tensor')} for images will not be trained, and an export gives them back"))
        files[assets.VISION_TOWER] = safetensors.torch.save(tower, {"format": "pt"})
    config = _settle_the_predictors(_settle_the_head(config, family, weights, say), family, settings, weights, say)
    for reason, names in weights.left_out.items():
        say(Note(f"left out {text.plural(len(names), 'tensor')} {reason}: {names[0]}{', ...' if names[1:] else ''}"))
    vocab = max(config.vocab, tokenizer.size)
    pieces = _pieces(source, weights, list(links(config.model, config.vocab, family)), vocab - config.vocab)
    config = replace(config, vocab=vocab, tokenizer=replace(config.tokenizer, vocab_size=vocab))
    write_weights(target, pieces, Manifest(config.flags(), config.vocab, tokenizer_fields(tokenizer)), tokenizer, files)
    return config, tokenizer
