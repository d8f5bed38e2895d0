"""Print the text of the batches whose updates were skipped."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from megatron_ext.checkpoint.start import open_start
from megatron_ext.common.arguments import Parser, local_or_remote, local_path, positive
from megatron_ext.common.errors import InputError
from megatron_ext.common.text import printable
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile
from megatron_ext.metrics import records
from megatron_ext.tokenizer import Tokenizer, load_tokenizer
from megatron_ext.tokenizer.display import Display

_display = cache(Display)
_tokenizer = cache(load_tokenizer)


def _texts(part: dict, tokenizer: Tokenizer | None) -> Iterator[str]:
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
        samples = [file.read(spans) for spans in part.get("spans") or source.windows(numbers, part["seed"])]
    else:
        samples = list(source.mock(numbers, part["seed"]).tokens)
    for number, ids in zip(numbers, (sample.tolist() for sample in samples), strict=True):
        shown = _display(tokenizer)(ids) if tokenizer else " ".join(map(str, ids))
        yield f"--- {source.name}, sample {number}\n{shown}"


def _skips(path: Path) -> list[tuple[records.Record, str]]:
    """Each with what tells it from another skip of the same iteration. Those that led to a rollback are of most use."""
    events = [record | {"run_id": run} for run, record in records.with_runs(records.read(path)) if "event" in record]
    has_several = len({event["run_id"] for event in events}) > 1
    return [
        (event, f" of run {event['run_id']}" * has_several + " (undone by a later rollback or restart)" * gone)
        for event, gone in zip(events, records.abandoned(events), strict=True)
        if event["event"] == "skip"
    ]


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext samples", __doc__)
    parser.add_argument("metrics", type=local_path, metavar="METRICS.jsonl", help="the run's --metrics-file")
    parser.add_argument("--iteration", type=positive, metavar="N", help="only this one [all that were skipped]")
    parser.add_argument(
        "--load", type=local_or_remote, metavar="DIR", help="a checkpoint with the tokenizer [the token file's]"
    )
    options = parser.parse_args(argv)
    tokenizer = None
    if options.load and (start := open_start("--load", options.load)).manifest and start.path:
        tokenizer = load_tokenizer(start.manifest.tokenizer_flags(start.path))
    skips = _skips(options.metrics)
    chosen = [(event, remark) for event, remark in skips if options.iteration in (None, event["iteration"])]
    if options.iteration and not chosen:
        known = sorted({event["iteration"] for event, _ in skips})
        raise InputError(f"--iteration {options.iteration} was not skipped; these were: {known or 'none'}")
    for event, remark in chosen:
        print(printable(f"=== iteration {event['iteration']}{remark}: {event['reason']}"))
        for part in event["samples"]:
            print(printable("\n".join(_texts(part, tokenizer))))
    if not chosen:
        print("no update was skipped")
