"""Print the text of an iteration's batch, or of all those whose updates were skipped."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from megatron_ext.checkpoint.start import open_start
from megatron_ext.common.arguments import Parser, local_or_remote, positive, run_path
from megatron_ext.common.errors import InputError
from megatron_ext.common.text import printable
from megatron_ext.data import contents
from megatron_ext.data.blocks import Span
from megatron_ext.data.sampler import Sampler
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile
from megatron_ext.job import replays
from megatron_ext.job.history import History, histories
from megatron_ext.metrics import records
from megatron_ext.tokenizer import Tokenizer, load_tokenizer
from megatron_ext.tokenizer.display import Display

_display = cache(Display)
_tokenizer = cache(load_tokenizer)


def _origins(file: TokenFile, spans: Sequence[Span], excluded: Sequence[Sequence[int]]) -> str:
    documents = dict.fromkeys(piece.document for piece in contents.pieces(file, spans))
    firsts = {first for first, _ in excluded}
    return ", ".join(
        "{}:{}".format(*contents.origin(file, one)) + " (excluded)" * (file.document_span(one)[0] in firsts)
        for one in documents
    )


def _texts(part: dict, tokenizer: Tokenizer | None) -> Iterator[str]:
    """`part` is what `Sampler.describe` says of one source."""
    file = TokenFile(part["path"]) if part["path"] else None
    if file and not part["identity"].startswith(file.fingerprint()):
        raise InputError(f"{file.prefix} has changed since the run read it; put the old file back to see its samples")
    if not tokenizer and file and file.info:
        try:
            tokenizer = _tokenizer(file.info.flags())
        except InputError:
            tokenizer = None
        if not tokenizer or tokenizer.fingerprint != file.info.tokenizer_fingerprint:
            raise InputError(
                f"the tokenizer that made {file.prefix} has moved or changed; give the run's --save as --load"
            )
    fields = (part["first_token"], part["tokens"], 1, part["seq_length"], part["vocab"], part["eod"])
    source = Source(part["identity"], file, *fields)
    numbers = np.arange(part["samples"]) + part["first_sample"]
    if file:  # an earlier release recorded no spans
        spans = part.get("spans") or source.windows(numbers, part["seed"])
        samples = [(file.read(one), f", from {_origins(file, one, part.get('excluded', ()))}") for one in spans]
    else:
        samples = [(tokens, "") for tokens in source.mock(numbers, part["seed"]).tokens]
    for number, (tokens, origins) in zip(numbers, samples, strict=True):
        shown = _display(tokenizer)(tokens.tolist()) if tokenizer else " ".join(map(str, tokens.tolist()))
        yield f"--- {source.name}, sample {number}{origins}\n{shown}"


def _skipped(history: History, iteration: int | None) -> Iterator[tuple[int, str, list[dict]]]:
    """Each with what tells it from another skip of the same iteration. Those that led to a rollback are of most use."""
    events = [record for record in history.records if "event" in record]
    for event, gone in zip(events, records.abandoned(events), strict=True):
        if event["event"] == "skip" and iteration in (None, event["iteration"]):
            yield (
                event["iteration"],
                " (undone by a later rollback or restart)" * gone + f": {event['reason']}",
                event["samples"],
            )


def _drawn_again(history: History, iteration: int, place: int | None, tokenizer: Tokenizer | None) -> list[dict]:
    leg = history.past(iteration, place).to_read()
    config = replays.config_of(leg)
    if iteration > (last := config.end(leg.first).iteration):
        raise InputError(f"--iteration {iteration}: the run's flags reach to iteration {last:,}; give an earlier one")
    sources = replays.sources_of(leg, config, tokenizer or replays.tokenizer_of(leg, None))
    sampler = Sampler(sources, leg.position)
    *before, size = config.sizes(leg.first, iteration)
    sampler.pass_over(sum(before))
    return list(sampler.describe(sampler.draw(size)))


def _batches(history: History, iteration: int | None, tokenizer: Tokenizer | None) -> list[tuple[int, str, list[dict]]]:
    found = list(_skipped(history, iteration))
    if not iteration:
        return found
    counting, undone = history.attempts(iteration)
    place = undone if counting is None else counting
    is_skipped = place is not None and (history.records[place].get("skipped") or "event" in history.records[place])
    if not is_skipped:
        remark = " (undone by a later rollback or restart)" * (place != counting)
        found.append((iteration, remark, _drawn_again(history, iteration, place, tokenizer)))
    return found


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext samples", __doc__)
    parser.add_argument("run", type=run_path, metavar="RUN", help="its --metrics-file, or its --save folder")
    parser.add_argument("--iteration", type=positive, metavar="N", help="skipped or not [all that were skipped]")
    parser.add_argument(
        "--load", type=local_or_remote, metavar="DIR", help="a checkpoint with the tokenizer [the run's own]"
    )
    options = parser.parse_args(argv)
    given = None
    if options.load and (start := open_start("--load", options.load)).manifest and start.path:
        given = load_tokenizer(start.manifest.tokenizer_flags(start.path))
    runs, is_empty = histories(options.run, None), True
    if len(runs) > 1 and options.iteration:
        runs = [one for one in runs if one.attempts(options.iteration) != (None, None)] or runs[-1:]
    if not (options.iteration or any(history.records for history in runs) or Path(options.run).is_file()):
        raise InputError(f"no metrics file tells which updates the run in {options.run} skipped; give --iteration")
    for history in runs:
        newest = history.newest()
        tokenizer = given or (_tokenizer(newest[1].tokenizer_flags(newest[0])) if newest else None)
        for iteration, remark, parts in _batches(history, options.iteration, tokenizer):
            print(printable(f"=== iteration {iteration}{f' of run {history.run_id}' * (len(runs) > 1)}{remark}"))
            for part in parts:
                print(printable("\n".join(_texts(part, tokenizer))))
            is_empty = False
    if is_empty:
        print("no update was skipped")
