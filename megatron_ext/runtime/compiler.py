"""What torch.compile needs of a machine. Lacking it, a job would die in its first step. No torch import."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from megatron_ext.architecture import architecture_of
from megatron_ext.config.schema import Config
from megatron_ext.validation.kernels import can_mask_documents, sparse_mask_flag


def compiler_problems(config: Config, on_gpu: bool) -> Iterator[str]:
    """On a GPU, Triton builds its launchers with a C compiler. On a CPU, the kernels themselves are C++."""
    if on_gpu and (flag := sparse_mask_flag(config)):
        user, way_out = f"on a GPU, {flag}", ""
    elif on_gpu and config.optimizer.qk_clip:
        user, way_out = "on a GPU, --qk-clip", ""
    elif on_gpu and architecture_of(config).recurrent_parts:
        user, way_out = "on a GPU, a recurrent layer", ""
    elif on_gpu and config.evaluation.eval_tasks and can_mask_documents(config, on_gpu):
        user, way_out = "on a GPU, --eval-tasks", ""
    elif config.kernels.compiles(on_gpu):
        user, way_out = "torch.compile", ", or give --no-compile"
    else:
        return
    variable, usual = ("CC", ["gcc", "clang"]) if on_gpu else ("CXX", ["g++"])
    if chosen := os.environ.get(variable):
        if not shutil.which(chosen):
            yield f"{user} needs a compiler, and {variable} names {chosen}, which is not found; correct it{way_out}"
    elif not any(map(shutil.which, usual)):
        yield f"{user} needs {usual[0]}, which is not on PATH; install it, or name another in {variable}{way_out}"
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        yield f"{user} needs {header}; install Python's headers (python3-dev or python3-devel){way_out}"
