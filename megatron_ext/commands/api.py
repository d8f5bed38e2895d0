"""`megatron_ext.train`: the trainer as a Python function."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from megatron_ext.common.errors import InputError, RunError
from megatron_ext.config.parse import parse, to_argv
from megatron_ext.metrics import records
from megatron_ext.runtime.launcher import die_with_parent


def train(**flags: Any) -> list[records.Record]:
    """Run a job to its end, or to a stop that its flags ask for, and return the records that it wrote.

    Of the iterations that a rollback undid, only the events are returned.

    The keywords are the command line's flags, with underscores. Raises `InputError` if the flags or inputs are wrong,
    and `RunError` if the run fails. The job has its own processes, so the caller's torch and signals are untouched.
    """
    argv = to_argv(flags)
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(parse(argv).values.get("metrics_file") or Path(scratch, "metrics.jsonl"))
        earlier = sum(1 for _ in records.read(metrics)) if metrics.is_file() else 0
        status, errors = _run([*argv, "--metrics-file", str(metrics)])
        message = errors[errors.rfind("\nerror: ") + 1 :].removeprefix("error: ").strip()
        if status == InputError.status:
            raise InputError(*(message.split("\n  - ")[1:] if re.match(r"\d+ problems\n", message) else [message]))
        if status:
            raise RunError(message or f"the job ended with status {status}")
        own = list(records.read(metrics))[earlier:] if metrics.is_file() else []
        return [one for one, gone in zip(own, records.abandoned(own), strict=True) if "event" in one or not gone]


def _run(argv: list[str]) -> tuple[int, str]:
    """The exit status, and what went to standard error, which is passed on too."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
    command, errors = [sys.executable, "-m", "megatron_ext", "train", *argv], []
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, preexec_fn=die_with_parent) as job:
        assert job.stderr
        try:
            for line in job.stderr:
                errors.append(line)
                print(line, end="", file=sys.stderr)
        except KeyboardInterrupt:
            job.terminate()  # it saves first
            job.communicate()
            raise
    return job.returncode, "".join(errors)
