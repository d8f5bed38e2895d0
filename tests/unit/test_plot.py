import json

import numpy as np
import pytest

from megatron_ext.common.errors import InputError
from megatron_ext.metrics.curves import Curves, smoothed
from megatron_ext.metrics.view import AXES, PlottedRun, View, estimates, scales
from tests.harness import ROOT, command
from tests.unit.written_runs import assert_nothing_covers_a_curve, drawn, start, steps, validation, write


@pytest.fixture
def metrics(tmp_path):
    """Its batch doubles after iteration 5."""
    records = [{"iteration": i, "loss": 10 - i, "consumed_tokens": 100 * (i + max(0, i - 5))} for i in range(1, 10)]
    sources = {f"s{number}": 1.0 for number in range(15)}
    records.append({"iteration": 7, "valid_loss": 3, "valid_loss_by_source": sources, "valid_data_by_source": {}})
    (path := tmp_path / "m.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_smoothing_is_a_running_mean():
    assert smoothed(np.array([3.0, 1, 8, 0]), 3).tolist() == [3, 2, 4, 3]


def on_axis(axis, *paths):
    curves = {path.stem: Curves(path, ["loss", *AXES[axis]]) for path in paths}
    return [PlottedRun(curves[name], name, "", scales(curves, axis)[name]) for name in curves]


def test_the_token_axis_and_the_range(metrics):
    (run,) = on_axis("tokens", metrics)
    tokens, losses = View("tokens", first=500, last=900).shown(run, *run.curves.curve("loss"))
    assert (tokens.tolist(), losses.tolist()) == ([500, 700, 900], [5, 4, 3])


def test_time_counts_only_the_steps_that_were_kept(tmp_path):
    crashed = [start(1, 9), *steps(1, 4)]
    rolled_back = [start(3, 9), *steps(3, 6, step_time_s=3), {"iteration": 6, "event": "rollback", "to_iteration": 4}]
    passed_over = {"iteration": 6, "event": "skip"}
    path = write(tmp_path / "m.jsonl", crashed, rolled_back, steps(5, 5), passed_over, steps(7, 8, step_time_s=10))
    (run,) = on_axis("time", path)
    assert run.places([1, 2, 3, 4, 5, 7, 8]).tolist() == [2, 4, 7, 10, 12, 22, 32]
    assert not [*estimates([run], "time")]


def test_a_branch_goes_on_from_its_parents_flops_or_says_that_it_estimates_them(tmp_path):
    parent = write(tmp_path / "parent.jsonl", start(1, 9), steps(1, 9))
    # Its batch is twice its parent's, and a token costs it more.
    own = [step | {"consumed_tokens": 200 * step["iteration"] - 400} for step in steps(5, 8, flops=6e15)]
    branch = write(tmp_path / "branch.jsonl", start(5, 8, run_id="b", parent={"run_id": "a", "iteration": 4}), own)
    beside, _ = on_axis("flops", branch, parent)
    assert beside.places([4, 5, 8]) == pytest.approx([4e15, 10e15, 28e15])
    assert not [*estimates([beside], "flops")]
    (alone,) = on_axis("flops", branch)
    assert alone.places([4, 8]) == pytest.approx([12e15, 36e15])
    assert "no record of 4 iterations" in next(estimates([alone], "flops"))


def test_the_flops_of_earlier_releases_follow_from_their_speed_and_layout(tmp_path, metrics):
    (run,) = on_axis("flops", ROOT / "tests/fixtures/v1/metrics.jsonl")
    assert run.places([2]) == pytest.approx(2 * run.places([1]))
    layout = "TP 2 (sequence parallel) × CP 2 × PP 3 (VPP 5) × DP 4, EP 2, ZeRO stage 1"
    old = [{"iteration": i, "loss": 1.0, "tflops_per_rank": 0.5, "step_time_s": 4.0} for i in (1, 2)]
    (run,) = on_axis("flops", write(tmp_path / "old.jsonl", {"iteration": 1, "event": "start", "layout": layout}, old))
    assert run.places([1, 2]) == pytest.approx([48 * 2e12, 96 * 2e12])
    with pytest.raises(InputError, match="m does not count its FLOPs; use --x-axis iteration"):
        on_axis("flops", metrics)


# The last ones are too short for their names.
PHASES = {"stable": 80, "$^{web}_$": 94, "decay": 96, "context-of-32k": 97, "context-of-64k": 98, "_chats": 100}


def recipe(path, seconds=2, data="d"):
    records, first = [], 1
    for phase, last in PHASES.items():
        own = [start(first, last), *steps(first, last, step_time_s=seconds), validation(last, 4 - last / 100, data)]
        records, first = records + [record | {"phase": phase} for record in own], last + 1
    return write(path, records)


def test_phases_are_marked_and_named_on_every_panel(tmp_path, monkeypatch):
    figure = drawn(monkeypatch, recipe(tmp_path / "m.jsonl"), "--x-axis", "time", "--panels", "loss")
    assert len(figure.axes) == 2
    for axes in figure.axes:
        (lines,) = axes.collections
        assert [segment[0, 0] for segment in lines.get_segments()] == [2 * last + 1 for last in PHASES.values()][:-1]
        names = sorted(axes.texts, key=lambda text: text.xy[0])
        assert [text.get_text().replace("\\$", "$") for text in names] == [*PHASES]
    assert "restart" not in [text.get_text().strip() for text in figure.legends[0].texts]
    assert figure.get_supxlabel() == "time in training steps (minutes)"
    assert_nothing_covers_a_curve(figure)


def test_a_rewind_forgets_the_phases_after_it(tmp_path):
    path = recipe(tmp_path / "m.jsonl")
    again = [record | {"phase": "$^{web}_$"} for record in (start(91, 99), *steps(91, 99))]
    curves = Curves(write(path, [json.loads(line) for line in path.read_text().splitlines()], again), ["loss"])
    assert (curves.phases, curves.restarts) == ({0: "stable", 80: "$^{web}_$"}, [90])


def test_no_legend_covers_a_curve_however_many_runs_there_are(tmp_path, monkeypatch):
    names = [f"_run-{number}" + "-with-$a^$-long-name" * (number % 6 == 0) * 4 for number in range(12)]
    paths = [recipe(tmp_path / f"{name}.jsonl", 1 + n, data=str(n % 2)) for n, name in enumerate(names)]
    figure = drawn(monkeypatch, *paths, "--x-axis", "time", "--panels", "loss", "norm")
    assert len([text for text in figure.legends[0].texts if "_run-" in text.get_text()]) == 12
    assert figure.axes[1].get_legend().get_title().get_text() == "not measured on the same data"
    assert_nothing_covers_a_curve(figure)


def test_panels_that_do_not_fit_are_told_of_and_can_be_chosen(metrics, tmp_path):
    options = [metrics, "--output", tmp_path / "p.svg"]
    assert "3 more sources" in command("plot", *options)
    command("plot", *options, "--panels", "s14", "--smooth", 10**30)
    assert (tmp_path / "p.svg").read_text().count("validation: s") == 1
    assert "holds no record" in command("plot", *options, "--range", 50, 60, status=2)
    assert "no title has that" in command("plot", *options, "--panels", "nothing", status=2)


def test_a_url_is_no_path(metrics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "--output: s3://lab/p.png is a URL" in command("plot", metrics, "--output", "s3://lab/p.png", status=2)
    assert "gs://lab/m.jsonl is a URL" in command("plot", "gs://lab/m.jsonl", "--output", "p.png", status=2)
    assert "s3://lab/m.jsonl is a URL" in command("samples", "s3://lab/m.jsonl", status=2)
    assert "--load: ftp://lab/c is a URL" in command("samples", metrics, "--load", "ftp://lab/c", status=2)
    assert list(tmp_path.iterdir()) == [metrics]
