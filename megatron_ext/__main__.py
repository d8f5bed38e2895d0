"""`megatron-ext VERB ...`"""

import difflib
import importlib
import sys
from collections.abc import Sequence

from megatron_ext import __version__
from megatron_ext.common.errors import InputError, exit_status
from megatron_ext.common.text import table

VERBS = {
    "train": "Train a model; the same as pretrain_gpt.py",
    "ray": "Train on a Ray cluster, and follow its nodes as they come and go",
    "check": "Would this job start, and fit?",
    "plan": "List a model's layouts on some GPUs, best first",
    "verify": "Does this layout equal one process?",
    "inspect": "Show and check a folder of checkpoints",
    "average": "Average the weights of several checkpoints",
    "import-hf": "Turn a Hugging Face model into a checkpoint",
    "export-hf": "Turn a checkpoint into a Hugging Face model",
    "plot": "Plot one or more runs' metrics files",
    "explain": "Replay a run to a spike, and name the documents that caused it",
    "samples": "Print the text of an iteration's batch",
}


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def _dispatch(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(__version__)
        return 0
    if not argv or argv[0] in ("-h", "--help"):
        print(f"usage: megatron-ext VERB ...   (each verb has --help)\n\n{table([*VERBS.items()])}")
        return 0 if argv else InputError.status
    if argv[0] not in VERBS:
        close = difflib.get_close_matches(argv[0], VERBS, n=1)
        raise InputError(
            f"unknown verb {argv[0]!r}; " + (f"did you mean {close[0]}?" if close else f"use {', '.join(VERBS)}")
        )
    return importlib.import_module(f"megatron_ext.commands.{argv[0].replace('-', '_')}").main(argv[1:])


if __name__ == "__main__":
    sys.exit(main())
