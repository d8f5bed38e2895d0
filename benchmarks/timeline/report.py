"""Models a contender's step, and prints where its time goes."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.timeline.comparisons import Entry, ours
from benchmarks.timeline.rates import CARDS, GPUS_PER_NODE
from benchmarks.timeline.record import STEPS, record
from benchmarks.timeline.replay import IDLE
from benchmarks.timeline.steps import Step, Timeline
from megatron_ext.common import text
from megatron_ext.common.errors import InputError
from megatron_ext.config.parse import to_argv
from megatron_ext.config.schema import Config
from megatron_ext.job import prepare
from megatron_ext.planner import hardware, timing
from megatron_ext.planner.stages import stages_of
from megatron_ext.runtime.ranks import Ranks
from tests.harness import write_tokens

_RANDOM_TOKENS = {"mock_data": True, "tokenizer_type": "NullTokenizer", "tokenizer_model": "", "eval_iters": 0}


@dataclass
class Result:
    config: Config
    # Of the busiest stage, with the host's time and with a host that takes none.
    step: Step
    without_host: Step
    peak_bytes: int
    planned_seconds: float | None

    def speed(self, seconds: float) -> float:
        """Tokens in a second, for each GPU."""
        return self.config.batch.global_batch_size * self.config.model.seq_length / self.config.world_size / seconds


def model(entry: Entry, more: Sequence[str] = (), is_whole: bool = False) -> Result:
    """`more` are flags that override the entry's. Unless the step `is_whole`, a few microbatches stand for all."""
    argv = [*to_argv(({} if "--data-path" in more else _RANDOM_TOKENS) | entry.flags), *more]
    config = prepare(argv, entry.gpus).config
    if not (config.data.mock_data and config.data.reset_attention_mask):
        return _model(entry, argv, config, is_whole)
    with tempfile.TemporaryDirectory() as folder:
        argv += ["--no-mock-data", "--data-path", _documents(Path(folder), config), "--split", "100,0,0"]
        return _model(entry, argv, prepare(argv, entry.gpus).config, is_whole)


def _documents(folder: Path, config: Config) -> str:
    """Of random lengths, as the planner takes them to be. Mock documents are far shorter."""
    lengths = np.random.default_rng(0).geometric(1 / config.data.mean_document_length, size=2000)
    end = config.vocab - 1
    return write_tokens(folder / "documents", [np.append(np.zeros(length - 1, int), end) for length in lengths])


def _model(entry: Entry, argv: list[str], config: Config, is_whole: bool) -> Result:
    if config.batch.end()[0] <= STEPS:
        raise InputError(f"the model of time takes {STEPS} steps of a longer run; raise --train-iters")
    stages = config.parallel.pp
    traced = config.microbatches if is_whole else min(config.microbatches, 4 * stages)
    batch = config.batch.global_batch_size // config.microbatches * traced
    argv += ["--global-batch-size", str(batch)]
    argv += ["--rampup-batch-size", str(batch), str(batch), "0"] * bool(config.batch.rampup_batch_size)
    firsts, node = range(0, entry.gpus, entry.gpus // stages), min(entry.gpus, GPUS_PER_NODE)
    recordings = [record(entry.build, argv, Ranks(n, entry.gpus, n % node, node, "srun"), entry.card) for n in firsts]
    timeline = Timeline(recordings, CARDS[entry.card], traced, config.microbatches)
    steps = (min(timeline.steps(with_host), key=lambda step: step.shares[IDLE]) for with_host in (True, False))
    planned = None
    if entry.build is ours:
        planned = timing.step_time(config, hardware.Machine(hardware.find(entry.card)), stages_of(config)).total
    return Result(config, next(steps), next(steps), max(one.peak_bytes for one in recordings), planned)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f}"


def _column(result: Result) -> dict[str, str]:
    step, planned = result.step, result.planned_seconds
    shares = {f"  {name}": f"{_milliseconds(time)} ({time / step.seconds:.0%})" for name, time in step.shares.items()}
    return {
        "modelled tokens/s/GPU": f"{result.speed(step.seconds):,.0f}",
        "  with a host that takes no time": f"{result.speed(result.without_host.seconds):,.0f}",
        "modelled step, ms": _milliseconds(step.seconds),
        **shares,
        "the planner's step, ms": f"{_milliseconds(planned)} ({planned / step.seconds - 1:+.0%})" if planned else "",
        "host time, ms": _milliseconds(step.host_seconds),
        "launches": f"{sum(total.launches for total in step.totals.values()):,.0f}",
        "host waits": f"{step.host_waits:,.0f}",
        "peak memory": text.size(result.peak_bytes),
    }


def table(title: str, results: dict[str, Result]) -> str:
    columns = [_column(result) for result in results.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return text.table([[title, *results], *(row for row in rows if any(row[1:]))], "")


def costliest(title: str, step: Step, count: int) -> str:
    """A transfer's time is what it takes alone, whether or not it is hidden."""
    rows = [["modelled ms", "launches", "TFLOP", "GB", "kind", title]]
    for (kind, name), total in sorted(step.totals.items(), key=lambda item: -item[1].seconds)[:count]:
        work = f"{total.launches:,.0f}", f"{total.flops / 1e12:,.1f}" * bool(total.flops), f"{total.bytes / 1e9:,.2f}"
        rows.append([_milliseconds(total.seconds), *work, kind.split()[-1], name[:110]])
    return text.table(rows, "")
