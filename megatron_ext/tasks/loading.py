"""From the words of --eval-tasks to the harness's tasks, with their data."""

import difflib
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from megatron_ext.common.errors import InputError
from megatron_ext.config.run_flags import Evaluation
from megatron_ext.tasks.errors import blaming
from megatron_ext.tasks.files import OwnFiles, name_of

_LIKELIHOODS = ("loglikelihood", "loglikelihood_rolling", "multiple_choice")
# The harness's own default.
_FEWSHOT_SEED = 1234


def _require_likelihoods(name: str, output_type: Any) -> None:
    if output_type not in _LIKELIHOODS:
        raise InputError(
            f"--eval-tasks {name}: its output_type is {output_type}, and the trainer only scores text that it is "
            "given; run `megatron-ext export-hf`, and then `lm_eval --model hf`"
        )


def load(flags: Evaluation) -> tuple[dict[str, dict[str, Any]], list[Path]]:
    """The `tasks` and `groups` by name, as the harness's `evaluate` takes them; and the files that define nothing."""
    own = OwnFiles(flags.eval_tasks)
    # Listing the harness's own tasks takes seconds.
    manager = TaskManager(include_defaults=bool(own.names or own.foreign))
    own.register(manager)
    contents = {str(path): content for path, content in own.contents.items()}
    for name in own.names:
        if name not in manager.task_index:
            close = difflib.get_close_matches(name, manager.all_tasks, n=3)
            hint = f"did you mean {' or '.join(close)}?" if close else "`lm_eval ls tasks` lists them"
            raise InputError(f"--eval-tasks {name} is neither a task's name nor a YAML file; {hint}")
        contents[name] = manager.task_index[name].cfg or {}
    for name, content in contents.items():  # before anything is downloaded
        if "task" in content and not {"group", "class"} & content.keys():
            _require_likelihoods(name, content.get("output_type", "generate_until"))
    loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
    for name, word in (own.roots() | {name: name for name in own.names}).items():
        _add(loaded, name, str(word), manager)
    for path in own.given:
        if not any(name_of(own.contents[path]) in found for found in loaded.values()):
            raise InputError(f"--eval-tasks {path} is in a group that is a member of itself; mend its list")
    for name, task in loaded["tasks"].items():
        _require_likelihoods(name, task.get_config("output_type"))
        examples = task.get_config("num_fewshot")
        # As in the harness, a task that asks for no examples gets none.
        keeps_own = examples == 0 or flags.eval_tasks_fewshot is None
        task.set_config("num_fewshot", (examples or 0) if keeps_own else flags.eval_tasks_fewshot)
        task.set_fewshot_seed(_FEWSHOT_SEED)
    return loaded, own.unused


def _add(loaded: dict[str, dict[str, Any]], name: str, word: str, manager: TaskManager) -> None:
    """A task that two groups share is scored once."""
    with blaming(word):
        more = manager.load([name])
    for shared in more["tasks"].keys() & loaded["tasks"].keys():
        if more["tasks"][shared].dump_config() != loaded["tasks"][shared].dump_config():
            raise InputError(
                f"--eval-tasks {word} has the task {shared} with other settings than an earlier one; leave one out"
            )
    for kind, found in loaded.items():
        found |= more[kind]
