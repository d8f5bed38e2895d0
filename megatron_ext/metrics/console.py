"""What a person sees: a progress bar on a terminal, or one plain line for each interval in a log file."""

import math
import sys
from collections.abc import Callable
from datetime import datetime

from tqdm import tqdm

from megatron_ext.common.text import duration, printable, ranges, table
from megatron_ext.config.run_flags import Logging
from megatron_ext.metrics.records import FIELDS, Record, goes_on_from

_MOST_LISTED = 10
_EVENTS: dict[str, Callable[[Record], str]] = {
    "skip": lambda event: f"update skipped: {event['reason']}",
    "rollback": lambda event: f"rolled back to iteration {event['to_iteration']}, past the batches since then",
    "slow_rank": lambda event: f"warning: slow rank {ranges(event['ranks'])} on {event['host']}: {event['cause']}",
    "router_collapse": lambda event: (
        f"warning: a router is collapsing: {event['cause']}; raise --moe-aux-loss-coeff or the bias's update rate"
    ),
}


class Console:
    def __init__(self, settings: Logging, lists_all_sources: bool) -> None:
        self._settings, self._lists_all_sources = settings, lists_all_sources
        self._bar: tqdm | None = None
        self._last_iteration = 0
        self._interval: list[Record] = []

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.write(printable(text), file=sys.stdout)
        else:
            print(printable(text), flush=True)

    def write(self, record: Record) -> None:
        if record.get("event") == "start":
            self._start(record["iteration"] - 1, record["last_iteration"])
        elif message := _EVENTS.get(record.get("event", "")):
            self.say(f"iteration {record['iteration']}: {message(record)}")
            self._interval = [one for one in self._interval if one["iteration"] <= goes_on_from(record)]
        elif "loss" in record:
            self._advance(record)
        for field, name in (("valid_loss", "validation"), ("test_loss", "test")):
            if field in record:
                loss, perplexity = record[field], math.exp(min(record[field], 100))
                self.say(f"iteration {record['iteration']}: {name} loss {loss:.4f}, perplexity {perplexity:.5g}")
                if len(by_source := record.get(f"{field}_by_source", {})) > 1:
                    self._list(by_source, None if self._lists_all_sources else _MOST_LISTED)
        if "task_scores" in record:
            self.say(f"iteration {record['iteration']}: task scores")
            self._list(record["task_scores"], None, record["task_stderr"])

    def _list(self, values: dict[str, float], most: int | None, errors: dict[str, float] | None = None) -> None:
        margins = {name: f" ± {error:.2g}" for name, error in (errors or {}).items()}
        rows = [(name, f"{value:.5g}{margins.get(name, '')}") for name, value in values.items()]
        if most and len(rows) > most:
            rows[most:] = [(f"and {len(rows) - most:,} more", "")]
        self.say(table(rows))

    def close(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None

    def _start(self, done: int, last: int) -> None:
        self._last_iteration = last
        if sys.stdout.isatty() and done < last:
            layout = "{percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
            self._bar = tqdm(initial=done, total=last, file=sys.stdout, bar_format=layout, dynamic_ncols=True)

    def _advance(self, record: Record) -> None:
        iteration = record["iteration"]
        if self._bar:
            status = f"loss {record['loss']:.4f}, {record['tokens_per_s']:,.0f} tokens/s"
            self._bar.set_postfix_str(status + self._extras([record], ", "), refresh=False)
            self._bar.update(iteration - self._bar.n)
            return
        self._interval.append(record)
        if iteration % self._settings.log_interval and iteration != self._last_iteration:
            return
        records, self._interval = self._interval, []
        left = _mean(records, "step_time_s") * (self._last_iteration - iteration)
        self.say(
            f"{datetime.now():%Y-%m-%d %H:%M:%S} | iteration {iteration}/{self._last_iteration} | "
            f"loss {_mean(records, 'loss'):.4f} | grad norm {_mean(records, 'grad_norm'):.3f} | "
            f"lr {record['lr']:.2e} | {_mean(records, 'tokens_per_s'):,.0f} tokens/s"
            f"{self._extras(records, ' | ')} | {duration(left)} left"
        )

    def _extras(self, records: list[Record], separator: str) -> str:
        last = records[-1]
        parts = [f"{term.replace('_', ' ')} {_mean(records, term):.4g}" for term in last if term not in FIELDS]
        if self._settings.log_throughput:
            parts.append(f"{_mean(records, 'tflops_per_rank'):.3g} TFLOP/s/rank")
        if "mfu" in last:
            parts.append(f"MFU {_mean(records, 'mfu'):.1%}")
        if "params_norm" in last:
            parts.append(f"weight norm {last['params_norm']:.3f}")
        if last["skipped_total"]:
            parts.append(f"{last['skipped_total']} skipped")
        return "".join(separator + part for part in parts)


def _mean(records: list[Record], field: str) -> float:
    values = [record[field] for record in records if math.isfinite(record[field])]
    return sum(values) / len(values) if values else math.nan
