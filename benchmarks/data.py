"""`preprocess` beside the bare tokenizer; the loader, on a disk and from an object store; and the packing of chats."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import sentencepiece

from benchmarks import commands, shapes
from data_tools.writer import TokenWriter
from megatron_ext.common import text
from megatron_ext.config.parse import to_argv
from megatron_ext.data.loader import load
from megatron_ext.data.packing import Cursor, Packer
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.data.source import Source
from megatron_ext.data.token_file import TokenFile
from megatron_ext.job import prepare
from megatron_ext.metrics import records

CORES = len(os.sched_getaffinity(0))
ORDERS = ("samples", "blocks", "packed")


def watched(*argv: object) -> tuple[float, int]:
    """The seconds that a command takes, start-up included, and the most memory of all its processes together."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, argv)], stdout=subprocess.DEVNULL)
    while True:
        try:
            if process.wait(0.2):
                raise RuntimeError(f"{argv} failed")
            return time.perf_counter() - started, peak
        except psutil.TimeoutExpired:
            peak = max(peak, sum(_resident(p) for p in [process, *process.children()]))


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def preprocessing(folder: Path) -> None:
    lines, model = commands.python(Path(__file__).parent.parent / "examples/python_corpus.py"), folder / "tok.model"
    (folder / "once.jsonl").write_text(lines)
    commands.python(
        "-m",
        "data_tools",
        "train-tokenizer",
        "--input",
        folder / "once.jsonl",
        "--vocab-size",
        16_000,
        "--output",
        model,
    )
    texts = [json.loads(line)["text"] for line in lines.splitlines()]
    bare = sentencepiece.SentencePieceProcessor(str(model))
    rows: list[list[object]] = [["text", "preprocess", "bare tokenizer", "ratio of speeds", "peak memory"]]
    for megabytes in (20, 200):
        repeats = round(megabytes * 1e6 / len(lines))
        with open(folder / "text.jsonl", "w") as file:
            file.writelines([lines] * repeats)
        argv = ["--input", folder / "text.jsonl", "--tokenizer-model", model, "--output-prefix", folder / "p"]
        ours, peak = watched("-m", "data_tools", "preprocess", *argv, "--append-eod", "--workers", CORES)
        started = time.perf_counter()
        for _ in range(repeats):
            bare.encode(texts, num_threads=CORES)
        theirs = time.perf_counter() - started
        rows.append([f"{megabytes} MB", f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.2f}", text.size(peak)])
    print(text.table(rows, ""), flush=True)


def sparse_file(prefix: Path, documents: int, length: int) -> str:
    writer = TokenWriter(str(prefix), np.dtype("<u2"))
    for start in range(0, documents, 10**6):
        writer.add_lengths(np.full(min(10**6, documents - start), length))
    writer.finish(None, documents)
    os.truncate(f"{prefix}.bin", 2 * documents * length)
    return str(prefix)


def first_batch(blend: str, order: str) -> None:
    """Runs in a fresh process, on one core."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    flags = shapes.shape(1, 8, 1, 2048, 50_257, 256) | {"mock_data": False, "data_args_path": blend, "eval_iters": 1}
    job = prepare(to_argv(flags | ({"pack_documents": True} if order == "packed" else {"data_order": order})))
    batches = load(Sampler(job.datasets["train"], Position.first(job.config)), [256] * 101, job.config.data, 0, 1)
    next(batches)
    first, started = time.time() - psutil.Process().create_time(), time.perf_counter()
    speed = sum(rows.tokens.size for _, rows in batches if rows) / (time.perf_counter() - started)
    print(json.dumps([first, psutil.Process().memory_full_info().uss, speed]))


def loading(folder: Path) -> None:
    blends = {
        "100 million documents": [sparse_file(folder / "huge", 10**8, 500)],
        "1,000 sources": [f"{n + 1} {sparse_file(folder / f's{n}', 20_000, 500 + n)}" for n in range(1000)],
    }
    rows: list[list[object]] = [["", "order", "first batch", "private memory", "tokens/s on one core", "files written"]]
    for name, words in blends.items():
        (folder / "blend.txt").write_text("\n".join(words))
        before, argv = len(os.listdir(folder)), ("-m", "benchmarks.data", "--first-batch", folder / "blend.txt")
        rounds = [[json.loads(commands.python(*argv, order)) for order in ORDERS] for _ in range(3)]
        for order, (first, memory, speed) in zip(ORDERS, np.median(rounds, axis=0), strict=True):
            written = len(os.listdir(folder)) - before
            rows.append([name, order, f"{first:.1f} s", text.size(memory), text.count(speed), written])
    print(text.table(rows, ""), flush=True)


def from_a_store(folder: Path) -> None:
    """It needs root, and `make minio`."""
    from tests.object_store import BUCKET, ObjectStore

    store, random = ObjectStore(), np.random.default_rng(0)
    writer = TokenWriter(str(folder / "data/t"), np.dtype("<u2"))
    writer.add_tokens(random.integers(0, 256, 10**8, np.uint16))
    writer.add_lengths(np.full(10**5, 1000))
    writer.finish(None, 10**5)
    rows: list[list[object]] = [["tokens", "step", "wait at step 1", "longest wait after it", "requests"]]
    try:
        store.upload(folder / "data", f"{BUCKET}/data")
        store.delay(0.05)
        for path, more in product((folder / "data/t", f"{BUCKET}/data/t"), ({}, {"pack_documents": True})):
            (metrics := folder / "metrics.jsonl").unlink(missing_ok=True)
            flags = shapes.shape(2, 128, 2, 256, 256, 16) | {"mock_data": False, "data_path": path, "eval_iters": 0}
            flags |= {
                "train_iters": 300,
                "metrics_file": metrics,
                "object_storage_cache_path": tempfile.mkdtemp(dir=folder),
            }
            command = [*store.namespace.enter, sys.executable, "pretrain_gpt.py", *to_argv(flags | more)]
            environment = os.environ | store.environment | {"OMP_NUM_THREADS": "1"}
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            steps = [record for record in records.read(metrics) if "data_wait_s" in record]
            waits, step = [one["data_wait_s"] for one in steps], np.median([one["step_time_s"] for one in steps])
            times = (f"{1000 * seconds:.1f} ms" for seconds in (step, waits[0], max(waits[1:])))
            where = ("store" if isinstance(path, str) else "disk") + ", packed" * bool(more)
            rows.append([where, *times, len(store.take_requests())])
    finally:
        store.close()
    print(text.table(rows, ""), flush=True)


def packing(chats: str) -> None:
    """Over a whole epoch of a token file of chats."""
    file, rows = TokenFile(chats), list[list[object]]([["--seq-length", "samples", "padding", "chats left out"]])
    for length in (2048, 4096, 8192, 16_384):
        packer = Packer(Source("chats", file, 0, file.tokens, 1, length, 0, 0, sft=True), 1234, Cursor())
        while packer.take() and not packer.cursor.epoch:
            last = packer.cursor
        rows.append([length, last.samples, f"{1 - last.tokens / last.samples / (length + 1):.2%}", last.too_long])
    print(text.table(rows, ""))


def main() -> None:
    measures = {"preprocess": preprocessing, "loader": loading, "store": from_a_store}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=["preprocess", "loader"])
    parser.add_argument("--chats", metavar="P", help="measure only the packing of this token file of chats")
    parser.add_argument("--first-batch", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_batch:
        return first_batch(*options.first_batch)
    if options.chats:
        return packing(options.chats)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](Path(folder))


if __name__ == "__main__":
    main()
