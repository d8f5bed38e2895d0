"""The comparison with one process must find each of these, and name a tensor that it spoils."""

from unittest import mock

import pytest

from megatron_ext.backends.local import overlap
from megatron_ext.mcore import buffers
from megatron_ext.nn.feed_forward import router
from megatron_ext.optim import owners
from megatron_ext.parallel import context
from megatron_ext.parallel.step_metrics import StepMetrics
from megatron_ext.parallel.zero.ownership import Ownership
from tests.distributed.comparison import assert_equals_one_process
from tests.harness import CLIPPED, EXPERTS, GPT, LLAMA, MAMBA, MUON, UNTIED, layout


def no_sum_of_replicas():
    Ownership.sum_gradients = lambda *_: None


def causal_from_the_first_key():
    context.GatheringKeys.mask = lambda *_: [None, None]


def no_exchange_of_heads():
    context._all_to_all = lambda parts, group: parts.clone()


def pieces_go_round_the_wrong_way():
    swap = overlap._swap
    overlap._swap = lambda outgoing, incoming, distance, group: swap(outgoing, incoming, -distance, group)


def experts_summed_among_all_ranks():
    mark = buffers.mark
    buffers.mark = lambda parameter, of_experts, shared: mark(parameter, False, shared)


def load_counted_on_one_rank():
    router.sum_for_all = lambda counts, group: counts


def slices_joined_in_the_wrong_order():
    owners._joined = lambda slices, weight, ranks: slices.view(-1, *weight.shape)
    owners._cut = lambda whole, weight, ranks: whole.flatten()


def largest_logit_of_one_rank():
    put = StepMetrics._put_largest

    def alone(*arguments):
        with mock.patch("torch.distributed.all_reduce"):
            put(*arguments)

    StepMetrics._put_largest = staticmethod(alone)


FAULTS = {
    "scan": (no_exchange_of_heads, LLAMA | MAMBA | layout(cp=2, hybrid_layer_pattern="M-M-"), "the gradient of"),
    "prediction": (
        no_sum_of_replicas,
        LLAMA | UNTIED | layout(pp=2, mtp_num_layers=1),
        "the gradient of embedding.word_embeddings",
    ),
    "clip": (largest_logit_of_one_rank, LLAMA | CLIPPED | layout(tp=2), "^(loss|max_attention_logit)"),
    "norms": (no_sum_of_replicas, GPT | layout(tp=2, sp=True), r"the gradient of \S*(layer_?norm|bias)"),
    "tied": (no_sum_of_replicas, GPT | layout(pp=2), "the gradient of embedding.word_embeddings"),
    "allgather": (causal_from_the_first_key, LLAMA | layout(cp=2, cp_comm_type="allgather"), "the gradient of"),
    "a2a": (no_exchange_of_heads, LLAMA | layout(cp=2, cp_comm_type="a2a"), "the gradient of"),
    "overlap": (pieces_go_round_the_wrong_way, GPT | layout(tp=3, sp=True, tp_comm_overlap=True), "the gradient of"),
    "ep": (experts_summed_among_all_ranks, LLAMA | EXPERTS | layout(dp=2, ep=2), "the gradient of mlp.experts"),
    "balance": (load_counted_on_one_rank, LLAMA | EXPERTS | layout(tp=2, sp=True), "the gradient of mlp.router"),
    # The first gradients are right, and the update is not.
    "muon": (slices_joined_in_the_wrong_order, GPT | MUON | layout(tp=2), "^loss"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_is_found(name):
    fault, flags, message = FAULTS[name]
    with pytest.raises(AssertionError, match=message):
        assert_equals_one_process(flags | {"global_batch_size": 6, "eval_iters": 0}, fault)
