"""What a resume, a branch, a fine-tune and an evaluation take from a checkpoint's flags."""

import re
import shutil

import numpy as np
import pytest

from megatron_ext.checkpoint.start import Way
from megatron_ext.config.flag import Scope
from megatron_ext.config.schema import FLAGS
from megatron_ext.job import prepare
from megatron_ext.metrics.curves import Curves
from tests.harness import (
    DOCUMENTS,
    DROPOUT,
    GPT,
    LLAMA,
    MUON,
    argv_of,
    assert_same_run,
    command,
    layout,
    one_process,
    refusal,
    train,
    write_tokens,
)

# No flag that the first command gives has its default.
SET_UP = LLAMA | MUON | DOCUMENTS | DROPOUT | {"num_layers": 2, "bf16": True, "adam_beta2": 0.95, "z_loss_coeff": 0.01}
SET_UP |= {"muon_momentum": 0.95, "lr_decay_style": "cosine", "lr_warmup_iters": 2, "min_lr": 1e-4, "spike_factor": 50}
SET_UP |= {"rampup_batch_size": (6, 6, 30), "eval_interval": 3, "save_interval": 2, "seed": 7}
SET_UP |= {"mock_data": None, "data_path": ("3", "a", "1", "b"), "split": "6,2,2"}


def job_of(**flags):
    return prepare(argv_of(flags))


def flags_of(config, *scopes):
    return {name: value for name, value in config.flags().items() if FLAGS[name].scope in scopes}


@pytest.fixture(scope="module")
def _first(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("first"), np.random.default_rng(0)
    for name in "abc":
        write_tokens(folder / name, [[*random.integers(0, 200, size), 202] for size in random.integers(3, 30, 50)])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(SET_UP | {"save": "run", "exit_interval": 4, "metrics_file": "m.jsonl"})
        return folder, train(SET_UP).kept()


@pytest.fixture
def first(_first, tmp_path, monkeypatch):
    """The working folder is a copy of that of a run which has stopped after iteration 4. Returns the unbroken run."""
    monkeypatch.chdir(shutil.copytree(_first[0], tmp_path / "copy"))
    return _first[1]


def test_load_and_save_alone_go_on_bit_for_bit_from_any_working_folder(first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train({"load": "copy/run", "save": "copy/run", "metrics_file": "copy/m.jsonl"})
    assert_same_run(run, first, loss=0, norm=0)
    assert run.values("valid_loss_by_source") == first.values("valid_loss_by_source")
    assert re.search(r"start +resumes after copy/run/iter_0000004\ninherited +the model, the tokenizer, ", run.output)
    assert "--weight-decay 0.1" in run.output and "changed" not in run.output


def test_a_branch_has_every_flag_of_its_parents_run_and_none_of_its_start(first):
    given = job_of(**SET_UP).config
    branch = job_of(
        branch_from="run",
        save="b",
    ).config
    assert flags_of(branch, Scope.RUN) == flags_of(given, Scope.RUN)
    assert branch.model == given.model
    own = {name for name, value in flags_of(branch, Scope.START).items() if value != FLAGS[name].default}
    assert own == {"branch_from", "save", "micro_batch_size"}


def test_the_table_tells_what_changes_and_which_outputs_are_left_out(first):
    told = command("check", "--load", "run", "--save", "run", "--clip-grad", 1, "--no-spike-factor", "--no-bf16")
    assert re.search(
        r"changed +--clip-grad from 0.3 to 1.0, --bf16 from on to off, --spike-factor from 50.0 to not", told
    )
    assert re.search(r"left out +--metrics-file m.jsonl\n", told)


def test_a_flag_replaces_the_inherited_ones_that_say_the_same(first):
    config = job_of(load="run", fp16=True, lr_warmup_fraction=0.2, mock_data=True).config
    assert (config.precision.name, config.schedule.lr_warmup_iters, config.data.data_path) == ("fp16", 0, ())
    problem = refusal({"load": "run", "train_samples": 200})
    assert "(--lr-warmup-iters is inherited from run/iter_0000004; --no-lr-warmup-iters turns it off)" in problem


def test_a_fine_tune_inherits_only_the_model(first):
    assert "required, but not given: --lr" in refusal({"load": "run", "finetune": True})
    config = job_of(load="run", finetune=True, lr=1, train_iters=1, mock_data=True, micro_batch_size=1).config
    assert (config.model.seed, config.optimizer.optimizer, config.precision.name) == (7, "adam", "fp32")


def test_an_evaluation_alone_gives_the_runs_own_figure_on_other_ranks(first):
    train({"load": "run", "save": "run", "exit_interval": 6})
    run = train({"load": "run", "eval_only": True} | layout(dp=2, micro_batch_size=5))
    assert run.values("valid_data") == first.values("valid_data")[:1]
    assert run.values("valid_loss") == pytest.approx(first.values("valid_loss")[1:2], rel=1e-3)
    assert job_of(load="run", eval_only=True, eval_iters=3).config.evaluation.eval_samples == 36


def test_the_microbatch_shrinks_to_suit_more_ranks(first):
    assert [job_of(load="run", nproc=ranks).config.batch.micro_batch_size for ranks in (1, 2, 3)] == [3, 3, 2]


def test_an_inherited_path_must_lead_to_the_same_tokens(first):
    for ending in ("bin", "idx"):
        shutil.copy(f"c.{ending}", f"b.{ending}")
    assert "b is not what the run has read; give --data-path" in refusal({"load": "run"})


def test_each_way_to_start(first):
    own = {"load": "run", "save": "run"}
    again = {"lr": 1, "train_iters": 1, "mock_data": True}
    ways = {
        Way.NEW: [GPT, GPT | {"load": "new", "save": "new"}],
        Way.RESUME: [own, own | {"ckpt_step": 0}, own | {"pretrained_checkpoint": "gone", "ckpt_step": 2}],
        Way.REWIND: [own | {"ckpt_step": 2}],
        Way.CONTINUE: [{"load": "run"}, {"load": "run/iter_0000002", "save": "new"}],
        Way.BRANCH: [{"branch_from": "run", "save": "new"}],
        Way.FINETUNE: [again | {"load": "run", "finetune": True}, again | {"pretrained_checkpoint": "run"}],
        Way.EVALUATE: [own | {"eval_only": True}],
    }
    assert {way: {job_of(**flags).start.way for flags in cases} for way, cases in ways.items()} == {w: {w} for w in Way}


@pytest.fixture
def stopped(tmp_path):
    flags = GPT | {"load": tmp_path / "c", "save": tmp_path / "c", "metrics_file": tmp_path / "m.jsonl"}
    train(flags | {"save_interval": 2, "exit_interval": 4})
    return flags


@pytest.mark.mostly_slow
@pytest.mark.parametrize("once", [{"no_load_optim": True} | MUON, {"no_load_optim": True}, {"ckpt_step": 2}], ids=str)
def test_what_a_flag_does_at_a_start_it_does_not_do_again_at_a_restart(stopped, once):
    unbroken = train(stopped | once | {"save": None, "metrics_file": None})
    train(stopped | once | {"exit_interval": 7})
    run = train(stopped | once | {"log_interval": 1, "recompute_granularity": "full"})
    count = len(unbroken.values("loss"))
    assert (run.values("loss")[-count:], run.values("iteration")[-1]) == (unbroken.values("loss"), 10)
    assert "has already" in run.output


def test_another_length_in_mid_decay_is_refused_with_both_ways_on(stopped):
    for length in (8, 20):
        problem = refusal(stopped | {"train_iters": length})
        assert (
            "--use-checkpoint-opt_param-scheduler to keep" in problem and "--override-opt_param-scheduler to" in problem
        )
    longer = stopped | {"train_iters": 20, "exit_interval": 6, "save": None, "metrics_file": None}
    same = train(longer | {"use_checkpoint_opt_param_scheduler": True, "lr": 1e-3})
    assert "keeps the checkpoint's values of --lr\n" in same.output
    assert same.values("lr") == one_process(GPT).values("lr")[4:6]
    changed = train(longer | {"override_opt_param_scheduler": True})
    assert changed.values("lr") == pytest.approx([2e-3 * 16 / 20, 2e-3 * 15 / 20])
    assert job_of(**stopped | {"train_iters": None, "train_samples": 120}).config.batch.train_iters == 0
    assert "at a learning rate of 0" in refusal(longer | {"lr_decay_iters": 4})


def test_changes_that_no_step_would_follow_are_refused(stopped):
    train(stopped)
    for change in ({"train_iters": 3}, {"lr": 1e-4}, {"hidden_dropout": 0.1, "save": None}):
        assert "is already at iteration 10, so nothing would be trained" in refusal(stopped | change)
    assert "it only evaluates" in command("check", *argv_of(stopped | {"eval_interval": 2}))
    assert "keep that schedule" not in refusal(stopped | {"train_iters": 20})
    assert "--ckpt-step 2" in refusal(stopped | {"load": stopped["save"] / "iter_0000002"})


def test_another_runs_evaluation_stays_off_the_curve_in_a_metrics_file(stopped, tmp_path):
    train(GPT | {"save": tmp_path / "other", "train_iters": 1})
    for load, runs in ((stopped["save"], 1), (tmp_path / "other", 2)):
        train({"load": load, "eval_only": True, "metrics_file": stopped["metrics_file"]})
        curves = Curves(stopped["metrics_file"], [])
        assert (len(curves.runs), curves.afterwards["valid_loss", ""].stretches()[0][1].tolist()) == (runs, [4])


def test_a_stable_phase_may_be_made_longer(tmp_path):
    flags = GPT | {"lr_decay_style": "WSD", "lr_wsd_decay_iters": 3, "load": tmp_path, "save": tmp_path}
    train(flags | {"exit_interval": 7})
    assert job_of(**flags | {"train_iters": 20}).config.batch.train_iters == 20
    assert "the learning rate would jump" in refusal(flags | {"train_iters": 8})


def test_a_cooldown_does_not_inherit_an_end_that_it_never_reaches(tmp_path):
    train(GPT | {"lr_decay_style": "constant", "lr_decay_iters": 10, "save": tmp_path / "main", "exit_interval": 2})
    cooldown = {"branch_from": tmp_path / "main", "save": tmp_path / "b", "train_iters": 6}
    cooldown |= {"lr_decay_style": "WSD", "lr_wsd_decay_iters": 4, "lr_wsd_decay_style": "linear"}
    assert "before its new decay ends, at --lr-decay-iters 10" in refusal(cooldown)
    assert train(cooldown | {"no_lr_decay_iters": True}).values("lr") == pytest.approx([2e-3, 1.5e-3, 1e-3, 5e-4])


def test_yarn_stretches_the_checkpoints_own_length(first, tmp_path):
    yarn = {"rope_type": "yarn", "rotary_scaling_factor": 4, "seq_length": 48}
    assert job_of(load="run", **yarn).config.model.yarn_original_max_position_embeddings == 12
    assert "no effect without --rope-type yarn" in refusal({"load": "run", "rotary_scaling_factor": 4})
    train(LLAMA | {"max_position_embeddings": 40, "train_iters": 1, "save": "roomy"})
    assert "last trained on 12 tokens, and takes up to 40; give" in refusal({"load": "roomy"} | yarn)


PLUGIN = """
from helper_of_mine import SIGN
from megatron_ext import Plugin
plugin = Plugin("mine")
plugin.flag("extra-coeff", 0.0, "The weight of the extra term.")
plugin.activation("mine")(lambda x: SIGN * x.relu())
plugin.loss_term("extra", weight="extra-coeff")(lambda log_sum, picked: log_sum.square())
"""
REWIRING = """
from dataclasses import replace
from megatron_ext import Plugin
plugin = Plugin("rewire")
plugin.flag("side-by-side", 1, "Layers with a parallel residual.", defines_weights=True)
plugin.block(lambda block, layer, flags: replace(block, parallel=layer < flags.side_by_side))
"""


def test_a_plugin_keeps_its_flags_and_any_change_of_its_code_needs_the_users_word(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    helper, plugin = tmp_path / "helper_of_mine.py", tmp_path / "p.py"
    helper.write_text("SIGN = 1\n")
    plugin.write_text(PLUGIN)
    (tmp_path / "q.py").write_text(REWIRING)
    train(GPT | {"plugin": plugin, "activation": "mine", "extra_coeff": 0.5, "save": "c", "exit_interval": 2})
    check = ["check", "--load", "c", "--plugin", plugin]

    def word_for(change, *more):
        return re.search(rf"{change}.*--accept-plugins (\w+)", command(*check, *more, status=2))[1]

    plugin.write_text(f"# A remark.\n{PLUGIN}")
    assert re.search(r"inherited .*--extra-coeff 0.5", command(*check), re.DOTALL)
    assert word_for("q.py now changes the model", "--plugin", "q.py")
    helper.write_text("SIGN = -1\n")
    word = word_for("p.py has been edited")
    assert "the plugin 'mine' is edited" in command(*check, "--accept-plugins", word)
    plugin.write_text(PLUGIN.replace("square", "abs"))
    assert word_for("p.py has been edited", "--accept-plugins", word) != word


def test_a_plugin_with_a_loss_term_cannot_be_forgotten(tmp_path):
    (plugin := tmp_path / "p.py").write_text(re.sub(r".*SIGN.*\n", "", PLUGIN))
    for name, weight in (("trained", 0.5), ("recorded", 0.0)):
        train(GPT | {"plugin": plugin, "extra_coeff": weight, "save": tmp_path / name, "exit_interval": 1})
    assert f"'mine' is left out; give it with --plugin {plugin}" in refusal({"load": tmp_path / "trained"})
    assert job_of(load=tmp_path / "trained", eval_only=True).start.way is Way.EVALUATE
    assert ("changed", "the plugin 'mine' is left out") in job_of(load=tmp_path / "recorded").origin


def test_an_average_is_only_of_one_model_and_of_one_lineage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.py").write_text(REWIRING)
    flags = GPT | {"num_layers": 2, "train_iters": 2, "eval_iters": 0, "plugin": "q.py", "save_interval": 1}
    for name, change in {
        "a": {},
        "twin": {},
        "other": {"side_by_side": 2},
        "tuned": {"pretrained_checkpoint": "a"},
    }.items():
        train(flags | change | {"save": name})
    train(flags | {"save": "a", "load": "a", "ckpt_step": 1, "lr": 1e-4})

    def refused(*checkpoints):
        return command("average", *checkpoints, "--save", "mean", status=2)

    assert "differ in --side-by-side" in refused("a", "other")
    assert "descend from no common run" in refused("a", "twin")
    assert "iter_0000002.superseded was set aside" in refused(*sorted(tmp_path.glob("a/iter_*")))
    command("average", *tmp_path.glob("a/iter_???????"), "tuned", "--save", "mean")
    command("average", "mean", "twin", "--allow-unrelated", "--save", "forced")
