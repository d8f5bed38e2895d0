"""`plot --against`."""

import re

import pytest

from megatron_ext.commands import plot
from megatron_ext.common.errors import InputError
from tests.harness import GPT, ROOT, train
from tests.unit.written_runs import assert_nothing_covers_a_curve, drawn, start, steps, validation, write


@pytest.fixture
def run(tmp_path):
    """Writes a run of 40 iterations that ends with this validation loss."""

    def finished(name, loss, data="d", more=(), **flags):
        flags |= {"metrics_file": name, "tensor_model_parallel_size": len(name), "save_interval": len(name)}
        end = [] if loss is None else [validation(40, loss, data)]
        return write(tmp_path / f"{name}.jsonl", start(1, 40, flags), steps(1, 40), end, [*more])

    return finished


@pytest.fixture
def table(capsys):
    """The cells of each row, and the notes."""

    def printed(*argv):
        plot.main([*map(str, argv)])
        lines = capsys.readouterr().out.splitlines()
        notes = [line for line in lines if line.startswith(("note:", "warning:"))]
        return [re.split(r"  +", line) for line in lines if line not in notes], "\n".join(notes)

    return printed


@pytest.fixture
def grid(run):
    losses = {(64, 1e-3): 3.5, (64, 1e-2): 3.3, (64, 1e-1): 3.4, (128, 1e-3): 3.1, (128, 1e-2): 3.2, (128, 1e-1): 3.6}
    return [
        run(f"w{width}-{lr}", loss, lr=lr, min_lr=lr / 10, hidden_size=width, ffn_hidden_size=4 * width)
        for (width, lr), loss in reversed(losses.items())
    ]


def test_a_grid_gets_a_line_for_each_other_flag_that_matters(grid, table):
    rows, notes = table(*grid, "--against", "lr")
    assert rows == [
        ["--hidden-size", "--lr", "final validation loss", "runs"],
        ["64", "0.001", "3.5000", "w64-0.001"],
        ["64", "0.01", "3.3000", "w64-0.01", "best of its line"],
        ["64", "0.1", "3.4000", "w64-0.1"],
        ["128", "0.001", "3.1000", "w128-0.001", "best"],
        ["128", "0.01", "3.2000", "w128-0.01"],
        ["128", "0.1", "3.6000", "w128-0.1"],
    ]
    assert "along with --hidden-size, the runs also differ in --ffn-hidden-size" in notes
    assert "along with --lr, the runs also differ in --min-lr" in notes
    assert "the best --lr, 0.001, is the smallest of its line" in notes


def test_it_reads_the_trainers_own_records(table, tmp_path):
    flags = GPT | {"num_layers": 1, "train_iters": 2, "eval_iters": 1}
    resumed = {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": tmp_path / "2.jsonl"}
    train(flags | resumed | {"lr": 1e-2, "exit_interval": 1})
    runs = [train(flags | {"lr": 1e-3, "micro_batch_size": 1, "metrics_file": tmp_path / "1.jsonl"}), train(resumed)]
    rows, notes = table(*(run.metrics for run in runs), "--against", "lr")
    losses = [f"{run.values('valid_loss')[-1]:.4f}" for run in runs]
    assert ([row[:2] for row in rows[1:]], notes) == ([["0.001", losses[0]], ["0.01", losses[1]]], "")


def test_the_plot_of_a_grid(grid, tmp_path, monkeypatch):
    flags = {"lr": 1.0, "min_lr": 0.1, "hidden_size": 64, "ffn_hidden_size": 256}
    blown = write(tmp_path / "blown.jsonl", start(1, 40, flags), steps(1, 40, lambda i: 5 + i), validation(40, 45))
    figure = drawn(monkeypatch, *grid, blown, "--against", "lr")
    (axes,) = figure.axes
    marks = {line.get_marker(): line.get_xydata().tolist() for line in axes.lines}
    assert (axes.get_xscale(), marks["*"], marks["x"][0][0]) == ("log", [[1e-3, 3.1]], 1.0)
    assert axes.get_ylim()[1] < 4
    legend = [text.get_text().strip() for text in figure.legends[0].texts]
    assert legend == ["--hidden-size 64", "--hidden-size 128", "best of its line", "diverged", "best"]
    assert_nothing_covers_a_curve(figure)


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([0.9, 0.95, 1.0], "linear"),
        ([2, 4, 8], "log"),
        ([0, 0.01, 0.1, 1], "symlog"),
        (["$x^$", None, ["a"]], "linear"),
    ],
)
def test_the_axis_suits_the_values_of_a_plugins_flag(run, monkeypatch, values, scale):
    paths = [run(f"r{number}", 3 + number, knob=value) for number, value in enumerate(values)]
    (axes,) = drawn(monkeypatch, *paths, "--against", "knob").axes
    assert (axes.get_xscale(), len(axes.get_xticks())) == (scale, len(values))


def test_runs_that_did_not_end_well_are_not_compared(run, table, tmp_path):
    def partial(name, lr, *records):
        return write(tmp_path / f"{name}.jsonl", start(1, 40, {"lr": lr}), *records)

    paths = [
        run("good", 3.5, lr=1),
        run("better", 3.4, lr=2),
        partial("early", 3, steps(1, 20), validation(20, 1.0)),
        partial("nan", 4, steps(1, 20), steps(21, 25, lambda i: None, skipped=True)),
        partial("risen", 5, steps(1, 30), steps(31, 40, lambda i: 5.5), validation(40, 5.5)),
        partial("killed", 6, steps(1, 20), validation(20, 1.0), steps(21, 40)),
        run("rewound", 1.0, lr=7, more=[start(11, 40, {"lr": 7}), *steps(11, 12)]),
    ]
    rows, _ = table(*paths, "--against", "lr")
    assert [row[-1] for row in rows[1:]] == [
        *("good", "best", "unfinished, at iteration 20 of 40", "diverged", "diverged"),
        *("no validation at its end", "unfinished, at iteration 12 of 40"),
    ]


def test_without_validation_it_takes_the_last_training_losses(run, table):
    paths = [run("a", None, lr=1), run("b", None, lr=2), run("c", None, lr=3, data_path=["other"])]
    rows, _ = table(*paths[:2], "--against", "lr")
    assert [row[1] for row in rows] == ["final training loss", *[f"{3 + (3 / 39 + 3 / 40) / 2:.4f}"] * 2]
    assert table(*paths[:2], "--against", "lr", "--smooth", 1)[0][1][1] == "3.0750"
    assert "the runs trained on different data" in table(*paths, "--against", "lr")[1]


def test_other_validation_data_is_told_apart_until_it_is_evaluated_again(run, table):
    paths = [run("a", 3.5, lr=1), run("b", 3.4, lr=2), run("c", 1.0, "other", lr=3)]
    rows, notes = table(*paths, "--against", "lr")
    assert rows[2:] == [["2", "1", "3.4000", "b", "best on its data"], ["3", "2", "1.0000", "c"]]
    assert "not all measured on the same validation data" in notes
    run("c", 1.0, "other", lr=3, more=[validation(40, 3.6, eval_only=True)])
    assert table(*paths, "--against", "lr") == (
        [
            ["--lr", "final validation loss", "runs"],
            ["1", "3.5000", "a"],
            ["2", "3.4000", "b", "best"],
            ["3", "3.6000", "c"],
        ],
        "",
    )


def test_seeds_give_a_mean_and_a_deviation(run, table):
    """Each seed has validation samples of its own."""
    losses = {(1, 1): 3.0, (1, 2): 3.2, (2, 1): 3.05, (2, 2): 3.25, (3, 1): 2.0, (3, 2): None}
    paths = [run(f"{lr}s{seed}", loss, f"d{seed}", lr=lr, seed=seed) for (lr, seed), loss in losses.items()]
    run("3s2", None, lr=3, seed=2, more=[validation(40, None, "d2")])
    rows, notes = table(*paths, "--against", "lr")
    assert rows[1:] == [
        ["1", "3.1000 ± 0.1414", "1s1, 1s2", "best"],
        ["2", "3.1500 ± 0.1414", "2s1, 2s2"],
        ["3", "2.0000", "3s1"],
        ["3", "3s2", "diverged"],
    ]
    assert "leads by 0.0500, which is less than the standard deviation" in notes
    assert "the points do not all have the same seeds" in notes


def test_a_recipes_sweep_is_read_in_the_phase_that_differs(table, tmp_path):
    def recipe(name, *rates):
        records = []
        for number, (phase, lr) in enumerate(zip(("stable", "decay"), rates, strict=False)):
            first, last = 10 * number + 1, 10 * number + 10
            own = [start(first, last, {"lr": lr, "weight_decay": len(name)}), *steps(first, last), validation(last, lr)]
            records += [record | {"phase": phase} for record in own]
        return write(tmp_path / f"{name}.jsonl", records)

    paths = [recipe("a", 9, 2), recipe("b", 9, 3), recipe("cut", 9)]
    rows, notes = table(*paths, "--against", "lr")
    assert [row[0] for row in rows] == ["--lr in decay", "2", "3"]
    assert "cut has not reached the phase decay" in notes
    assert table(paths[0], paths[2], "--against", "weight-decay")[0][2] == ["3", "cut", "unfinished, at iteration 10"]
    rows, _ = table(recipe("a", 4, 2), recipe("b", 6, 3), recipe("c", 8), recipe("d", 9), "--against", "lr")
    assert [row[:2] for row in rows] == [
        ["--lr in stable", "final validation loss"],
        ["4", "2.0000"],
        ["6", "3.0000"],
        ["8", "c"],
        ["9", "d"],
    ]


def test_it_tells_of_an_old_file_and_of_a_flag_that_a_restart_changed(run, table):
    changed = run("b\x1b[2J", 3.0, lr=1, more=[start(21, 40, {"lr": 2}), *steps(21, 40), validation(40, 3.1)])
    rows, notes = table(run("a", 3.0, lr=1), changed, ROOT / "tests/fixtures/v1/metrics.jsonl", "--against=--lr")
    assert (rows[2][:2], rows[2][2][-8:]) == (["2", "3.1000"], r"b\x1b[2J")
    assert "metrics does not record its flags, and is left out" in notes
    assert "changed --lr at a restart" in notes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--against", "hiden-size"], "no such flag; did you mean hidden-size?"),
        (["--against", "seed"], "all the runs have the same value; they differ in --hidden-size"),
        (["--against", "lr", "--x-axis", "time"], "has no use for --x-axis"),
        (["--loss", "training", "--output", "p.png"], "add --against FLAG"),
        ([], "required: --output"),
    ],
)
def test_bad_options(grid, table, words, message):
    with pytest.raises(InputError, match=re.escape(message)):
        table(*grid, *words)
