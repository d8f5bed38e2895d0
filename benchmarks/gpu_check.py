"""`make gpu-check`: ten minutes on one real GPU. Speed comes first, then learning, then values against the CPU's.

Each step is a process of its own with a deadline, and its result goes into the report as soon as it is known.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from benchmarks import comparisons
from benchmarks.gpu_steps import Step, all_steps, device_name
from megatron_ext.runtime.ranks import host_cores

REPORT_VERSION = 1
# A step that would have less time than this is not started.
_LEAST_SECONDS = 1


class Check:
    def __init__(self, steps: dict[str, Step], report: Path, seconds: float, rehearse: bool) -> None:
        self._steps, self._report, self._rehearse = steps, report, rehearse
        self._end = time.monotonic() + seconds
        self._writing = threading.Lock()
        self._running: set[int] = set()
        self.statuses: dict[str, str] = {}

    def run(self) -> None:
        for alone, names in groupby(self._steps, lambda name: self._steps[name].alone):
            with ThreadPoolExecutor(1 if alone else max(1, host_cores() // 2)) as pool:
                try:
                    list(pool.map(self._take, names))
                except KeyboardInterrupt:
                    self._end = 0
                    for pid in list(self._running):
                        _kill_group(pid)

    def _take(self, name: str) -> None:
        step, started = self._steps[name], time.monotonic()
        allowed = min(step.deadline_seconds, self._end - started)
        if step.needs and not importlib.util.find_spec(step.needs):
            result = {"status": "skipped", "message": f"{step.needs} is not installed"}
        elif allowed < _LEAST_SECONDS:
            result = {"status": "not run", "message": "no time was left"}
        else:
            result = self._in_a_process(name, allowed)
        self._record({"step": name, "seconds": round(time.monotonic() - started, 1)} | result)

    def _in_a_process(self, name: str, seconds: float) -> dict[str, Any]:
        command = [sys.executable, "-m", "benchmarks.gpu_check", name, "--here"]
        command += ["--rehearse"] if self._rehearse else []
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, start_new_session=True, **pipes) as process:
            self._running.add(process.pid)
            try:
                output, errors = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                return {"status": "timed out", "message": f"it was stopped after {seconds:.0f} s"}
            finally:
                _kill_group(process.pid)
                self._running.remove(process.pid)
        if process.returncode:
            return {"status": "failed", "message": errors.strip()[-4000:] or f"exit status {process.returncode}"}
        return {"status": "ok"} | json.loads(output.splitlines()[-1])

    def _record(self, result: dict[str, Any]) -> None:
        figures = ", ".join(f"{name} {value:,.6g}" for name, value in result.get("figures", {}).items())
        with self._writing, open(self._report, "a") as file:
            self.statuses[result["step"]] = result["status"]
            file.write(json.dumps(result | {"torch": torch.__version__, "version": REPORT_VERSION}) + "\n")
            line = f"{result['status']:<9}  {result['step']} ({result['seconds']:.0f} s)"
            print(f"{line}: {figures or result['message']}", flush=True)


def _kill_group(pid: int) -> None:
    """A step's trainers and compilers with it, or they would hold the GPU through the next step."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _run_here(step: Step) -> None:
    try:
        figures = step.run()
    except RuntimeError as error:
        sys.exit(str(error))
    print(json.dumps({"figures": figures, "device": device_name()}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(all_steps(rehearse=False))} [all]")
    parser.add_argument("--report", type=Path, default="runs/gpu-check.jsonl", help="appended to [%(default)s]")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all steps together [%(default)s]")
    parser.add_argument("--comparisons", action="store_true", help="with no step named, only those that compare values")
    parser.add_argument("--rehearse", action="store_true", help="tiny, on a CPU: this tests only the script")
    parser.add_argument("--here", action="store_true", help="run one step in this process, with no deadline or report")
    options = parser.parse_args()
    steps = all_steps(options.rehearse)
    if options.comparisons:
        options.steps = options.steps or [name for name in steps if name in comparisons.OURS | comparisons.UNDER_TE]
    if unknown := [name for name in options.steps if name not in steps]:
        parser.error(f"no step {unknown[0]}; the steps are {', '.join(steps)}")
    if not options.rehearse and not torch.cuda.device_count():
        parser.error("torch finds no GPU here; run this on a machine that has one")
    if options.here:
        if len(options.steps) != 1:
            parser.error("--here takes one step")
        _run_here(steps[options.steps[0]])
        return 0
    options.report.parent.mkdir(parents=True, exist_ok=True)
    chosen = {name: steps[name] for name in options.steps or steps}
    check = Check(chosen, options.report, 60 * options.minutes, options.rehearse)
    check.run()
    left = [name for name in chosen if check.statuses.get(name) not in ("ok", "skipped")]
    print(f"{list(check.statuses.values()).count('ok')} of {len(chosen)} steps passed; see {options.report}")
    if left:
        print(f"To take the others again: make gpu-check ARGS='{' '.join(left)}'")
    return 1 if left else 0


if __name__ == "__main__":
    sys.exit(main())
