"""The flags that each run trained with, and which of them tell the runs of a sweep apart."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from megatron_ext.config.flag import Scope, spell
from megatron_ext.config.schema import FLAGS, SECTIONS, names_in
from megatron_ext.metrics.curves import Curves, Start


class Key(NamedTuple):
    """A flag in one phase of a recipe. With no phase, it is the flag of the whole run."""

    phase: str
    flag: str

    def __str__(self) -> str:
        return spell(self.flag) + f" in {self.phase}" * bool(self.phase)


Settings = dict[Key, Hashable]
# Where a run's weights came from, which only its first start says.
_ORIGIN = ("pretrained_checkpoint", "branch_from", "ckpt_step", "finetune", "no_load_optim", "load")
HELD_OUT = {*names_in(SECTIONS["evaluation"]), "valid_data_path", "test_data_path"}
_WITHOUT_EFFECT = {*names_in(SECTIONS["checkpoint"]), *names_in(SECTIONS["kernels"]), *HELD_OUT}
_WITHOUT_EFFECT |= {"mean_document_length", "make_vocab_size_divisible_by"}
# Training losses can be compared only where these agree.
TRAINING_DATA = {*names_in(SECTIONS["data"]), *names_in(SECTIONS["tokenizer"]), "seq_length"}


def matters(flag: str) -> bool:
    """Whether it changes what a run learns. Any flag of a plugin's may."""
    if flag not in FLAGS or flag in (*_ORIGIN, "plugin"):
        return True
    return FLAGS[flag].scope is not Scope.START and flag not in _WITHOUT_EFFECT


def _hashable(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return str(value) if isinstance(value, dict) else value


def _starts(curves: Curves) -> list[Start]:
    """Those that record their flags, without any that the next one took the place of."""
    starts = [start for start in curves.starts if start.flags]
    return [start for start, later in pairwise(starts) if later.after > start.after] + starts[-1:]


def settings_of(curves: Curves) -> Settings:
    """Those of each phase's last start. Empty for a file of a release that recorded none."""
    if not (starts := _starts(curves)):
        return {}
    defaults = {name: flag.default for name, flag in FLAGS.items()}
    first = defaults | (curves.starts[0].flags or {})
    origin = {name: first[name] for name in _ORIGIN} | ({} if first["finetune"] else {"load": ""})
    phases = {start.phase: defaults | (start.flags or {}) for start in starts}
    for phase, flags in phases.items():
        # A later phase may drop the optimizer's state too.
        flags |= origin | ({} if phase == starts[0].phase else {"no_load_optim": flags["no_load_optim"]})
    return {Key(phase, name): _hashable(value) for phase, flags in phases.items() for name, value in flags.items()}


def changed_on_the_way(curves: Curves) -> list[str]:
    """The flags that matter and that a restart changed."""
    changed: dict[str, None] = {}
    for start, later in pairwise(_starts(curves)):
        if start.phase == later.phase and start.flags and later.flags:
            changed |= dict.fromkeys(
                name for name, value in start.flags.items() if later.flags.get(name, value) != value
            )
    return [name for name in changed if matters(name) and name not in _ORIGIN]


def differing(runs: Collection[Settings]) -> list[Key]:
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if len({run.get(key) for run in runs}) > 1]


def with_phases_merged(runs: Mapping[str, Settings]) -> dict[str, Settings]:
    """A flag that no run changes between its phases gets one key, with no phase."""
    changing = set()
    for run in runs.values():
        first: dict[str, Hashable] = {}
        changing |= {key.flag for key, value in run.items() if first.setdefault(key.flag, value) != value}
    return {
        name: {key if key.flag in changing else Key("", key.flag): value for key, value in run.items()}
        for name, run in runs.items()
    }


def _follows(runs: Sequence[Settings], leaders: Sequence[Key], key: Key) -> bool:
    """Whether all runs that agree in the leaders agree in `key` too."""
    seen: dict[tuple[Hashable, ...], Hashable] = {}
    return all(seen.setdefault(tuple(map(run.get, leaders)), run.get(key)) == run.get(key) for run in runs)


def lines_and_followers(
    runs: Sequence[Settings], cut_short: Sequence[Settings], swept: Key
) -> tuple[list[Key], dict[Key, list[Key]]]:
    """The flags that give the lines of a sweep. Also the other flags that differ, by the one that they change with.

    --ffn-hidden-size changes with --hidden-size, for example, and so gives no lines of its own. The runs that lack
    later phases cannot show such a link, and add only the flags in which they alone differ.
    """
    lines, followers = list[Key](), defaultdict[Key, list[Key]](list)

    def counts(key: Key) -> bool:
        return matters(key.flag) and key.flag != "seed" and key != swept

    others = list(filter(counts, differing(runs)))
    for key in sorted(others, key=lambda key: len({run.get(key) for run in runs})):
        if lines and _follows(runs, lines, key):
            followers[next((line for line in lines if _follows(runs, [line], key)), lines[-1])].append(key)
        elif _follows(runs, [*lines, swept], key) and _follows(runs, [*lines, key], swept):
            followers[swept].append(key)
        else:
            lines.append(key)
    odd = dict.fromkeys(key for run in cut_short for key, value in run.items() if value != runs[0].get(key))
    return lines + [key for key in odd if counts(key) and key not in others], followers
