"""--profile: a PyTorch trace of some iterations on some ranks, and where their time went."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.profiler import DeviceType, ProfilerActivity, _ExperimentalConfig, profile

from megatron_ext.common import text
from megatron_ext.config.schema import Config
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.parallel.world import World
from megatron_ext.runtime import device as devices

# By the names of a CPU's operators and of a GPU's kernels. The first that matches counts.
_KINDS = {
    "communication": "nccl|c10d|record_param_comms",
    "attention": "attention|flash|fmha|sdpa|triton_tem",
    "matrix products": r"aten::(add|b)?mm|onednn_mm|_linear_pointwise|gemm|cutlass|nvjet|cublas",
    "optimizer": "adam|foreach|multi_tensor|vector_norm",
    "copies": "copy|memcpy|memset|fill_|zero_|aten::cat",
    "norms, activations and loss": "",
}
_WAITING = "idle: waiting for the host, for data or for other ranks"


def _kind(name: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE))


class Profiler:
    def __init__(self, config: Config, world: World, reporter: Reporter) -> None:
        self._settings, self._world, self._reporter = config.logging, world, reporter
        self._has_threads = config.overlaps_ep
        self._trace: Any = None
        self._iterations: list[int] = []
        self._seconds = 0.0

    @contextmanager
    def around(self, iteration: int) -> Iterator[None]:
        """As in Megatron-LM, the range starts after iteration `profile_step_start`."""
        settings = self._settings
        if not (settings.profile and settings.profile_step_start < iteration <= settings.profile_step_end):
            yield
            return
        if not self._iterations and self._world.rank in settings.profile_ranks:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
            on_gpu = devices.is_gpu(self._world.device)
            self._trace = profile(
                activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu],
                experimental_config=_ExperimentalConfig(profile_all_threads=True) if self._has_threads else None,  # type: ignore[call-arg]
            )
            self._trace.start()
        started = time.perf_counter()
        yield
        devices.synchronize(self._world.device)
        self._seconds += time.perf_counter() - started
        self._iterations.append(iteration)
        if iteration == settings.profile_step_end:
            self.finish()

    def finish(self) -> None:
        """A collective, once any iteration of the range has run."""
        if self._iterations:
            for report in filter(None, self._world.gather(self._report() if self._trace else None)):
                self._reporter.say(report)
            self._trace, self._iterations, self._seconds = None, [], 0.0

    def _report(self) -> str:
        self._trace.stop()
        iterations = text.ranges(self._iterations)
        path = Path(self._settings.profile_dir, f"rank{self._world.rank}-iterations{iterations}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._trace.export_chrome_trace(str(path))
        spent: Counter[str] = Counter()
        for event in self._trace.key_averages():
            if devices.is_gpu(self._world.device):
                is_kernel = event.device_type == DeviceType.CUDA and not event.is_user_annotation
                spent[_kind(event.key)] += event.self_device_time_total * is_kernel
            # gloo's own threads run beside the step, and our operators are wrappers that wait for them.
            elif not event.key.startswith(("gloo:", "megatron_ext::", "GeneratedBackwardFor_megatron_ext")):
                spent[_kind(event.key)] += event.self_cpu_time_total
        spent[_WAITING] = max(0, round(self._seconds * 1e6) - spent.total())
        steps = len(self._iterations)
        rows = [
            [kind, f"{micros / 1000 / steps:,.1f} ms", f"{micros / 1e6 / self._seconds:.0%}"]
            for kind, micros in spent.most_common()
        ]
        title = f"rank {self._world.rank}, iterations {iterations}: {1000 * self._seconds / steps:,.1f} ms a step"
        return f"{title}; trace in {path}\n{text.table(rows)}"
