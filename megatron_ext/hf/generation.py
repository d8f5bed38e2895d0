"""An export's special token ids, and its generation config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_ext.hf import assets
from megatron_ext.hf.config import text_config
from megatron_ext.hf.tokenizer import imported_settings
from megatron_ext.tokenizer import Tokenizer
from megatron_ext.tokenizer.hugging_face import named_token

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def generation_settings(
    tokenizer: Tokenizer,
    settings: dict[str, Any],
    end: int | None,
    imported: Path,
    length: int,
    turn_ends: Sequence[int] = (),
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The ids for config.json, and all of generation_config.json.

    `settings` are those of the exported tokenizer. `end` is what the run's documents ended with, if that is known.
    """
    config, first = text_config(assets.settings(imported, assets.CONFIG)), imported_settings(imported)
    changed = {
        f"{role}_id": id
        for role in ("bos_token", "pad_token")
        if (name := named_token(settings, role)) != named_token(first, role)
        and (id := tokenizer.find(name or "")) is not None
    }
    # With no word of padding, some families would assume their own tokenizer's id.
    ids = {"bos_token_id": tokenizer.eod, "eos_token_id": tokenizer.eod if end is None else end, "pad_token_id": None}
    ids = _also_ending_at(ids | {key: config[key] for key in _IDS if key in config} | changed, end)
    generation = {key: id for key, id in ids.items() if id is not None}
    generation = _also_ending_at(generation | assets.settings(imported, assets.GENERATION_CONFIG) | changed, end)
    for turn_end in turn_ends:
        ids, generation = _also_ending_at(ids, turn_end), _also_ending_at(generation, turn_end)
    first_length = config.get("max_position_embeddings", config.get("n_positions"))
    if first_length and generation.get("max_length") == first_length:
        generation["max_length"] = length
    return ids, generation


def _also_ending_at(content: Mapping[str, Any], end: int | None) -> dict[str, Any]:
    ends = content.get("eos_token_id")
    ends = [id for id in (ends if isinstance(ends, list) else [ends]) if id is not None]
    if end is None or end in ends:
        return dict(content)
    return {**content, "eos_token_id": [*ends, end] if ends else end}
