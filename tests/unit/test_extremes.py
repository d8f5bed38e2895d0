"""No value of a flag, and no size of an input, gives a traceback or a cost without bound."""

import io
import json
import random
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext import __main__ as program
from megatron_ext.config.flag import spell
from megatron_ext.config.schema import FLAGS, Batch
from megatron_ext.job.sources import changes
from megatron_ext.metrics.curves import Curves, thinned
from tests.harness import GPT, LLAMA, argv_of, command, data_command, layout, refusal, train

NUMBERS = (
    "0 1 2 3 -1 0.5 1e-30 1e-320 0.9999999999999999 255 9999 65535 1048575 16777215 1e9 1e12 9e18 1e19 2.9e38 1e308"
)
ODD = ["", "x", "nan", "1e999999999", "9" * 5000, "\x1b[2J", "\udcff", "/dev/zero", "/", "./" + "a" * 5000]

_ASKS_FOR = {"compile": "torch.compile", "vocab_file": "--merge-file", "merge_file": "--vocab-file"}
_ASKS_FOR |= {"nproc": "by DP "}


def extreme_words(flag, chance):
    if chance.random() < 0.15:
        # A tokenizer's name would be looked up on the Hub.
        return [chance.choice([word for word in ODD if flag.name != "tokenizer_model" or word.startswith(("/", "."))])]
    if flag.kind is bool or flag.choices:
        return [str(chance.choice(flag.choices or (True, True, False)))]
    if flag.name == "tokenizer_model":
        return ["/dev/zero"]
    return chance.choices(NUMBERS.split(), k=3 if flag.many else 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_check_accepts_any_flags_or_names_one_that_is_wrong(seed, tmp_path, monkeypatch):
    """Each flag comes first once. A cost without bound would meet the test's timeout."""
    monkeypatch.chdir(tmp_path)
    chance, statuses = random.Random(seed), []
    for first in FLAGS.values():
        base = chance.choice([GPT, LLAMA, LLAMA | layout(tp=2, pp=2, dp=2), GPT | {"auto_parallel": True, "nproc": 4}])
        argv = ["check", *argv_of(base | {"save": "c"}), *chance.choice([[], ["--gpu", "h100", "--no-compile"]])]
        changed = [first, *chance.sample(list(FLAGS.values()), chance.randrange(3))]
        for flag in changed:
            argv += [spell(flag.name), *extreme_words(flag, chance)]
        with redirect_stdout(output := io.StringIO()), redirect_stderr(errors := io.StringIO()):
            statuses.append(program.main(argv))
        said = output.getvalue() + errors.getvalue()
        if statuses[-1] == 0:
            assert said.endswith("ok: nothing found that would stop this job\n"), (argv, said)
        else:
            assert (statuses[-1], said[:7], output.getvalue()) == (2, "error: ", ""), (argv, said)
            # The message may name what the flag asks for, or the file, in place of the flag itself.
            named = [spell(flag.name) for flag in changed] + [_ASKS_FOR.get(flag.name) for flag in changed]
            named += [word[-20:] for word in argv if len(word) > 255]
            named += ["does not fit", "needs room for"]  # any size can cause those
            assert any(name and name in said for name in named), (argv[-9:], said)
        assert "\x1b" not in said, argv
    assert min(statuses.count(0), statuses.count(2)) > len(statuses) / 10


def two_iterations(**flags):
    run = train(LLAMA | flags | {"train_iters": 2})
    assert "Traceback" not in run.output
    return run.values("loss"), [event["iteration"] for event in run.events("skip")]


def test_a_rate_next_to_zero_leaves_the_weights_as_they_are():
    flags = {"clip_grad": 1e-320, "adam_eps": 2.9e38, "weight_decay": 2.9e38, "lr": 1e-320}
    assert two_iterations(**flags) == two_iterations(lr=0)


def test_weights_that_overflow_give_skipped_updates():
    assert two_iterations(lr=2.9e38, init_method_std=2.9e38, norm_epsilon=2.9e38) == ([None, None], [1, 2])


def test_a_loss_scale_that_overflows_gives_skipped_updates():
    flags = {"fp16": True, "seed": 9 * 10**18}
    losses, skipped = two_iterations(**flags, loss_scale=2.9e38, ddp_bucket_size=9 * 10**18)
    assert (losses, skipped) == (two_iterations(**flags, loss_scale=1, lr=0)[0], [1, 2])


def test_a_warm_up_without_end_and_a_loss_scale_that_underflows_leave_the_weights_as_they_are():
    flags = {"loss_scale": 1e-30, "lr_warmup_iters": 9 * 10**18, "max_position_embeddings": 9 * 10**18}
    assert two_iterations(fp16=True, **flags) == two_iterations(fp16=True, loss_scale=1, lr=0)


def test_long_runs_and_evaluations():
    ramp = {"train_iters": 10**12, "rampup_batch_size": (3, 3, 10**12)}
    assert "iterations 1 to 1,000,000,000,000" in command("check", *argv_of(GPT | ramp))
    assert "--eval-iters 1e12 is too large" in refusal(GPT, "--eval-iters", "1e12")


@given(*[st.integers(1, 5)] * 2, st.integers(0, 9), st.integers(0, 300), st.integers(1, 400), st.booleans())
def test_the_end_of_a_ramp_is_where_its_iterations_lead(start, step, stages, samples, length, by_samples):
    batch = Batch(1, start + stages * step, (start, step, samples), *((0, length) if by_samples else (length, 0)))
    iteration = consumed = 0
    while consumed + batch.size_at(consumed) <= length if by_samples else iteration < length:
        iteration, consumed = iteration + 1, consumed + batch.size_at(consumed)
    assert batch.end() == (iteration, consumed)


def test_a_resume_looks_at_each_of_many_sources_once():
    hashed = []

    class Identity(str):
        def __hash__(self):
            hashed.append(self)
            return super().__hash__()

    class Counted(dict):
        def __or__(self, other):
            hashed.extend(self)
            return dict(self) | other

    sources = [SimpleNamespace(identity=Identity(number), cursor_name="", name=str(number)) for number in range(1000)]
    position = {"taken": Counted.fromkeys(map(str, range(999)), 1), "weights": {}}
    start = SimpleNamespace(progress={"position": position})
    assert [note.text.rsplit(" ", 1)[1] for note in changes(start, {"train": sources})] == ["999"]
    assert len(hashed) < 5000


def test_a_plot_keeps_numbers_and_not_records_and_loses_no_spike(tmp_path):
    count, path = 30_000, tmp_path / "\x1b[2J.jsonl"
    lines = ({"iteration": i, "loss": 99 if i == 12_345 else 2, "lr": 1e-3, "batch_size": 8} for i in range(count))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    tracemalloc.start()
    curves = Curves(path, ["loss", "lr"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 * count
    iterations, losses = thinned(*curves.curve("loss"))
    assert (len(iterations) <= 4000, iterations[losses.argmax()]) == (True, 12_345)
    assert "\x1b" not in command("plot", path, "--output", tmp_path / "\x1b[2J.svg")
    assert "\x1b" not in (tmp_path / "\x1b[2J.svg").read_text()


def test_a_file_without_end_is_refused_wherever_a_small_one_belongs(tmp_path):
    for flag in ("--config", "--data-args-path"):
        assert f"{flag} /dev/zero is over" in refusal(GPT | {"mock_data": None}, flag, "/dev/zero")
    assert "not a metrics record" in command("plot", "/dev/zero", "--output", tmp_path / "p.png", status=2)
    options = ["--vocab-size", 9, "--output-prefix", tmp_path / "p"]
    assert "/dev/zero:1: not text" in data_command("preprocess", "--input", "/dev/zero", *options, status=2)
