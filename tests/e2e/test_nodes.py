"""What a job needs of its nodes: an interface that the others reach, and enough open files."""

import resource

import pytest

from benchmarks.network import TwoNodes
from megatron_ext.training.trainer import Trainer
from tests import namespace
from tests.harness import GPT, argv_of, command, layout, one_process, train


@pytest.mark.slow
def test_two_nodes_meet_though_their_names_lead_to_no_shared_network(monkeypatch):
    """In each namespace the host's name gives loopback, or an address that is not there."""
    namespace.require("taskset")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with TwoNodes() as nodes:
        records, _ = nodes.train(GPT)
        assert nodes.sent_bytes > 10**6
    losses = [record["loss"] for record in records if "loss" in record]
    assert losses == pytest.approx(one_process(GPT).values("loss"), rel=1e-5)


def limit_files(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_each_rank_may_open_as_many_files_as_the_hard_limit_allows():
    clear = Trainer.clear

    def limit_and_report():
        limit_files(100, 900)()
        Trainer.clear = lambda self: print(resource.getrlimit(resource.RLIMIT_NOFILE)) or clear(self)

    assert train(GPT | layout(dp=2, train_iters=1), before=limit_and_report).output.count("(900, 900)") == 2


def test_a_hard_limit_that_rank_0_would_pass_is_refused():
    flags = argv_of(GPT | {"global_batch_size": 3 * 256})
    output = command("check", *flags, "--world-size", 256, status=2, before=limit_files(1024, 1024))
    assert "rank 0 of 256 needs 1,536 open files, and the hard limit here (`ulimit -Hn`) is 1,024" in output
    assert "ok:" in command("check", *flags, "--world-size", 256, before=limit_files(1024, 2048))
    assert "needs 1,536 open files" in command("train", *flags, "--nproc", 256, status=2, before=limit_files(999, 999))
