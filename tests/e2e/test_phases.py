"""A recipe is the resumes that its user would otherwise have typed."""

import os
import random
import re
import shutil
import signal
from functools import partial

import pytest

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.commands import train as train_command
from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.job import prepare, prepare_all
from megatron_ext.job.layouts import checked_phases
from megatron_ext.training.persistence import saver
from megatron_ext.training.persistence.policy import Checkpoints
from megatron_ext.training.trainer import Trainer
from tests import recipes
from tests.e2e.test_faults import spoil
from tests.e2e.test_restarts import in_folder
from tests.harness import GPT, LLAMA, Training, argv_of, assert_same_run, command, layout, refusal, train
from tests.once import once

ENDS = [5, 9, 12, 16]
SMALL = GPT | {"num_layers": 1, "train_iters": None, "eval_iters": 0}


@pytest.fixture
def recipe(corpus):
    return recipes.four_phases(corpus)


@pytest.fixture
def unbroken(recipe):
    """Its folder, and its records."""

    def make(folder):
        return folder, train({"config": recipes.write(folder / "r.yaml", *recipe)} | in_folder(folder)).kept()

    return once("an unbroken recipe", make)


def with_file(folder, shared, phases):
    return {"config": recipes.write(folder / "r.yaml", shared, phases)} | in_folder(folder)


def test_it_equals_four_commands(recipe, unbroken, tmp_path):
    (shared, phases), (folder, run) = recipe, unbroken
    undone = {"weight_decay": 0.1, "no_rampup_batch_size": True, "global_batch_size": 12}
    for phase, end in zip(phases, ENDS, strict=True):
        own = {name: value for name, value in phase.items() if not name.startswith(("name", "train_"))}
        by_hand = train(shared | (undone if end > ENDS[0] else {}) | own | {"train_iters": end} | in_folder(tmp_path))
    for field in ("loss", "grad_norm", "lr", "consumed_tokens", "batch_size"):
        assert run.values(field) == by_hand.values(field), field
    assert run.values("batch_size") == [6, 6, *[12] * 7, 6, 6, 6, *[12] * 4]
    assert run.values("phase") == ["pretrain"] * 5 + ["blend"] * 4 + ["long"] * 3 + ["chat"] * 4
    assert [r["iteration"] for r in run.records if "valid_loss" in r] == [4, 5, 8, 9, 12, 16]
    assert run.values("valid_loss")[-1] == by_hand.values("valid_loss")[-1]
    assert Folder(folder / "c").iterations() == ENDS[::-1]
    assert "kept as the end of phase long" in command("inspect", folder / "c")
    last = manifests.read(folder / "c/iter_0000016").flags
    assert (last["rotary_base"], last["max_position_embeddings"]) == (50000, 96)


def test_each_phase_counts_its_schedule_from_its_own_start_and_so_does_a_branch(tmp_path):
    phases = [
        {"name": "up", "train_iters": 3, "lr": 0.004, "lr_warmup_iters": 2, "lr_decay_style": "constant"},
        {"name": "again", "train_samples": 48, "lr": 0.002, "lr_warmup_samples": 24, "no_load_optim": True},
        {"name": "down", "train_tokens": 145, "lr": 0.001, "no_load_optim": True},
    ]
    flags = with_file(tmp_path, SMALL | {"save_interval": 1}, phases)
    assert "stopped after iteration 5" in train(flags | {"exit_interval": 5}).output
    # The checkpoint has the phases too.
    run = train(in_folder(tmp_path))
    assert run.values("lr") == pytest.approx([0, 0.002, 0.004, 0, 0.001, 0.002, 0.001, 0.001, 0.0005])
    updates = [manifests.read(Folder(tmp_path / "c").checkpoint(n)).progress["updates"] for n in (3, 7, 9)]
    assert updates == [3, 4, 2]
    cooldown = recipes.write(tmp_path / "b.yaml", {}, [{"name": "cool", "train_iters": 2}])
    branch = train({"config": cooldown, "branch_from": tmp_path / "c", "ckpt_step": 2, "save": tmp_path / "b"})
    assert (branch.values("iteration"), branch.values("lr")) == ([3, 4], pytest.approx([0.004, 0.002]))
    assert branch.values("loss")[0] == run.values("loss")[2]
    typed = refusal({"branch_from": tmp_path / "c", "ckpt_step": 2, "save": tmp_path / "d", "lr": 1})
    assert "--lr would have no effect" in typed


# In these functions a run is interrupted. The last four lie on a boundary, in their order.
MOMENTS = [
    (Trainer, "compute_gradients"),
    (saver, "write_pieces"),
    (Checkpoints, "finish"),
    (Trainer, "score"),
    (Checkpoints, "end_phase"),
    (train_command, "after_a_phase"),
]


def interrupt(owner, name, call, number):
    def patch():
        real, calls = getattr(owner, name), []

        def interrupted(*args):
            calls.append(None)
            if len(calls) == call:
                os.killpg(0, number)
            return real(*args)

        setattr(owner, name, interrupted)

    return patch


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_killed_anywhere_and_on_changing_layouts_it_has_the_unbroken_curve(recipe, unbroken, tmp_path, seed):
    chance, (shared, phases) = random.Random(seed), recipe
    phases[2] |= layout(cp=2)
    flags, moments = with_file(tmp_path, shared, phases), chance.sample(MOMENTS, len(MOMENTS))
    for owner, name in moments:
        own = chance.choice([layout(), layout(), layout(tp=2), layout(dp=2, zero=3), layout(pp=2)])
        number, call = chance.choice([signal.SIGUSR1, signal.SIGKILL]), 1 + (name == "compute_gradients")
        run = Training(flags | own | {"async_save": chance.random() < 0.5}, interrupt(owner, name, call, number))
        assert run.end() in (0, -signal.SIGKILL), run.output
        run.kill()
    assert len(run.events("start")) > len(phases)
    assert_same_run(run := train(flags), unbroken[1])
    assert run.values("phase") == unbroken[1].values("phase")
    assert Folder(tmp_path / "c").iterations() == ENDS[::-1]


def test_a_later_phase_may_be_edited_and_one_that_has_run_may_not(recipe, unbroken, corpus, tmp_path):
    shared, phases = recipe
    shutil.copytree(unbroken[0] / "c/iter_0000009", tmp_path / "c/iter_0000009")

    def edited(index, changes, shared=shared):
        return with_file(tmp_path, shared, [one | changes if n == index else one for n, one in enumerate(phases)])

    assert prepare(argv_of(edited(2, {"lr": 0.1}))).config.schedule.lr == 0.1
    assert prepare(argv_of(edited(1, {"eval_interval": 7, "micro_batch_size": 1}))).start.recipe.name == "long"
    assert "phase 'blend' has run with --lr 0.0002 (now 0.1)" in refusal(edited(1, {"lr": 0.1}))
    assert "phase 'pretrain' has run with --train-iters 5 (now 6)" in refusal(edited(0, {"train_iters": 6}))
    assert "phase 'pretrain' has run with --clip-grad 0.3 (now 1.0)" in refusal(edited(0, {}), "--clip-grad", "1")
    # A shared flag that moves into the phases that have run no longer holds for the others.
    moved = [one | {"clip_grad": 0.3} for one in phases[:2]] + phases[2:]
    assert prepare(argv_of(with_file(tmp_path, shared | {"clip_grad": None}, moved))).config.optimizer.clip_grad == 1
    assert "is in phase 'blend', which this recipe lacks" in refusal(edited(1, {"name": "other"}))
    assert "has been through the phases pretrain, blend" in refusal(edited(0, {"name": "other"}))
    # `plan` and Ray see the later phases without their data.
    found = checked_phases(argv_of(with_file(tmp_path, shared, phases[1:])), [])
    assert [resolve(phase.flags).model.seq_length for phase in found] == [24, 96]
    for ending in ("bin", "idx"):
        shutil.copy(f"{corpus.prefix}.{ending}", tmp_path / f"moved.{ending}")
    assert "ok: " in command("check", *argv_of(edited(0, {"data_path": tmp_path / "moved"})))
    other = edited(1, {"data_path": [2, *phases[1]["data_path"][1:]]})
    assert "phase 'blend' has run with other training data" in command("check", *argv_of(other), status=2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"data_path": "absent"}, "in phase 'chat', --data-path: absent.idx: no such file"),
        ({"split": "1,0,0", "sft": False, "data_path": None}, "would now train on tokens that this run has held out"),
        ({"optimizer": "muon"}, "in phase 'chat', --optimizer is muon here, and adam in"),
        ({"global_batch_size": 7}, "in phase 'chat', --global-batch-size 7 is not divisible"),
    ],
)
def test_a_fault_in_the_last_phase_is_found_before_the_first_starts(recipe, tmp_path, change, expected):
    shared, phases = recipe
    phases[3] = {name: value for name, value in (phases[3] | change).items() if value is not None}
    for verb in ("check", "train"):
        assert expected in command(verb, *argv_of(with_file(tmp_path, shared, phases)), status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["r.yaml"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("phases: []", "r.yaml:1: `phases` needs a list"),
        ("phases:\n  pretrain: {lr: 1}", "r.yaml:2: `phases` needs a list"),
        ("phases:\n- lr: 1", "r.yaml:2: this phase has no name"),
        ("phases:\n- name: a\n  name: b", "r.yaml:3: a phase has one name; put a dash"),
        ("phases:\n- &a {name: a, lr: x}\n- {<<: *a, name: b}\n- {<<: *a, name: c, lr: 1}", "r.yaml:2: --lr needs"),
        ("phases:\n- name: a\n- name: a", "r.yaml:3: an earlier phase is named 'a' too"),
        ("phases:\n- name: a\n  lrr: 1", "r.yaml:3: unknown flag --lrr; did you mean --lr?"),
        ("phases:\n- name: a\n  train-tokens: 3Q", "r.yaml:3: --train-tokens needs a whole number"),
        ("phases:\n- name: a\n  hidden-size: 8", "r.yaml:3: --hidden-size shapes the model"),
        ("phases:\n- name: a\n  save: b", "r.yaml:3: --save holds for the whole run"),
        ("phases:\n- name: a\nphases:\n- name: b", "r.yaml:3: `phases` stands here a second time"),
    ],
)
def test_a_malformed_recipe_is_refused_by_its_line(tmp_path, text, expected):
    (tmp_path / "r.yaml").write_text(text)
    (problem,) = set(parse(["--config", str(tmp_path / "r.yaml")]).problems)
    assert expected in problem


@pytest.mark.parametrize(("word", "tokens"), [("30B", 30 * 10**9), ("1.5T", 15 * 10**11), ("2k", 2000), ("145", 145)])
def test_a_length_in_tokens_ends_with_the_iteration_that_reaches_them(word, tokens):
    config = prepare(argv_of(SMALL | {"train_tokens": word, "rampup_batch_size": (6, 3, 30)})).config
    end = config.end(config.began)
    assert end.tokens - 12 * 12 < tokens <= end.tokens


def test_a_length_in_tokens_holds_when_the_samples_grow(tmp_path):
    flags = LLAMA | SMALL | {"train_tokens": 864, "lr_decay_style": "constant"} | in_folder(tmp_path)
    train(flags | {"exit_interval": 2})
    assert train(in_folder(tmp_path) | {"seq_length": 24}).values("consumed_tokens") == [144, 288, 576, 864]


def test_the_guard_begins_anew_in_a_phase_and_no_rollback_leaves_it(tmp_path):
    shared = SMALL | {"spike_factor": 5, "skip_patience": 2, "save_interval": 100, "lr_decay_style": "constant"}
    second = {"name": "b", "train_iters": 11, "lr": 1e-3, "no_load_optim": True, "rampup_batch_size": [6, 6, 6]}
    flags, seen = with_file(tmp_path, shared, [{"name": "a", "train_iters": 9, "save_interval": 4}, second]), []

    def with_larger_gradients_and_one_spike():
        spoil(lambda iteration, _: iteration > 9, 1e3)()
        spoil(lambda iteration, _: iteration > 18 and seen.append(iteration) is None and len(seen) <= 2, 1e3)()

    run = train(flags, before=with_larger_gradients_and_one_spike)
    assert [(event["iteration"], event["to_iteration"]) for event in run.events("rollback")] == [(20, 9)]
    assert run.values("batch_size")[8:11] == [12, 6, 12]
    first = manifests.read(tmp_path / "c/iter_0000009")
    assert (first.flags["lr"], first.progress["updates"]) == (SMALL["lr"], 9)


def test_without_a_folder_to_save_in_it_runs_only_on_one_machine(tmp_path):
    flags = {"config": recipes.write(tmp_path / "r.yaml", SMALL, [{"name": name, "train_iters": 1} for name in "ab"])}
    run = train(flags)
    assert run.values("phase") == ["a", "b"]
    assert "none is kept" in run.output and not os.path.exists(re.search(r"saved (\S+)/iter_", run.output)[1])
    assert "ok: " in command("check", *argv_of(flags))
    assert "give --save" in command("check", *argv_of(flags), "--world-size", 2, status=2)


def test_a_run_without_phases_reads_its_config_once_so_that_may_be_a_pipe():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write("train-iters: 2\n")
        pipe.close()
        assert train(SMALL | {"config": f"/dev/fd/{reading}"}).values("iteration") == [1, 2]


def test_a_restart_makes_up_for_the_evaluation_at_a_boundary(tmp_path):
    flags = with_file(tmp_path, SMALL | {"eval_iters": 1}, [{"name": name, "train_iters": 2} for name in "ab"])
    assert Training(flags, interrupt(Trainer, "score", 1, signal.SIGKILL)).end() == -signal.SIGKILL
    assert [(r["iteration"], r["phase"]) for r in train(flags).records if "valid_loss" in r] == [(2, "a"), (4, "b")]


def test_a_damaged_end_of_a_phase_is_trained_again(tmp_path):
    flags = with_file(tmp_path, SMALL | {"save_interval": 2}, [{"name": name, "train_iters": 3} for name in "ab"])
    losses = train(flags).values("loss")
    for later in (4, 6):
        shutil.rmtree(Folder(tmp_path / "c").checkpoint(later))
    file = next((tmp_path / "c/iter_0000003").glob("*.distcp"))
    file.write_bytes(file.read_bytes()[::-1])
    run = train(flags)
    assert [event["iteration"] for event in run.events("start")] == [1, 4, 3, 4]
    assert run.values("loss") == losses and (tmp_path / "c/iter_0000003.damaged").exists()


def test_what_a_phase_makes_of_rope_holds_for_later_phases_and_branches(recipe, unbroken, tmp_path):
    shared, phases = recipe
    branch = {"branch_from": unbroken[0] / "c", "save": tmp_path / "c"}
    last = recipes.write(tmp_path / "b.yaml", shared | {"rotary_base": 10000}, [phases[3] | {"train_iters": 9}])
    assert prepare(argv_of(branch | {"config": last})).config.model.rotary_base == 50000
    yarn = {"name": "yarn", "seq_length": 48, "position_embedding_type": "yarn", "rotary_scaling_factor": 4}
    stretched = recipes.write(tmp_path / "b.yaml", {"train_iters": 1}, [yarn, {"name": "more"}])
    jobs = prepare_all(partial(prepare, argv_of(branch | {"config": stretched, "ckpt_step": 5})))
    assert [(job.config.model.yarn, job.config.model.yarn_original_max_position_embeddings) for job in jobs] == [
        (True, 12)
    ] * 2


def test_a_command_that_has_rewound_does_so_again_only_for_an_edit_that_needs_it(tmp_path):
    def flags(second_rate, third_rate):
        rates = {"a": 1e-3, "b": second_rate, "c": third_rate}
        return with_file(tmp_path, SMALL, [{"name": name, "train_iters": 1, "lr": lr} for name, lr in rates.items()])

    train(flags(1e-3, 1e-3) | {"exit_interval": 2})
    train(flags(2e-3, 1e-3) | {"exit_interval": 2, "ckpt_step": 1})
    assert prepare(argv_of(flags(2e-3, 5e-3) | {"ckpt_step": 1})).start.point.iteration == 2
    assert prepare(argv_of(flags(3e-3, 1e-3) | {"ckpt_step": 1})).start.point.iteration == 1


@pytest.mark.slow
def test_verify_rehearses_each_phase_and_each_boundary(recipe, tmp_path):
    shared, phases = recipe
    first = phases[1] | {"tensor_model_parallel_size": 2}
    phases = [
        first,
        first | {"name": "more"},
        phases[3] | {"pipeline_model_parallel_size": 2, "rope_type": "yarn", "rotary_scaling_factor": 4},
    ]
    argv = ["verify", "--config", recipes.write(tmp_path / "r.yaml", shared, phases), "--nproc", 2]
    shown = command(*argv)
    assert shown.count("ok: this layout equals one process") == 2
    assert "ok: through 3 phases and their layouts, the recipe equals one process" in shown

    def lose_the_moments():
        real = Checkpoints.begin

        def begin(self):
            progress = real(self)
            if self._job.config.parallel.pp > 1:
                for _, _, tensor in self._trainer.optimizer.state():
                    tensor.zero_()
            return progress

        Checkpoints.begin = begin

    assert "from phase 'chat' on, the recipe differs" in command(*argv, status=1, before=lose_the_moments)
