"""A job beside the checkpoint that it starts from: what contradicts it. No torch import."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_ext.architecture.comparison import differences
from megatron_ext.checkpoint import growth, plugin_records
from megatron_ext.checkpoint.inheritance import counts_otherwise
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.start import Start, Way
from megatron_ext.common.places import Place
from megatron_ext.config import schema
from megatron_ext.config.flag import shown, spell
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import STRETCH_FLAGS, Config
from megatron_ext.tokenizer import Tokenizer, load_tokenizer


def _unequal_plugin_flags(manifest: Manifest, config: Config) -> dict[str, tuple[Any, Any]]:
    stored = {name: value for plugin in manifest.plugins.values() for name, value in plugin["flags"].items()}
    defining = [name for name, flag in config.plugins.flags().items() if flag.defines_weights]
    return {n: (here, stored[n]) for n, here in config.plugins.values if n in defining and stored.get(n, here) != here}


def contradictions(start: Start, config: Config, tokenizer: Tokenizer | None) -> Iterator[str]:
    if start.stated and start.path:
        yield from _against_the_model(config, resolve(vars(config.model) | start.stated).model, start.path)
    if not (manifest := start.manifest) or not start.path:
        return
    keeps_schedule = config.schedule.use_checkpoint_opt_param_scheduler and start.trains_on
    if keeps_schedule and counts_otherwise(manifest.flags, vars(config.batch)):
        there = "--train-iters" if manifest.flags["train_iters"] else "--train-samples"
        yield (
            f"--use-checkpoint-opt_param-scheduler: the schedule of {start.path} goes with {there}; give the run's "
            "length that way, or remove the flag and give the schedule"
        )
    stored = manifest.section(schema.Model)
    if start.way is Way.FINETUNE:
        stored = replace(stored, mtp_num_layers=config.model.mtp_num_layers)
    yield from _against_the_model(config, stored, start.path)
    for name, (here, there) in _unequal_plugin_flags(manifest, config).items():
        yield _unequal(name, here, there, start.path)
    yield from plugin_records.problems(manifest.plugins, config, start.path, start.trains_on)
    if tokenizer:
        yield from _against_the_tokenizer(start, start.path, manifest, config, tokenizer)
    if not start.trains_on or config.checkpoint.no_load_optim:
        return
    if not manifest.has_optimizer:
        yield f"{start.path} was saved with --no-save-optim; give --no-load-optim to go on without Adam's state"
    elif not (saved := manifest.section(schema.Optimizer)).has_the_state_of(config.optimizer):
        yield (
            f"--optimizer is {config.optimizer.optimizer} here, and {saved.optimizer} in {start.path}; use that, or "
            "give --no-load-optim to change over with a fresh state"
        )
    elif plugin_records.has_other_state(manifest.plugins, config):
        yield (
            f"--optimizer {saved.optimizer} now keeps a state of other names or shapes than in {start.path}; put the "
            "plugin and its flags back, or give --no-load-optim to go on with a fresh state"
        )


def _against_the_tokenizer(
    start: Start, path: Place, manifest: Manifest, config: Config, tokenizer: Tokenizer
) -> Iterator[str]:
    may_grow = start.way is Way.FINETUNE
    # NullTokenizer takes ids as they are, so it agrees with any tokenizer.
    both_read_text = "NullTokenizer" not in (tokenizer.kind, manifest.tokenizer["kind"])
    if both_read_text and tokenizer.fingerprint != manifest.tokenizer["fingerprint"]:
        saved = load_tokenizer(manifest.tokenizer_flags(path))
        if tokenizer.fingerprint_with(saved.eod) != saved.fingerprint:
            if (obstacle := growth.obstacle(saved, tokenizer)) or not may_grow:
                fix = f"{obstacle}, so leave" if obstacle else "give --finetune to grow the vocabulary, or leave"
                yield (
                    f"the tokenizer is {tokenizer.describe()} here, and {manifest.tokenizer['description']} in "
                    f"{path}; {fix} --tokenizer-model and the other tokenizer flags out"
                )
                return
        elif not start.weights_only:
            end = saved.spelling(saved.eod)
            yield f"the run in {path} ends documents with {end!r}; give that as --eod-token, or --finetune"
    if config.vocab < manifest.vocab or (config.vocab > manifest.vocab and not may_grow):
        yield (
            f"the vocabulary is {config.vocab} here, and {manifest.vocab} in {path}; leave --vocab-size out"
            + ", or give --finetune to grow it" * (config.vocab > manifest.vocab)
        )


def _against_the_model(config: Config, model: schema.Model, path: Place) -> Iterator[str]:
    """RoPE may be stretched."""
    stored = replace(model, **{name: getattr(config.model, name) for name in STRETCH_FLAGS})
    for name in differences(config.model, stored, config.plugins):
        yield _unequal(name, getattr(config.model, name), getattr(stored, name), path)


def _unequal(name: str, here: Any, there: Any, path: Place) -> str:
    if name.startswith("mup_") and not there:
        return f"{path} was trained without {spell(name)}, and muP cannot be added to trained weights; leave it out"
    fix = "give --finetune to change it" if name == "mtp_num_layers" else "use that value"
    return f"{spell(name)} is {shown(here)} here, and {shown(there)} in {path}; leave the flag out, or {fix}"
