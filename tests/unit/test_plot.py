import json

import numpy as np
import pytest

from megatron_ext.metrics.curves import Curves, smoothed
from megatron_ext.metrics.panels import PlottedRun, View
from tests.harness import command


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


def test_the_token_axis_and_the_range(metrics):
    run = PlottedRun(Curves(metrics, ["loss", "consumed_tokens"]), "", "")
    tokens, losses = View(by_tokens=True, first=500, last=900).shown(run, *run.curves.curve("loss"))
    assert (tokens.tolist(), losses.tolist()) == ([500, 700, 900], [5, 4, 3])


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
