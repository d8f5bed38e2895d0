"""Hugging Face assets: a model's files other than its weights. An export uses those that the run has not replaced."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_ext.common.files import read_small
from megatron_ext.tokenizer import HUGGING_FACE_CONFIG, HUGGING_FACE_FILE, SENTENCEPIECE_FILE, Tokenizer
from megatron_ext.tokenizer.base import MOST_MEBIBYTES
from megatron_ext.tokenizer.folder import ADDED_TOKENS, MERGE_FILE, SPECIAL_TOKENS, VOCAB_FILE, open_pretrained
from megatron_ext.tokenizer.hub import read_json_object
from megatron_ext.tokenizer.templates import TEMPLATE_PATTERNS

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
# These go out as they came. The older tokenizers of transformers 4 read the first two.
UNCHANGED = (VOCAB_FILE, MERGE_FILE, "LICENSE*", "NOTICE*", "USE_POLICY*", "tiktoken.model")
# Of a model that also sees images: the tensors that are not trained here, and the settings for its inputs.
VISION_TOWER = "vision_tower.safetensors"
PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
PATTERNS = (
    *(CONFIG, GENERATION_CONFIG, HUGGING_FACE_FILE, HUGGING_FACE_CONFIG, SENTENCEPIECE_FILE),
    *(ADDED_TOKENS, SPECIAL_TOKENS, *TEMPLATE_PATTERNS, *UNCHANGED, *PROCESSORS),
)


def read(folder: Path, patterns: Iterable[str] = PATTERNS) -> dict[str, bytes]:
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]
    for path in paths:
        if path.name in (GENERATION_CONFIG, HUGGING_FACE_CONFIG, SPECIAL_TOKENS):
            read_json_object(path)  # now, and not at the export, after the training
    return {str(path.relative_to(folder)): read_small("", path, MOST_MEBIBYTES) for path in paths}


def without_vocabulary(assets: dict[str, bytes]) -> dict[str, bytes]:
    """For a model whose tokenizer has grown, and is no longer the one that these files describe."""
    return {name: content for name, content in assets.items() if name not in (VOCAB_FILE, MERGE_FILE)}


def settings(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json_object(folder / name) if folder and (folder / name).is_file() else {}


def text_tokenizer(tokenizer: Tokenizer, folder: Path | None) -> Tokenizer:
    """The run's tokenizer, or the imported one if the run took token ids as they are."""
    if tokenizer.files() or not (folder and folder.is_dir()):
        return tokenizer
    return open_pretrained(str(folder)) or tokenizer
