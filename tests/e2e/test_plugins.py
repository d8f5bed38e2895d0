"""A user's plugin, and the Python API."""

import json
import shutil

import pytest

import megatron_ext
from megatron_ext.architecture import architecture_of
from megatron_ext.job import prepare
from tests import wandb_files
from tests.distributed.comparison import assert_equals_one_process
from tests.e2e.test_logging import aim_wandb
from tests.harness import GPT, LLAMA, ROOT, argv_of, assert_same_run, command, layout, one_process, refusal, train

EXAMPLE = ROOT / "examples/plugin.py"
FLAGS = LLAMA | {"plugin": EXAMPLE, "bottleneck": 10, "swiglu": None, "activation": "mish-glu", "lr": 1e-3}


def test_the_example_trains_resumes_on_other_layouts_and_is_named_by_its_checkpoint(tmp_path):
    kept = {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": tmp_path / "m.jsonl", "exit_interval": 4}
    train(
        FLAGS | kept | {"wandb_project": "p"},
        before=lambda: aim_wandb("http://127.0.0.1:9", tmp_path, WANDB_MODE="offline"),
    )
    # The file may move, and its flags come from the checkpoint.
    later = FLAGS | kept | {"plugin": shutil.copy(EXAMPLE, tmp_path / "moved.py"), "bottleneck": None}
    train(later | layout(pp=2, vpp=2, dp=2, zero=3))
    run = train(later | layout(tp=2, sp=True))
    assert_same_run(run, one_process(FLAGS))
    assert "focal loss" in run.output

    _, config, rows = wandb_files.read(tmp_path / "c")
    assert (config["bottleneck"], [row["label_probability"] for row in rows]) == (
        10,
        run.values("label_probability")[:4],
    )
    command("plot", run.metrics, "--output", tmp_path / "plot.svg")
    assert "label probability" in (tmp_path / "plot.svg").read_text()

    assert "needs the plugin 'bottleneck'; give it" in refusal(LLAMA | kept)
    assert "--bottleneck is 12 here, and 10 in" in refusal(later | {"bottleneck": 12})
    (tmp_path / "moved.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "the plugin 'bottleneck'" in command("export-hf", tmp_path / "c", "--output", tmp_path / "hf", status=2)
    assert "bottleneck: --plugin" in command("inspect", tmp_path / "c")
    assert not (tmp_path / "ran").exists()


def test_its_loss_term_trains_and_its_metric_does_not():
    with_term, without = (one_process(FLAGS | {"focal_coeff": weight}) for weight in (0.1, 0))
    assert with_term.values("loss")[0] == without.values("loss")[0]
    assert with_term.values("grad_norm")[0] == pytest.approx(1.1 * without.values("grad_norm")[0], rel=0.01)


def test_plan_check_verify_and_help_know_it():
    def parameters(flags):
        return architecture_of(prepare(argv_of(flags)).config).parameters

    def state(flags):
        return json.loads(command("plan", *argv_of(flags), "--gpus", 1, "--gpu", "h100", "--json"))[0]["state_bytes"]

    more = parameters(FLAGS) - parameters(LLAMA)
    assert more == 2 * (48 * 10 + 10 * 92 + 92 + 92 * 48 - 3 * 48 * 92)
    assert state(FLAGS) - state(LLAMA) == 16 * more
    assert "will refuse it: the model is made by the plugin" in command("check", *argv_of(FLAGS))
    assert "ok: this layout" in command("verify", *argv_of(FLAGS | layout(tp=2, sp=True)))
    assert "--focal-coeff X" in command("train", "--plugin", EXAMPLE, "--help")


ATTENTION = """
import dataclasses
from megatron_ext import Init, Part, Plugin, Role, Split, Weight, linear

plugin = Plugin("tied-keys")


@dataclasses.dataclass(frozen=True)
class TiedKeys(Part):
    window = 4

    def weights(self):
        gain = Weight("gain", (4,), Role.GAIN, init=Init.ONES, meets_split_values=True)
        shift = Weight("shift", (48,), Role.BIAS, Split.OUTPUTS, Init.NORMAL)
        return [*linear("qk", 48, 48, Split.OUTPUTS), gain, shift, *linear("out", 48, 48, Split.INPUTS, bias=True)]

    def forward(self, weights, hidden, attend):
        heads = (weights.qk(hidden) + weights.shift).unflatten(2, (-1, 4))
        return weights.out(attend(heads * weights.gain, heads, heads).flatten(2))


plugin.block(lambda block, layer, flags: dataclasses.replace(block, attention=TiedKeys()))
"""


@pytest.mark.slow
def test_an_attention_of_ones_own_from_a_module(tmp_path, monkeypatch):
    (tmp_path / "tied_keys.py").write_text(ATTENTION)
    monkeypatch.syspath_prepend(tmp_path)
    flags = GPT | {"plugin": "tied_keys", "lr": 3e-4}
    for parallel in (layout(tp=2), layout(tp=2, sp=True, dp=2, zero=2)):
        assert_equals_one_process(flags | parallel | {"micro_batch_size": 6})


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x = (", "SyntaxError"),
        ("1 / 0", "p.py, line 3: ZeroDivisionError"),
        ("del plugin", "has 0 plugins"),
        ("plugin.flag('lr', 1.0, '')", "declares --lr, which exists already"),
        ("plugin.metric('loss')(min)", "records 'loss', which is a field already"),
        ("plugin.loss_term('t', weight='absent')(min)", "must be a number, or a flag of its own"),
        ("plugin.activation('gelu')(abs)", "adds the activation 'gelu', which exists already"),
        ("plugin.block(lambda block, layer, flags: None)", "must return a Block"),
        ("plugin.block(lambda block, layer, flags: flags.depth)", "p.py, line 3: AttributeError"),
    ],
)
def test_a_faulty_plugin_gets_one_line(tmp_path, code, expected):
    (tmp_path / "p.py").write_text(f"from megatron_ext import Plugin\nplugin = Plugin('p')\n{code}\n")
    message = refusal(GPT | {"plugin": tmp_path / "p.py"})
    assert expected in message
    assert "\n" not in message


@pytest.mark.slow
def test_train_returns_the_records_of_its_own_job_and_raises_input_errors(tmp_path):
    (tmp_path / "m.jsonl").write_text('{"iteration": 9, "loss": 1}\n')
    records = megatron_ext.train(**GPT, nproc=2, save=None, metrics_file=tmp_path / "m.jsonl")
    losses = [record["loss"] for record in records if "loss" in record]
    assert losses == pytest.approx(one_process(GPT).values("loss"), rel=1e-5)
    with pytest.raises(megatron_ext.InputError) as caught:
        megatron_ext.train(**GPT | {"num_layers": "four", "hiden_dropout": 0})
    assert sorted(problem.split()[0] for problem in caught.value.problems) == ["--num-layers", "unknown"]
