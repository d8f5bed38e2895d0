"""Whether a run's model can be exported, and as what. No torch import."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from megatron_ext.checkpoint.manifest import CARRIED_FOLDER
from megatron_ext.checkpoint.plugin_records import records_of
from megatron_ext.checkpoint.start import Start
from megatron_ext.common.errors import InputError
from megatron_ext.config.schema import Config, Model
from megatron_ext.hf import carried
from megatron_ext.hf.config import choose, text_config
from megatron_ext.hf.family import Family
from megatron_ext.tokenizer import HUGGING_FACE_CONFIG, Tokenizer, read_json_object


def export_form(
    model: Model, tokenizer: Tokenizer, original: dict[str, Any], needed_plugins: Collection[str]
) -> tuple[Family, Model]:
    """`original` is the config.json that came in with the model, which then stays in its family."""
    if needed_plugins:
        names = ", ".join(map(repr, needed_plugins))
        raise InputError(f"the model is made by the plugin {names}, which transformers does not have")
    own = tokenizer.files()
    is_qwen = not own or b"Qwen2Tokenizer" in own.get(HUGGING_FACE_CONFIG, b"")
    return choose(model, is_qwen, text_config(original).get("model_type", ""))


def export_line(config: Config, tokenizer: Tokenizer, start: Start) -> str:
    original = {}
    if start.path:
        with suppress(InputError):  # it has none, or the load will tell of the damage
            original = read_json_object(start.path / CARRIED_FOLDER / carried.CONFIG)
    needed = [name for name, plugin in records_of(config).items() if plugin["needed"]]
    try:
        return f"`export-hf` gives a {export_form(config.model, tokenizer, original, needed)[0].class_name}"
    except InputError as error:
        return f"`export-hf` will refuse it: {error}"
