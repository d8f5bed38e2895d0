"""The flags that a checkpoint offers to a start, as far as each one's `Scope` reaches. No torch import."""

import os
import shlex
from typing import Any

from megatron_ext.checkpoint import plugin_records
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.start import Start, Way
from megatron_ext.common.errors import InputError
from megatron_ext.common.places import Place
from megatron_ext.config import schema
from megatron_ext.config.data_flags import DATA_FLAGS
from megatron_ext.config.flag import Scope
from megatron_ext.config.phases import overridden
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import FLAGS
from megatron_ext.config.setting import Choices, Parsed
from megatron_ext.tokenizer import load_tokenizer
from megatron_ext.validation import MODEL_REQUIRED

Flags = dict[str, Any]
RATE_FLAGS = [name for name in schema.names_in(schema.Schedule) if FLAGS[name].scope is Scope.RUN]
# An evaluation takes no step, and its batch changes none of its figures.
_NOT_FOR_EVALUATION = (*schema.names_in(schema.Batch, schema.Schedule, schema.Checkpoint), "eval_tasks")


def stored_flags(start: Start, given: Flags) -> Flags:
    """All that the checkpoint has to offer."""
    flags = dict(start.stated)
    if start.path and (manifest := start.manifest):
        flags |= vars(manifest.section(schema.Model)) | _of_the_tokenizer(start, start.path, manifest, given)
        if start.way is not Way.FINETUNE:
            flags |= _of_the_run(manifest, given, start.way is Way.EVALUATE)
        flags |= _of_plugins(start, start.path, manifest, given)
    return flags


def inherit(parsed: Parsed, start: Start, stored: Flags) -> None:
    model = vars(start.manifest.section(schema.Model)) if start.manifest else start.stated
    stored = stored | _for_a_longer_context(start, model, parsed.values)
    merged = overridden(Choices(stored), parsed.choices).values
    flags = {name: value for name, value in merged.items() if name not in parsed.values}
    if start.manifest and start.path and "optimizer" in flags:
        plugins = resolve(parsed.values).plugins
        plugin_records.require_update_rule(start.manifest.plugins, flags["optimizer"], plugins, start.path)
    if files := task_files(flags):
        raise InputError(
            f"the run in {start.path} scores {files[0]}, and a task's file is never loaded just because a checkpoint "
            f"names it; give --eval-tasks {shlex.join(flags['eval_tasks'])} again, or --no-eval-tasks"
        )
    parsed.inherited, parsed.values = flags, merged


def task_files(flags: Flags) -> list[str]:
    return [task for task in flags.get("eval_tasks", ()) if os.path.exists(task) or task.endswith(".yaml")]


def _is_the_same_tokenizer(manifest: Manifest, given: Flags) -> bool:
    try:
        flags = resolve(given | {"eod_token": manifest.flags["eod_token"]}).tokenizer
        return not flags.eod_token or load_tokenizer(flags).fingerprint == manifest.tokenizer["fingerprint"]
    except InputError:  # which the job's own load tells of
        return False


def _of_the_tokenizer(start: Start, path: Place, manifest: Manifest, given: Flags) -> Flags:
    """The checkpoint's own copy stands in for the files that its flags name."""
    kind = manifest.tokenizer["kind"]
    names_files = {"tokenizer_model", "vocab_file", "merge_file"} & set(given)
    is_same_kind = given.get("tokenizer_type", kind) == kind
    flags = vars(manifest.tokenizer_flags(path)) if is_same_kind and not names_files else {}
    # A fine-tune with another tokenizer ends its documents with that one's token.
    is_other = names_files and start.way is Way.FINETUNE and not _is_the_same_tokenizer(manifest, given)
    flags["eod_token"] = manifest.flags["eod_token"] if is_same_kind and not is_other else ""
    null = not names_files and given.get("tokenizer_type", kind) == "NullTokenizer"
    if null or manifest.vocab > manifest.tokenizer["size"] or kind == "NullTokenizer":
        flags["vocab_size"] = manifest.vocab - null
    return flags


def _of_the_run(manifest: Manifest, given: Flags, evaluates: bool) -> Flags:
    stored = {name: manifest.value(name) for name, flag in FLAGS.items() if flag.scope is Scope.RUN}
    flags = {name: value for name, value in stored.items() if value != FLAGS[name].default}
    flags = relocated_flags(flags, manifest.working_folder)
    left_out = ["validation_set_names"] if any(given.get(n, stored[n]) != stored[n] for n in DATA_FLAGS) else []
    left_out += ["train_iters", "train_samples"] if stored["train_tokens"] else []
    if evaluates:
        left_out += _NOT_FOR_EVALUATION
        left_out += ["optimizer"] * (manifest.section(schema.Optimizer).rule == "plugin")
        if "eval_tasks" in given or not given.keys().isdisjoint(DATA_FLAGS):
            left_out += DATA_FLAGS
        if not stored["eval_iters"]:
            left_out.append("eval_iters")
        if given.get("eval_iters", stored["eval_iters"]) != stored["eval_iters"]:
            flags["eval_samples"] = given["eval_iters"] * given.get(
                "global_batch_size", manifest.flags["global_batch_size"]
            )
    return {name: value for name, value in flags.items() if name not in left_out}


def relocated_flags(flags: Flags, working_folder: str) -> Flags:
    paths = (name for name in flags.keys() & FLAGS if FLAGS[name].path and flags[name])
    return flags | {name: _relocated(flags[name], working_folder) for name in paths}


def _relocated(value: Any, working_folder: str) -> Any:
    """A relative path that leads nowhere from here may still do so from the working folder of the job that gave it."""
    if isinstance(value, tuple):
        return tuple(_relocated(word, working_folder) for word in value)
    places = (value, os.path.join(working_folder, value))
    return next((path for path in places if os.path.exists(path) or os.path.exists(f"{path}.idx")), value)


def _of_plugins(start: Start, path: Place, manifest: Manifest, given: Flags) -> Flags:
    """Raises if the model needs a plugin that is not given. A checkpoint never has code imported by itself."""
    loaded = {plugin.name: plugin for plugin in resolve(given).plugins.loaded().values()}
    for name in manifest.needed_plugins:
        if name not in loaded:
            source = shlex.quote(manifest.plugins[name]["source"])
            raise InputError(f"{path} needs the plugin {name!r}; give it, as its run did with --plugin {source}")
    return {
        flag: value
        for name, plugin in loaded.items()
        for flag, value in manifest.plugins.get(name, {}).get("flags", {}).items()
        if flag in plugin.flags and (plugin.flags[flag].scope is Scope.MODEL or start.way is not Way.FINETUNE)
    }


def _for_a_longer_context(start: Start, stored: Flags, given: Flags) -> Flags:
    if not stored.keys() >= {*MODEL_REQUIRED}:
        return {}
    before, now, flags = resolve(stored).model, resolve(stored | given).model, {}
    longest = before.max_position_embeddings
    if not before.learned_positions:
        flags["max_position_embeddings"] = max(longest, now.seq_length)
    if now.yarn and not before.yarn and "yarn_original_max_position_embeddings" not in given:
        # An imported model's --seq-length says nothing of its training.
        is_imported = start.manifest and not (start.manifest.progress or start.manifest.averaged)
        if before.seq_length != longest and not is_imported:
            raise InputError(
                f"{start.path} was last trained on {before.seq_length:,} tokens, and takes up to {longest:,}; give the "
                "length that YaRN is to stretch as --yarn-original-max-position-embeddings"
            )
        flags["yarn_original_max_position_embeddings"] = longest
    return flags
