"""Tokens on their way to other ranks' experts: what is sent on which link, and the passes that hide it."""

import itertools
import json
import os
import random
import re
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_ext.architecture.feed_forward.experts import ExpertGroups, Router
from megatron_ext.config.resolve import resolve
from megatron_ext.nn.feed_forward import dispatch, experts, router, traffic
from megatron_ext.parallel import pairing
from megatron_ext.runtime import device
from tests.distributed.comparison import assert_equals_one_process
from tests.harness import (
    DROPOUT,
    EP_OVERLAP,
    EXPERTS,
    FULL,
    LLAMA,
    OVERLAPS,
    assert_same_run,
    batches,
    layout,
    on_nodes_of,
    on_ranks,
    train,
)

MOE = LLAMA | EXPERTS | {"train_iters": 3, "micro_batch_size": 1}


@pytest.mark.slow
def test_two_hops_equal_one_process():
    """Three nodes of two ranks, so that no size can stand in for the other."""
    assert_equals_one_process(MOE | layout(dp=6, ep=6, zero=1) | EP_OVERLAP, on_nodes_of(2))


def test_a_token_crosses_the_network_once_for_each_node_and_reaches_a_rank_once():
    def counted(job, trainer):
        sent, routes, rank = Counter(), [], trainer.world.rank
        exchange, route = dist.isend, router.Routing.route

        def counting(rows, group, group_dst):
            sent["node" if dist.get_global_rank(group, group_dst) // 2 != rank // 2 else "rank"] += rows.nbytes
            return exchange(rows, group=group, group_dst=group_dst)

        def noting(*args):
            routes.append(route(*args))
            return routes[-1]

        with mock.patch.object(dist, "isend", counting), mock.patch.object(router.Routing, "route", noting):
            trainer.compute_gradients(*batches(job, trainer, 1), 4, 1)
        for choices in torch.cat([one.experts for one in routes]).tolist():
            owners = {expert // 3 for expert in choices}
            sent["rows for nodes"] += len({owner // 2 for owner in owners} - {rank // 2})
            # The rank that has this one's place in the other node has the token by then.
            sent["rows for ranks"] += sum(owner % 2 != rank % 2 for owner in owners)
        return sent

    flags = MOE | layout(dp=4, ep=4, hidden_size=192, num_layers=2, moe_layer_freq=None, global_batch_size=4)
    sent, there_and_back_twice = sum(on_ranks(flags, counted, on_nodes_of(2)), Counter()), 4 * 192 * 4
    assert 1 < sent["node"] / (sent["rows for nodes"] * there_and_back_twice) < 1.05
    assert 1 < sent["rank"] / (sent["rows for ranks"] * there_and_back_twice) < 1.05


def test_the_overlap_changes_no_bit_even_with_dropout_recomputed():
    flags = MOE | DROPOUT | FULL | OVERLAPS | layout(dp=2, ep=2, zero=1, global_batch_size=6, eval_iters=0)
    assert_same_run(train(flags | EP_OVERLAP), train(flags), 0, 0)


def test_each_transfer_of_a_pair_has_the_other_pass_beside_it():
    def events(job, trainer):
        seen, transfer = [], pairing.transfer

        def noting(work, is_gradient):
            seen.append("B" if is_gradient else "F")
            result = transfer(work, is_gradient)
            seen.append("b" if is_gradient else "f")
            return result

        with mock.patch.object(pairing, "transfer", noting):
            trainer.compute_gradients(*batches(job, trainer, 1), 4, 1)
        return "".join(seen)

    flags = MOE | EP_OVERLAP | layout(dp=2, ep=2, num_layers=2, moe_layer_freq=None, global_batch_size=4)
    # A capital begins a transfer, and its small letter ends it. The first and the last pass have no partner.
    assert set(on_ranks(flags, events)) == {"Ff" * 4 + "BF" + "bBfF" * 3 + "bf" + "Bb" * 4}


@pytest.mark.slow
@pytest.mark.parametrize("place", ["forward", "backward", "transfer"])
def test_a_failure_in_a_pair_ends_the_job_with_its_own_cause(place):
    def plant():
        owner, name = {
            "forward": (experts.LocalExperts, "forward"),
            "backward": (experts.Permute, "backward"),
            "transfer": (dispatch._Way, "back"),
        }[place]
        real = getattr(owner, name)

        def failing(*args):
            if pairing.is_paired() and dist.get_rank() == 1:
                raise ValueError("planted")
            return real(*args)

        setattr(owner, name, failing)

    output = train(MOE | EP_OVERLAP | layout(dp=2, ep=2), status=1, before=plant).output
    assert "ValueError: planted" in output


def test_the_overlap_gets_more_than_one_hardware_queue():
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"):
        device.configure(resolve(MOE | EP_OVERLAP | layout(tp=2, sp=True, ep=2)))
        assert "CUDA_DEVICE_MAX_CONNECTIONS" not in os.environ


@pytest.mark.slow
def test_a_profile_has_both_passes_of_a_pair_and_counts_their_waits_as_idle(tmp_path):
    def slow_down():
        real = traffic.Hop.start
        traffic.Hop.start = lambda *args: time.sleep(0.02) or real(*args)

    flags = {"profile": True, "profile_step_start": 1, "profile_step_end": 2, "profile_dir": tmp_path}
    output = train(MOE | EP_OVERLAP | layout(dp=2, ep=2, global_batch_size=6) | flags, before=slow_down).output
    assert re.search(r"trace in \S+\s+idle: ", output)
    names = Counter(event["name"] for event in json.loads(next(tmp_path.iterdir()).read_text())["traceEvents"])
    assert names["megatron_ext::to_experts"] == names["megatron_ext::gradient_to_experts"] == 3 * 3


@pytest.mark.parametrize("groups", [None, ExpertGroups(4, 2, 2)])
def test_the_share_of_tokens_that_reach_a_rank_is_that_of_random_routes(groups):
    draw, routes = random.Random(0), []
    for _ in range(4000):
        allowed = [range(8 * n, 8 * n + 8) for n in (draw.sample(range(4), 2) if groups else range(4))]
        routes.append(draw.sample(list(itertools.chain(*allowed)), 5))
    described = Router(32, 5, True, True, 1, groups, False)
    for parts in (1, 2, 4, 16):
        reached = sum(len({expert * parts // 32 for expert in route}) for route in routes) / len(routes) / parts
        assert described.share_reaching(parts) == pytest.approx(reached, rel=0.02)


@pytest.mark.slow
def test_the_watchdog_shows_where_the_backward_pass_of_a_pair_is_stuck():
    def plant():
        real = experts.Permute.backward

        def dawdling(*args):
            time.sleep(600 * (pairing.is_paired() and dist.get_rank() == 1))
            return real(*args)

        experts.Permute.backward = dawdling

    flags = MOE | EP_OVERLAP | layout(dp=2, ep=2, distributed_timeout_minutes=0.1)
    output = train(flags, status=1, before=plant).output
    assert re.search(r"rank 1 on \S+ is stuck at:.*in dawdling.*rank 0 on \S+ is waiting at:", output, re.DOTALL)
