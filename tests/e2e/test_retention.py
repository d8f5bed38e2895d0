"""What was saved to be kept stays, a branch keeps what it needs, and a folder has one writer."""

import errno
import os
import shutil

import pytest
import torch

from megatron_ext.checkpoint import lock, retention, tensors
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.pieces import Piece
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import FLAGS
from megatron_ext.job import prepare
from tests.e2e.test_faults import spoil
from tests.harness import GPT, ROOT, Training, argv_of, assert_same_run, command, layout, refusal, train

STEADY = GPT | {"num_layers": 1, "lr_decay_style": "constant", "eval_iters": 0}
ENDLESS = {"train_iters": 10**6}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def own(folder):
    return STEADY | {"load": folder, "save": folder}


def kept(folder):
    return Folder(folder).iterations()[::-1]


def test_milestones_outlast_every_later_flag():
    train(own("c") | {"save_interval": 1, "save_retain_interval": 2, "train_iters": 7})
    assert kept("c") == [2, 4, 6, 7]
    train(own("c") | {"save_retain_interval": 5, "train_iters": 11, "keep_checkpoints": 2})
    assert kept("c") == [2, 4, 6, 10, 11]
    train(own("c") | {"no_save_retain_interval": True, "keep_checkpoints": 1, "train_iters": 16})
    assert kept("c") == [2, 4, 6, 10, 16]
    assert command("inspect", "c").count("kept as a milestone") == 4
    assert "multiple of --save-interval" in refusal(own("c") | {"save_interval": 3, "save_retain_interval": 4})


def test_a_milestone_that_skips_put_off_is_still_one():
    flags = own("c") | {"save_interval": 2, "save_retain_interval": 4, "train_iters": 11}
    train(flags, before=spoil(lambda iteration, _: iteration in (4, 5, 6), float("nan")))
    assert kept("c") == [7, 8, 11]


def test_a_limit_that_comes_later_leaves_what_was_saved_without_it_and_what_the_user_marks():
    train(own("c") | {"save_interval": 1, "train_iters": 2})
    assert (
        "leaves the 2 checkpoints saved without it"
        in train(own("c") | {"keep_checkpoints": 1, "train_iters": 4}).output
    )
    (Folder("c").checkpoint(4) / "KEEP").touch()
    train(own("c") | {"train_iters": 7})
    assert kept("c") == [1, 2, 4, 7]


def test_a_released_checkpoint_is_kept_as_the_flags_of_its_time_say():
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", "c")
    train({"load": "c", "save": "c", "save_interval": 1, "keep_checkpoints": 1, "exit_interval": 7})
    assert kept("c") == [4, 7]


def test_without_an_interval_a_run_saves_by_the_clock_and_those_saves_replace_each_other():
    assert [resolve(flags).checkpoint.clock_minutes for flags in ({}, {"save_interval": 5})] == [30, None]
    flags = own("c") | layout(dp=2) | {"metrics_file": "m.jsonl"}
    run = train(flags | {"save_interval_in_mins": 1e-6, "save_interval": 4, "exit_interval": 7})
    assert (run.output.count("saved c/"), kept("c")) == (7, [4, 6, 7])
    run = train(flags | {"ckpt_step": 6})
    assert kept("c") == [4, 8, 9, 10]
    assert_same_run(run, train(STEADY | layout(dp=2)), loss=0, norm=0)


@pytest.fixture
def branch():
    """One that was killed before its first save. Its parent keeps one checkpoint."""
    train(own("main") | {"save_interval": 2, "keep_checkpoints": 1, "train_iters": 4})
    flags = {"branch_from": "main", "save": "b", "save_interval": 10**6} | ENDLESS
    Training(flags).reach(5).kill()
    return flags


def test_a_branch_point_is_kept_until_the_branch_has_saved(branch):
    train(own("main") | {"train_iters": 8})
    assert kept("main") == [4, 8] and f"for the branch in {os.getcwd()}/b" in command("inspect", "main")
    assert train(branch | {"exit_interval": 6}).values("iteration")[0] == 5
    train(own("main") | {"train_iters": 10})
    assert kept("main") == [10]


def test_a_branch_finds_its_own_start_after_its_parent_has_rewound_or_moved():
    train(own("main") | {"save_interval": 2, "train_iters": 4})
    branch = {"branch_from": "main", "save": "b", "save_interval": 10**6} | ENDLESS
    Training(branch).reach(5).kill()
    train(own("main") | {"ckpt_step": 2, "train_iters": 4, "lr": 1e-5})
    assert prepare(argv_of(branch)).config.schedule.lr == STEADY["lr"]
    os.rename("main", "moved")
    train(own("main") | {"train_iters": 4})
    assert "no longer has iteration 4 of run" in refusal(branch)
    assert str(prepare(argv_of(branch | {"branch_from": "moved"})).start.path) == "moved/iter_0000004.superseded"


def test_a_branch_with_a_checkpoint_of_its_own_goes_on_whatever_lies_in_its_parents_place(branch):
    train(branch | {"exit_interval": 6})
    shutil.rmtree("main")
    train(own("main") | {"train_iters": 1, "seed": 5})
    assert str(prepare(argv_of(branch)).start.path) == "b/iter_0000006"
    os.rename("main", "stranger")
    assert "giving --load b in place of --branch-from" in refusal(branch | {"branch_from": "stranger"})


def test_a_branch_that_has_saved_nothing_is_not_taken_for_an_empty_folder(branch):
    assert "that has saved nothing yet; give that branch's own command" in refusal(own("b"))
    assert "--load" not in refusal(branch | {"ckpt_step": 2})


def test_a_branch_from_a_damaged_checkpoint_can_start_from_another():
    train(own("main") | {"save_interval": 2, "train_iters": 4})
    (Folder("main").checkpoint(4) / "__0_0.distcp").write_bytes(b"")
    branch = {"branch_from": "main", "save": "b", "train_iters": 5}
    assert "give another with --ckpt-step" in train(branch, status=2).output
    assert train(branch | {"ckpt_step": 2}).values("iteration")[0] == 3
    assert not retention.marks(Folder("main").checkpoint(4))


def test_a_branch_that_cannot_mark_its_parent_saves_at_once():
    def parent_is_read_only():
        def refuse(*_):
            raise OSError(errno.EROFS, "Read-only file system")

        retention.write_atomically = refuse

    train(own("main") | {"train_iters": 2})
    Training({"branch_from": "main", "save": "b"} | ENDLESS, parent_is_read_only).reach(3).kill()
    assert kept("b") == [2]


def test_a_branch_rolls_back_to_where_it_began_with_or_without_a_stop():
    train(own("main") | {"train_iters": 4})
    flags = {"branch_from": "main", "spike_factor": 50, "skip_patience": 2, "save_interval": 20, "train_iters": 10}

    def bad_batches():
        seen = []
        spoil(lambda iteration, _: iteration in (7, 8) and not seen.append(iteration) and len(seen) < 3, float("nan"))()

    unbroken = train(flags | {"save": "a"}, before=bad_batches)
    assert [event["to_iteration"] for event in unbroken.events("rollback")] == [4]
    flags |= {"save": "b", "metrics_file": "m.jsonl"}
    train(flags | {"exit_interval": 6})
    assert_same_run(train(flags, before=bad_batches), unbroken, loss=0, norm=0)
    assert not retention.marks(Folder("main").checkpoint(4))


@pytest.mark.parametrize(
    "change", [{"lr": 1e-4}, {"optimizer": "muon", "no_load_optim": True}], ids=["rate", "optimizer"]
)
def test_a_rollback_to_an_earlier_starts_checkpoint_keeps_what_this_start_has_changed(change):
    train(own("c") | {"save_interval": 4, "spike_factor": 50, "skip_patience": 2, "exit_interval": 4})
    flags = {"load": "c", "save": "c"} | change
    run = train(flags | {"exit_interval": 6}, before=spoil(lambda iteration, _: iteration in (5, 6), float("nan")))
    assert "stopped after iteration 4" in run.output
    further = train(flags | {"lr": None})
    assert (further.values("lr"), further.values("skipped_total")[-1]) == ([change.get("lr", 2e-3)] * 6, 2)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("locked", [None, True], ids=["no-locks", "locks-within-a-node"])
def test_a_second_job_stays_out_where_locks_do_not_reach_it_and_a_dead_one_is_succeeded(locked):
    def on_another_node():
        lock.try_lock, lock.this_kernel, lock._RENEWAL_SECONDS = lambda file: locked, lambda: f"{os.getpid()}.", 0.1

    first = Training(own("c") | ENDLESS, on_another_node).reach(1)
    (partial := Folder("c").partial(9)).mkdir()
    assert f"in use by another job (process {first.pid}" in train(own("c"), status=2, before=on_another_node).output
    assert partial.exists()
    first.kill()
    train(own("c"), before=on_another_node)
    assert (kept("c"), partial.exists()) == ([10], False)


def test_a_job_whose_lease_was_taken_saves_nothing_more():
    def lose_the_lease():
        real = Folder.lock
        Folder.lock = lambda folder, *rest: (real(folder, *rest), (folder.path / ".lease").write_text("process 1 on x"))

    assert "another job (process 1 on x) has taken it over" in train(own("c"), status=1, before=lose_the_lease).output
    assert kept("c") == []


def test_only_the_urls_of_objects_are_taken_and_only_where_they_work():
    for name, flag in ((name, flag) for name, flag in FLAGS.items() if flag.path):
        url = "ftp://lab/x" if flag.remote else "s3://lab/x"
        assert f"{url} is a URL" in refusal(GPT | {name: url}), name
    for argv in (("average", "a", "b", "--save"), ("import-hf", "a", "--save"), ("inspect",)):
        assert "is a URL" in command(*argv, "ftp://lab/x", status=2)
    for argv in (("verify", "--write"), ("export-hf", "a", "--output")):
        assert "is a URL" in command(*argv, "gs://lab/x", status=2)
    assert os.listdir() == []


def test_reading_one_experts_matrix_looks_only_at_its_own_boxes(tmp_path, monkeypatch):
    whole = torch.arange(6 * 20 * 4 * 2.0).view(6, 20, 4, 2)
    halves = [(layer, first, row) for layer in range(6) for first in range(0, 20, 2) for row in (0, 2)]
    pieces = (Piece("w", whole.shape, (i, j, k, 0), whole[i : i + 1, j : j + 2, k : k + 2]) for i, j, k in halves)
    stored, _ = tensors.write_pieces(tmp_path / "t", pieces)
    (tmp_path / tensors.INDEX).write_bytes(tensors.index_files(stored, 0)[tensors.INDEX])
    compared, real = [], tensors.np.minimum
    monkeypatch.setattr(tensors.np, "minimum", lambda corners, end: compared.append(len(corners)) or real(corners, end))
    slabs = [slab.data for slab in tensors.Reader(tmp_path).slabs("w")]
    assert torch.equal(torch.cat(slabs).view_as(whole), whole) and set(compared) == {2}
