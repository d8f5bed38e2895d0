"""Each kind of input on which SDPA or Transformer Engine would keep tokens × tokens values."""

import os

import pytest
import torch

from megatron_ext.planner import hardware
from tests.dry_run.checks import assert_fused_attention, assert_one_host_wait, assert_sound, attends_by_te
from tests.dry_run.models import BF16, LATENT, LLAMA, TE
from tests.dry_run.rehearsal import rehearse, rehearse_alone
from tests.harness import DOCUMENTS, layout
from tests.processes import Process

INPUTS = {
    "fp32-dropout": {"attention_dropout": 0.1},
    "fp32-odd-heads": {"kv_channels": 6},
    "bf16-odd-heads": BF16 | {"kv_channels": 20},
    "bf16-256": BF16 | {"kv_channels": 256},
    "bf16-wide-heads": BF16 | {"kv_channels": 320},
    "bf16-odd-sequence": BF16 | {"seq_length": 37},
}


def test_a_window_over_a_long_sequence_holds_no_mask_of_tokens_by_tokens():
    tokens = 2**16
    flags = LLAMA | BF16 | {"window_size": (127, 0), "seq_length": tokens, "num_layers": 1}
    rank = rehearse_alone(flags | {"micro_batch_size": 1, "global_batch_size": 1}, 0, 1)
    assert_fused_attention(rank)
    assert max(rank.peak_bytes) < tokens**2 / 3


@pytest.mark.parametrize("kind", [{}, TE], ids=["ours", "te"])
@pytest.mark.parametrize("name", INPUTS)
def test_attention_is_fused(name, kind):
    assert_sound(rehearse(LLAMA | INPUTS[name] | kind))


def on(card):
    return lambda: os.environ.update(NULL_DEVICE_CARD=card)


WINDOW = {"window_size": (15, 0)}
BY_TE = {
    "windows": (WINDOW, "h100-80gb", True),
    "documents-and-windows-cp2": (DOCUMENTS | WINDOW | layout(cp=2), "h100-80gb", True),
    "gathered-keys": (WINDOW | layout(cp=2, cp_comm_type="allgather"), "h100-80gb", True),
    "latent": (LATENT, "h100-80gb", True),
    "documents-on-an-a100": (DOCUMENTS, "a100-80gb", False),
}


@pytest.mark.parametrize("name", BY_TE)
def test_transformer_engine_attends_itself_where_it_has_a_kernel(name):
    flags, card, has_kernel = BY_TE[name]
    flags = LLAMA | BF16 | TE | flags | {"num_layers": 1}
    rank = rehearse_alone(flags, 0, flags.get("nproc", 1), before=on(card), look=attends_by_te)
    assert rank.seen == {has_kernel}
    assert_fused_attention(rank)
    assert_one_host_wait(rank)


def test_a_short_sequence_with_groups_does_not_get_the_kernel_for_decoding():
    flags = LLAMA | BF16 | DOCUMENTS | {"num_layers": 1, "num_attention_heads": 8, "num_query_groups": 2}
    assert_fused_attention(rehearse_alone(flags, 0, 1))


def test_wide_heads_with_a_window_fit_the_shared_memory_of_an_l40s():
    flags = LLAMA | BF16 | {"num_layers": 1, "kv_channels": 256, "seq_length": 256, "window_size": (63, 0)}
    assert_fused_attention(rehearse_alone(flags, 0, 1, before=on("l40s-48gb")))


@pytest.mark.parametrize("card", [card for card in hardware.KNOWN if not card.startswith("mi")])
def test_the_null_device_can_be_each_nvidia_card_of_the_planner(card):
    def describe():
        gpu, properties = hardware.find(card), torch.cuda.get_device_properties(0)
        assert properties.total_memory / 2**30 == pytest.approx(gpu.memory_gib, rel=0.02)
        assert ((properties.major, properties.minor) >= (8, 9)) == bool(gpu.fp8_tflops)
        torch.ones(10**5, dtype=torch.int64, device="cuda").cumsum(0).sort()

    Process(describe, on(card)).wait()
