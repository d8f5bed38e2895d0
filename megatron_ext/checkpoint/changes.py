"""What a start tells of itself beside its checkpoint: what it inherits, and what it changes. No torch import."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_ext.architecture.comparison import differences
from megatron_ext.checkpoint import plugin_records, retention
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.start import Start, Way, takes_optimizer
from megatron_ext.common import text
from megatron_ext.common.notes import Note, warning
from megatron_ext.config import schema
from megatron_ext.config.flag import Scope, shown, spell
from megatron_ext.config.parse import to_argv
from megatron_ext.config.schema import FLAGS, STRETCH_FLAGS, Config

_OUTPUTS = ("metrics_file", "tensorboard_dir", "wandb_project")
_WIDTH, _MOST_CHARACTERS = 100, 60
# Keeps a flag and its value on one line.
_GLUE = "\N{NO-BREAK SPACE}"


def table(start: Start, config: Config, inherited: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Rows for the summary of a job."""
    if not start.path:
        return []
    rows = [("start", f"{start.way.value} {start.path}")]
    if not (manifest := start.manifest):
        return rows
    listed = {
        "inherited": list(_inherited(config, inherited)),
        "changed": [*_changed_flags(start, manifest, config, inherited).values(), *_changed_plugins(manifest, config)],
        "left out": list(_outputs_left_out(start, manifest, config)),
    }
    for title, items in listed.items():
        lines = textwrap.wrap(
            ", ".join(item.replace(" ", _GLUE) for item in items),
            _WIDTH,
            break_on_hyphens=False,
            break_long_words=False,
        )
        rows += [("" if number else title, line.replace(_GLUE, " ")) for number, line in enumerate(lines)]
    return rows


def problems(start: Start, config: Config, inherited: Mapping[str, Any]) -> Iterator[str]:
    """A run that has no step left would take the changed flags, and do nothing with them."""
    iteration, length = start.point.iteration, config.batch.length_flag
    if not (start.trains_on and start.manifest) or config.end(start.point).iteration > iteration:
        return
    harmless = set(schema.names_in(schema.Evaluation, schema.Checkpoint))
    if config.batch.train_iters == iteration - config.began.iteration:
        harmless.add(length)
    changed = _changed_flags(start, start.manifest, config, inherited)
    if changed.keys() - harmless or any(_changed_plugins(start.manifest, config)):
        yield (
            f"{start.path} is already at iteration {iteration:,}, so nothing would be trained with the changed flags; "
            + (
                "add a phase for them"
                if start.recipe
                else f"give a larger {spell(length)}, which counts from the run's start, or begin a new run with "
                "--finetune"
            )
        )


def _short(words: str) -> str:
    return words if len(words) <= _MOST_CHARACTERS else f"{words[:_MOST_CHARACTERS]}..."


def _inherited(config: Config, inherited: Mapping[str, Any]) -> Iterator[str]:
    """Flags that have their default, or that must agree with the checkpoint in any case, are not worth a word."""
    flags, of_tokenizer = FLAGS | config.plugins.flags(), vars(config.tokenizer)
    yield from ["the model"] * ("num_layers" in inherited) + ["the tokenizer"] * ("tokenizer_type" in inherited)
    now, usual = config.flags() | dict(config.plugins.values), {name: flag.default for name, flag in flags.items()}
    usual |= {"moe_aux_loss_coeff": (0.0,)}
    if not config.optimizer.muon:
        usual |= {name: now[name] for name in schema.MUON_FLAGS}
    for name in inherited:
        if now[name] != usual[name] and not flags[name].defines_weights and name not in of_tokenizer:
            yield _short(shlex.join(to_argv({name: now[name]})))


def _changed_flags(start: Start, manifest: Manifest, config: Config, inherited: Mapping[str, Any]) -> dict[str, str]:
    """Each change in words, by its flag's name."""
    stored = {name: manifest.value(name) for name in FLAGS}
    stored |= {name: value for plugin in manifest.plugins.values() for name, value in plugin["flags"].items()}
    flags, now = FLAGS | config.plugins.flags(), config.flags() | dict(config.plugins.values)
    stretched = differences(config.model, manifest.section(schema.Model), config.plugins)
    scopes = (Scope.MODEL, Scope.RUN) if start.trains_on else (Scope.MODEL,)
    changes = {}
    for name, flag in flags.items():
        is_idle = name in vars(config.tokenizer) or (flag.defines_weights and name not in stretched)
        is_idle |= name in ("train_iters", "train_samples") and bool(now["train_tokens"] and stored["train_tokens"])
        is_relocated = flag.path and name in inherited
        if flag.scope in scopes and not (is_idle or is_relocated) and stored.get(name, now[name]) != now[name]:
            old, new = (None if flag.kind is int and not (v or flag.default) else v for v in (stored[name], now[name]))
            changes[name] = f"{spell(name)} from {_short(shown(old))} to {_short(shown(new))}"
    return changes


def _changed_plugins(manifest: Manifest, config: Config) -> Iterator[str]:
    records = plugin_records.records_of(config)
    for name in manifest.plugins | records:
        if name not in records or name not in manifest.plugins:
            yield f"the plugin {name!r} is {'added' if name in records else 'left out'}"
        elif plugin_records.is_edited(manifest.plugins[name], records[name]):
            yield f"the plugin {name!r} is edited"


def _outputs_left_out(start: Start, manifest: Manifest, config: Config) -> Iterator[str]:
    for name in _OUTPUTS if start.in_place else ():
        if manifest.flags[name] and not getattr(config.logging, name):
            yield _short(shlex.join(to_argv({name: manifest.flags[name]})))


def notes(start: Start, config: Config, given: Mapping[str, Any]) -> Iterator[Note]:
    """What follows from a change, where the user might not expect it."""
    if not (manifest := start.manifest):
        return
    if not set(differences(config.model, manifest.section(schema.Model), config.plugins)).isdisjoint(STRETCH_FLAGS):
        yield Note("RoPE changes, so expect the loss to rise at first")
    if more := config.model.mtp_num_layers - manifest.flags["mtp_num_layers"]:
        change = "initializes" if more > 0 else "leaves out"
        yield Note(f"this run {change} {text.plural(abs(more), 'layer')} for multi-token prediction")
    if not (start.trains_on and start.progress):
        return
    position, evaluation = start.progress["position"], config.evaluation
    if not takes_optimizer(manifest, config, start):
        yield Note("--no-load-optim: the optimizer starts with a fresh state")
    elif config.checkpoint.no_load_optim:
        yield Note(f"--no-load-optim has already given this run a fresh state, so it keeps that of {start.path}")
    if ignored := [
        spell(n) for n in schema.names_in(schema.Schedule) if n in given and given[n] != getattr(config.schedule, n)
    ]:
        yield Note(f"--use-checkpoint-opt_param-scheduler keeps the checkpoint's values of {' '.join(ignored)}")
    if position["seed"] != config.model.seed:
        yield Note(f"the data keeps the order of --seed {position['seed']}, so that no sample repeats")
    if position["seq_length"] != config.model.seq_length and config.data.data_order == "samples":
        yield warning(
            "this run has --data-order samples, where another --seq-length cuts other samples, so text from the "
            "current epoch may come again"
        )
    asked = given.get("eval_iters", 0) * config.batch.global_batch_size
    if asked not in (0, evaluation.eval_samples) and not ("eval_samples" in given or evaluation.full_validation):
        yield Note(
            f"an evaluation keeps the run's {evaluation.eval_samples:,} samples, whatever --eval-iters and the "
            "batch are now, so that its losses can be compared; --eval-samples changes that"
        )
    if start.way is Way.RESUME and config.checkpoint.keep_checkpoints and not manifest.flags["keep_checkpoints"]:
        kept = list(retention.reasons(Folder(config.checkpoint.save)).values()).count(retention.Kept.FOR_GOOD)
        yield Note(
            f"--keep-checkpoints leaves the {text.plural(kept, 'checkpoint')} saved without it; remove those by hand"
        )
