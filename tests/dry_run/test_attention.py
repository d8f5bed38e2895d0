"""Each kind of input on which SDPA or Transformer Engine would keep tokens × tokens values."""

import os
import sys

import pytest
import torch
from torch.nn.attention import register_flash_attention_impl

from megatron_ext.backends.local import varlen
from megatron_ext.planner import hardware, memory
from tests.dry_run.checks import (
    FUSED_ATTENTION,
    assert_compiled_once,
    assert_fused_attention,
    assert_one_host_wait,
    assert_sound,
    attends_by_te,
)
from tests.dry_run.models import BF16, COMPILED, LATENT, LLAMA, TE, long_documents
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


DEEPSEEKS_HEADS = LATENT | {"qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}
# A GPU's memory is then mostly what attention keeps.
LONG = {"seq_length": 4096, "num_layers": 32, "num_attention_heads": 16, "global_batch_size": 2}
KERNELS = {
    "h100": ({}, "h100-80gb", "cudnn"),
    "b200": ({}, "b200-180gb", "cudnn"),
    "h100-latent": (DEEPSEEKS_HEADS, "h100-80gb", "cudnn"),
    "b200-latent-cp2": (DEEPSEEKS_HEADS | layout(cp=2), "b200-180gb", "cudnn"),
    "h100-latent-dropout-cp2": (DEEPSEEKS_HEADS | layout(cp=2, attention_dropout=0.1), "h100-80gb", "flash_"),
    "a100-latent": (DEEPSEEKS_HEADS, "a100-80gb", "flash_"),
    "l40s-window": (WINDOW, "l40s-48gb", "flash_"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_card_gets_its_fastest_kernel_and_keeps_what_is_planned(name):
    flags, card, kernel = KERNELS[name]
    rank = rehearse_alone(LLAMA | BF16 | LONG | flags, 0, flags.get("nproc", 1), before=on(card))
    assert {found[0] for one in rank.steps[-1].kernels if (found := FUSED_ATTENTION.search(one))} == {kernel}
    planned = memory.fullest(rank.config, hardware.Machine(hardware.find(card))).total
    assert planned == pytest.approx(rank.peak_bytes[-1], rel=0.05)


def test_documents_on_an_a100_need_no_mask_and_no_graph_for_each_number_of_them(tmp_path):
    def count_documents():
        on("a100-80gb")()
        real = varlen.texts_of
        varlen.texts_of = lambda boundaries, window: counts.add(boundaries.texts) or real(boundaries, window)

    counts, flags = set(), LLAMA | BF16 | COMPILED | long_documents(tmp_path) | {"num_layers": 1, "seq_length": 1024}
    rank = rehearse_alone(flags, 0, 1, before=count_documents, look=lambda _: counts)
    assert len(rank.seen) > 2
    assert not any("triton_tem_" in name for name in rank.trace.kernels)
    assert_compiled_once(rank, 2)
    assert_fused_attention(rank)
    assert_one_host_wait(rank)


@pytest.mark.parametrize("works", [True, False])
def test_an_h100_takes_flash_attention_4_if_it_is_installed_and_works(tmp_path, works):
    """Its own kernels cannot start on the null device, so PyTorch's stand in for them."""

    def install():
        (tmp_path / "flash_attn_4-4.0.dist-info").mkdir()
        sys.path.append(str(tmp_path))
        if works:
            register_flash_attention_impl("FA4", register_fn=lambda: None)

    flags = LLAMA | BF16 | WINDOW | {"num_layers": 1}
    rank = rehearse_alone(flags, 0, 1, before=install)
    assert any("flash_" in name for name in rank.steps[-1].kernels) == works
    assert ("FA4 is installed, but fails" in rank.output) != works
    assert_fused_attention(rank)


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
