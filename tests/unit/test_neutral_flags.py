"""Megatron-LM's flags for features that we lack: which values ask for the feature, and which for nothing."""

import pytest

from megatron_ext.config import neutral
from megatron_ext.config.parse import parse
from megatron_ext.config.schema import FLAGS
from megatron_ext.job import prepare
from tests.harness import GPT, argv_of, refusal


@pytest.mark.parametrize(
    ("flag", "off", "on"),
    [
        ("--moe-expert-capacity-factor", "-1", "0"),
        ("--moe-input-jitter-eps", "0.0", "0.01"),
        ("--cpu-offloading-num-layers", "0", "2"),
        ("--linear-cp-mode", "headwise", "chunkwise"),
        ("--hybrid-attention-ratio", "0e0", "0.08"),
        ("--head-lr-mult", "1.0", "10"),
        ("--spec", "local", "local other"),
        ("--non-persistent-save-interval", "0", "nan"),
    ],
)
def test_a_value_that_asks_for_nothing_gives_the_same_job_and_any_other_is_refused(flag, off, on):
    assert prepare([*argv_of(GPT), flag, off]).config == prepare(argv_of(GPT)).config
    assert f"{flag}: " in refusal(GPT, flag, *on.split())


@pytest.mark.parametrize("switch", neutral.SETTINGS)
def test_the_settings_of_a_feature_pass_and_the_flag_that_turns_it_on_does_not(switch):
    settings = [word for name in neutral.SETTINGS[switch].split() for word in (f"--{name}", "3")]
    alone = parse(settings)
    assert (alone.values, alone.problems) == ({}, [])
    (problem,) = parse([*settings, *switch.split()]).problems
    assert switch.split()[0] in problem and "unknown" not in problem


def test_no_flag_of_ours_is_taken_for_one_that_asks_for_nothing():
    names = [*neutral.NEUTRAL_VALUES, *" ".join(neutral.SETTINGS.values()).split()]
    assert [name for name in names if name.replace("-", "_") in FLAGS] == []


def test_a_deepseek_script_with_multi_token_prediction_turned_off():
    assert parse(["--mtp-num-layers", "0", "--mtp-loss-scaling-factor", "0.1", "--no-initialization"]).problems == []


def test_a_flag_that_changes_the_loss_there_is_not_said_to_change_nothing():
    assert "--allow-ambiguous-pad-tokens: no loss on a pad token" in refusal(GPT, "--allow-ambiguous-pad-tokens")
    (note,) = parse(["--result-rejected-tracker-filename", "rejected.txt"]).notes
    assert "In Megatron-LM it skips the iterations" in note.text
