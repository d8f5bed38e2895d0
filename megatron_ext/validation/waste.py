"""Flags that would train, but not as their user means. A stored run that has them already goes on."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from megatron_ext.config.flag import spell
from megatron_ext.config.idle import idle_flags, stalled_moments
from megatron_ext.config.schema import FLAGS, Config


def waste_problems(config: Config, asked: Mapping[str, Any], mentioned: Collection[str]) -> Iterator[str]:
    """`asked` has the flags that are given anew, and `mentioned` all that are given or turned off."""
    for idle in idle_flags(config):
        names = idle.changed_in(asked)
        if asked.get("num_query_groups") == config.model.num_attention_heads:
            names = [name for name in names if name != "num_query_groups"]
        if names and idle.switch and idle.switch not in mentioned:
            default = FLAGS[idle.switch].default
            off = f"{spell(idle.switch)} {default}" if default else spell(f"no_{idle.switch}")
            yield (
                f"{' '.join(map(spell, names))} would have no effect {idle.reason}; give that too, or give {off} "
                "if you mean to train without"
            )
    yield from (moment.problem for moment in stalled_moments(config) if not asked.keys().isdisjoint(moment.flags))
