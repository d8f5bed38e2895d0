"""From the command line and a YAML file to flag values.

argparse stops at the first error, and cannot step over the values of a flag that it does not know.
"""

import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note
from megatron_ext.config import megatron_flags, phases, plugins
from megatron_ext.config.batch_flags import LENGTH_FLAGS
from megatron_ext.config.flag import Flag, parse_switch, spell
from megatron_ext.config.idle import idle_flags
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import FLAGS
from megatron_ext.config.setting import Choices, Parsed, Phase, Setting, field_name
from megatron_ext.config.yaml_file import read_config

# How alike two names must be, from 0 to 1, for one to be taken for a slip of the other.
_NEAR_SPELLING = 0.8
_MOST_SUGGESTIONS = 20
_PATTERN_NAMES = ("hybrid_layer_pattern", "hybrid_override_pattern")


@dataclass(frozen=True)
class _BadValue:
    setting: Setting
    problem: str

    @property
    def is_placeholder(self) -> bool:
        return self.setting.words in (("0",), ("0.0",), ("-1",))


def parse(argv: Sequence[str]) -> Parsed:
    parsed = Parsed()
    typed = _split(argv, parsed.problems)
    stored: list[Setting] = []
    recipe: dict[str, list[Setting]] = {}
    for setting in typed:
        if setting.name == "config":
            try:
                file = read_config(setting.words, parsed)
                stored += file.settings
                if recipe and file.phases:
                    parsed.notes.append(Note(f"the phases of {setting.words[0]} replace those of an earlier --config"))
                recipe = file.phases or recipe
            except InputError as error:
                parsed.problems += error.problems
                parsed.failed.update(FLAGS)
    if any(setting.name in LENGTH_FLAGS for setting in typed):
        stored = [setting for setting in stored if setting.name not in LENGTH_FLAGS]
    settings = [setting for setting in stored + typed if setting.name not in ("config", "plugin")]
    flags = FLAGS | _plugin_flags([setting for setting in stored + typed if setting.name == "plugin"], parsed)
    last = _last_of_each(settings, flags, parsed.problems)
    parsed.typed = {name for name, setting in last.items() if not setting.origin}
    bad = _take(last, flags, parsed)
    _follow_hybrid_pattern(parsed, typed, last)
    _judge_bad_values(bad, parsed.values, parsed)
    parsed.given = parsed.values
    parsed.phases = [_phase(name, own, flags, parsed) for name, own in recipe.items()]
    return parsed


def _phase(name: str, settings: list[Setting], flags: dict[str, Flag], parsed: Parsed) -> Phase:
    own = Parsed(problems=parsed.problems, notes=parsed.notes, failed=parsed.failed)
    for setting in settings:
        if setting.name == "plugin":
            own.problems.append(f"{setting.origin}--plugin holds for the whole run; move it out of `phases`")
    # Here, to leave a flag unset is to go back from the shared value to the default.
    settings = [replace(one, unset=False, off=True) if one.unset and one.name in flags else one for one in settings]
    last = _last_of_each((setting for setting in settings if setting.name != "plugin"), flags, own.problems)
    _judge_bad_values(_take(last, flags, own), parsed.values | own.values, own)
    if own.values.get("position_embedding_type") == "yarn":  # which is RoPE still
        own.values["rope_type"] = own.values.pop("position_embedding_type")
    phase = Phase(name, Choices(own.values, frozenset(own.turned_off)))
    misplaced = dict(phases.misplaced(phase, flags))
    own.problems.extend(last[flag].origin + reason for flag, reason in misplaced.items())
    own.failed.update(misplaced)
    return phases.without(phase, [*misplaced])


def _take(last: dict[str, Setting], flags: dict[str, Flag], parsed: Parsed) -> list[_BadValue]:
    """Puts each setting's value in `parsed`, or says why it has none."""
    ignored, refused, bad = [], dict[str, list[str]](), []
    for name, setting in last.items():
        if name in flags and (setting.off or flags[name].means_off(setting.words)):
            parsed.turned_off.add(name)
        elif name in flags:
            try:
                parsed.values[name] = flags[name].parse(setting.words)
            except InputError as error:
                bad.append(_BadValue(setting, setting.origin + str(error)))
        elif effect := megatron_flags.effect_there(name, setting.words):
            parsed.notes.append(Note(f"{spell(name)} is ignored. In Megatron-LM it {effect}"))
        elif megatron_flags.is_ignored(name, setting.words):
            ignored.append(spell(name))
        elif feature := megatron_flags.missing_feature(name):
            refused.setdefault(feature, []).append(spell(name))
        elif "plugin" not in parsed.failed:  # else it may be that plugin's
            known = flags if len(parsed.problems) < _MOST_SUGGESTIONS else ()
            parsed.problems.append(setting.origin + _unknown(name, known))
    if refused:
        features = "".join(f"\n      {' '.join(names)}: {feature}" for feature, names in refused.items())
        parsed.problems.append(f"these flags ask for what is not built here; remove them to train without:{features}")
    if ignored:
        parsed.notes.append(Note(f"ignored, as they cannot change the result: {' '.join(ignored)}"))
    return bad


def _follow_hybrid_pattern(parsed: Parsed, typed: list[Setting], last: dict[str, Setting]) -> None:
    """It sets the number of layers. Megatron-LM's other words for a hybrid need it."""
    if pattern := parsed.values.get("hybrid_layer_pattern"):
        layers = pattern.partition("/")[0]
        # A pattern on the command line also takes the place of a file's number of layers.
        is_typed = any(one.name in _PATTERN_NAMES for one in typed)
        if "num_layers" not in parsed.values or (is_typed and all(one.name != "num_layers" for one in typed)):
            parsed.values["num_layers"] = len(layers.replace("|", "")) or 1
        if "mtp_num_layers" in parsed.turned_off:
            parsed.values["hybrid_layer_pattern"] = layers or pattern
    elif asking := [spell(name) for name, one in last.items() if megatron_flags.asks_for_hybrid(name, one.words)]:
        parsed.problems.append(f"{asking[0]} asks for a hybrid; list its layers, as in --hybrid-layer-pattern 'M-M*'")


def _judge_bad_values(bad: list[_BadValue], values: dict[str, Any], parsed: Parsed) -> None:
    """Scripts give 0 or -1 to the flags of a feature that they turn off, and Megatron-LM then never reads them."""
    idle = idle_flags(resolve(values)) if any(value.is_placeholder for value in bad) else []
    for value in bad:
        name = value.setting.name
        if value.is_placeholder and (reason := next((rule.reason for rule in idle if name in rule.names), None)):
            parsed.notes.append(Note(f"no effect {reason}: {spell(name)} {value.setting.words[0]}"))
        elif name != "optimizer" or "plugin" not in parsed.failed:  # else it may be that plugin's
            parsed.problems.append(value.problem + ", or give the --plugin that has it" * (name == "optimizer"))
            parsed.failed.add(name)


def to_argv(values: dict[str, Any]) -> list[str]:
    """The inverse of `parse`."""
    argv = []
    for name, value in values.items():
        if isinstance(value, bool):
            argv.append(spell(name) if value else f"{spell(name)}=false")
        elif isinstance(value, str) and value.startswith("--"):
            argv.append(f"{spell(name)}={value}")
        elif value not in (None, (), []):
            argv += [spell(name), *map(str, value if isinstance(value, tuple | list) else [value])]
    return argv


def _split(argv: Sequence[str], problems: list[str]) -> list[Setting]:
    found: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            key, equals, value = word.partition("=")
            found.append((field_name(key), [value] if equals else []))
        elif found:
            found[-1][1].append(word)
        else:
            problems.append(f"{word!r} is not a flag; flags start with two dashes, and a YAML file follows --config")
    return [Setting(name, tuple(words)) for name, words in found]


def _plugin_flags(settings: list[Setting], parsed: Parsed) -> dict[str, Flag]:
    """Loads the plugins. Unlike other flags, each --plugin adds to the ones before it."""
    flags: dict[str, Flag] = {}
    loaded: dict[str, str] = {}
    for setting in settings:
        try:
            if setting.unset:
                flags, loaded = {}, {}
                continue
            for source in FLAGS["plugin"].parse(setting.words):
                plugin = plugins.load(source)
                if plugin.name in loaded:
                    if not _same_source(source, loaded[plugin.name]):
                        raise InputError(f"--plugin {source} and {loaded[plugin.name]} have one name; give one")
                    continue
                if taken := [spell(name) for name in plugin.flags if name in flags or _has_a_meaning(name)]:
                    raise InputError(f"--plugin {source} declares {taken[0]}, which exists already; rename it")
                optimizer = plugins.with_update_rules((FLAGS | flags)["optimizer"], source)
                loaded[plugin.name], flags = source, flags | plugin.flags | {"optimizer": optimizer}
        except InputError as error:
            parsed.problems.append(setting.origin + str(error))
            parsed.failed.update(("plugin", "activation"))
    if loaded:
        parsed.values["plugin"] = tuple(loaded.values())
    return flags


def _same_source(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _has_a_meaning(name: str) -> bool:
    return name in (*FLAGS, "config") or megatron_flags.translate(name, ()) != [(name, ())]


def _last_of_each(settings: Iterable[Setting], flags: dict[str, Flag], problems: list[str]) -> dict[str, Setting]:
    """By our names. An alias that is later turned off counts for nothing, so repeats go before aliases do."""
    as_spelled: dict[str, Setting] = {}
    for setting in settings:
        try:
            setting = _without_no(setting, flags)
        except InputError as error:
            problems.append(setting.origin + str(error))
            continue
        as_spelled.pop(setting.name, None)
        as_spelled[setting.name] = setting
    last = {}
    for setting in as_spelled.values():
        for name, words in megatron_flags.translate(setting.name, setting.words):
            last[name] = replace(setting, name=name, words=words)
    if (old := last.pop("no_position_embedding", None)) and megatron_flags.is_on(old.words):
        # Old scripts give it beside RoPE, to drop the learned table.
        last.setdefault("position_embedding_type", Setting("position_embedding_type", ("none",)))
    return {name: setting for name, setting in last.items() if not setting.unset}


def _without_no(setting: Setting, flags: dict[str, Flag]) -> Setting:
    """Makes `--no-X` a setting of X. Raises if a switch that is not one of our own flags has no truth value."""
    name, plain = setting.name, setting.name.removeprefix("no_")
    if name in flags or setting.unset or setting.off:
        return setting
    if megatron_flags.is_switch_alias(name) or name == "no_position_embedding":
        parse_switch(name, setting.words)
    elif megatron_flags.is_switch_alias(plain) or (plain in flags and flags[plain].kind is bool):
        return replace(setting, name=plain, words=(str(not parse_switch(name, setting.words)),))
    elif (negated := f"no_{name}") in flags and flags[negated].kind is bool:
        return replace(setting, name=negated, words=(str(not parse_switch(name, setting.words)),))
    elif plain in flags and not flags[plain].default:
        is_off = parse_switch(name, setting.words)
        return replace(setting, name=plain, off=is_off, unset=not is_off)
    return setting


def _unknown(name: str, known: Iterable[str]) -> str:
    if name == "phases":
        return "`phases` can only stand at the top level of a --config file"
    close = difflib.get_close_matches(name, [*known, "config", "phases"], 1, _NEAR_SPELLING)
    hint = f"did you mean {spell(close[0])}?" if close else "--help lists the flags"
    return f"unknown flag {spell(name)}; {hint}"
