"""What a branch must not share with its parent. No torch import."""

import os
from collections.abc import Iterator

from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.start import Start, Way, same_folder
from megatron_ext.config.flag import spell
from megatron_ext.config.schema import Config


def problems(start: Start, config: Config) -> Iterator[str]:
    if not (start.way is Way.BRANCH and start.manifest):
        return
    iteration, flag = start.point.iteration, spell(config.batch.length_flag)
    if config.batch.global_batch_size and not start.begins_phase and config.end(start.point).iteration <= iteration:
        fix = "give it a phase of its own" if start.recipe else "count from its parent's start"
        yield f"{flag} ends the branch by iteration {iteration:,}, where it begins; {fix}"
    is_first_start = not Folder(config.checkpoint.save).parent()
    for name in ("metrics_file", "tensorboard_dir"):
        path = getattr(config.logging, name)
        if is_first_start and same_folder(path, start.manifest.flags[name]) and os.path.exists(path):
            yield f"{spell(name)} {path} is the parent's; give the branch its own"
