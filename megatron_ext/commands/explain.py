"""Why was this iteration's loss so high? Replays the run up to it, and ranks its documents. Writes nothing."""

import json
import math
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqdm import tqdm

from megatron_ext.commands import train
from megatron_ext.common import text
from megatron_ext.common.arguments import Parser, local_path, positive, run_path
from megatron_ext.common.errors import InputError, RunError, complain
from megatron_ext.common.notes import Note
from megatron_ext.config.layout import describe_layout
from megatron_ext.config.parse import parse
from megatron_ext.config.setting import Parsed
from megatron_ext.faults.stopping import Stopping
from megatron_ext.job import Job, replays
from megatron_ext.job.history import History, Past, histories
from megatron_ext.job.legs import Leg
from megatron_ext.metrics.reporter import Reporter
from megatron_ext.runtime import open_files
from megatron_ext.runtime.ranks import Ranks, from_environment
from megatron_ext.spikes.explanation import LOOK_BACK, Explanation

if TYPE_CHECKING:
    from torch.distributed import Store

    from megatron_ext.parallel.world import World


@dataclass(frozen=True)
class _Order:
    past: Past
    legs: list[Leg]
    jobs: list[Job]
    as_json: bool

    def run_rank(self, job: Job, ranks: Ranks, stopping: Stopping, store: "Store | None") -> int:
        from megatron_ext.training.process import run_rank

        return run_rank(job, ranks, stopping, store, self._work)

    def _work(self, job: Job, world: "World", _: Reporter, stopping: Stopping, heartbeat: Callable[[], None]) -> int:
        from megatron_ext.training.replay import Replay

        def say(words: str) -> None:
            if world.is_rank_zero:
                complain(text.printable(words))

        def advanced() -> None:
            bar.update()
            if stopping.was_signalled():
                raise RunError("interrupted")

        first, last = self.legs[0].first.iteration + 1, self.past.iteration
        origin, layout = job.start.path or "the seed", describe_layout(job.config)
        say(f"replaying iterations {first:,} to {last:,} from {origin}, on {layout}")
        for note in dict.fromkeys(job.notes):
            say(str(note))
        with tqdm(total=last - first, leave=False, disable=not (world.is_rank_zero and sys.stderr.isatty())) as bar:
            findings = Replay(self.past, world, heartbeat, say).run(self.jobs, self.legs, advanced)
        if world.is_rank_zero:
            explanation = Explanation(self.past, self.legs, self.jobs[-1], findings)
            lines = [json.dumps(explanation.as_json())] if self.as_json else explanation.lines()
            print(text.printable("\n".join(lines)), flush=True)
        return 0


def _past(history: History, options: Namespace, notes: list[Note]) -> Past:
    iteration, undone = options.iteration, options.undone
    counting, abandoned = history.attempts(iteration)
    if undone and abandoned is None:
        raise InputError(f"--undone: no rollback or restart has undone iteration {iteration:,}; leave it out")
    if abandoned is not None and counting is None:
        notes.append(Note("a rollback or a restart has since undone this iteration"))
    elif abandoned is not None and not undone:
        notes.append(Note("a rollback or a restart undid an earlier attempt at this iteration; --undone explains that"))
    return history.past(iteration, abandoned if undone or counting is None else counting, options.ckpt_step or math.inf)


def _order(run: str, options: Namespace, parsed: Parsed, ranks: Ranks) -> _Order:
    found = [one for one in histories(run, options.metrics_file) if one.records or one.folder]
    if len(found) != 1:
        raise InputError(f"{run} has the records of {text.plural(len(found), 'run')}; give one run's --save folder")
    past = _past(found[0], options, parsed.notes)
    past.require_that_it_has_run()
    start, legs = past.to_replay()
    jobs = replays.replay_jobs(start, legs, parsed, replays.tokenizer_of(legs[-1], found[0].newest()), ranks)
    return _Order(past.since(legs[0].first.iteration - LOOK_BACK), legs, jobs, options.json)


def main(argv: Sequence[str]) -> int:
    parser = Parser("megatron-ext explain", __doc__)
    parser.add_argument("--iteration", type=positive, required=True, metavar="N")
    parser.add_argument("--json", action="store_true", help="print all documents and layers, as JSON")
    parser.add_argument("--undone", action="store_true", help="the last attempt that a rollback or a restart undid")
    parser.add_argument(
        "--ckpt-step", type=positive, metavar="N", help="replay from this checkpoint, or an earlier one"
    )
    parser.add_argument("--metrics-file", type=local_path, metavar="F", help="the run's [as its checkpoints name it]")
    options, rest = parser.parse_with_flags(
        argv,
        "RUN is its --save folder or its metrics file. Give the flags of the layout to replay on, and the run's "
        "--plugin. By default it is one process.",
        "RUN --iteration N [FLAGS]",
    )
    if not rest or rest[0].startswith("--"):
        parser.error("give the run first: its --save folder, or its metrics file")
    try:
        run = run_path(rest[0])
    except ArgumentTypeError as error:
        parser.error(f"RUN {error}")
    ranks, order = from_environment(), None
    open_files.raise_limit()
    with train.told_once(ranks):
        order = _order(run, options, parse(rest[1:]), ranks)
    return train.start(order.jobs[0], ranks, Stopping(), None, order.run_rank) if order else InputError.status
