"""The FLOPs behind the logged TFLOP/s and MFU, and behind the planner's MFU."""

import re

import pytest
import torch

from megatron_ext.backends.local.attention import causal_mask
from tests.harness import DOCUMENTS, LLAMA, argv_of, batches, command, layout, on_ranks, train

WINDOW = 9
# Every second layer has the window.
FLAGS = LLAMA | {"seq_length": 96, "window_size": (WINDOW, 0), "window_attn_skip_freq": 2, "train_iters": 2}
FLAGS |= {"eval_iters": 0}


def counted_from_the_masks(flags):
    """For each step. As causal attention counts as half, so does each pair on an edge of the mask's band."""
    ((rows_of_steps, vocab),) = on_ranks(flags, lambda job, trainer: (batches(job, trainer, 2), job.config.vocab))
    matrices = 4 * (48 * (12 + 2 * 4) * 6 + 12 * 6 * 48 + 3 * 48 * 92) + vocab * 48
    for rows in rows_of_steps:
        documents = torch.zeros(rows.tokens.shape) if rows.documents is None else torch.from_numpy(rows.documents)
        pairs = 0
        for window in (WINDOW, None) * 2:
            band = (causal_mask(96, documents, w, documents.device, False) for w in (window, window and window + 1))
            pairs += (sum(mask.sum().item() for mask in band) - rows.tokens.size) / 2
        yield 3 * (2 * matrices * rows.tokens.size + 4 * 12 * 6 * pairs)


def logged(flags):
    run, ranks = train(flags), flags.get("nproc", 1)
    steps = zip(run.values("tflops_per_rank"), run.values("step_time_s"), strict=True)
    return [tflops * 1e12 * seconds * ranks for tflops, seconds in steps]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("masks", "parallel"),
    [(DOCUMENTS, layout(cp=2, dp=2)), (DOCUMENTS, layout(tp=2, pp=2)), ({}, layout(pp=4))],
    ids=["cp-dp", "tp-pp", "no-masks"],
)
def test_a_step_counts_the_attention_that_its_own_masks_leave(masks, parallel):
    expected = list(counted_from_the_masks(FLAGS | masks))
    assert (expected[0] != expected[1]) == bool(masks)
    assert logged(FLAGS | masks | parallel) == pytest.approx(expected, rel=1e-9)


def test_skipping_attention_does_not_raise_a_plans_mfu_by_the_work_skipped():
    flags = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 8, "seq_length": 131_072, "vocab_size": 999}
    flags |= {"bf16": True, "attention_dropout": 0, "global_batch_size": 1, "mean_document_length": 512}
    output = command("plan", *argv_of(flags), "--reset-attention-mask", "--gpus", 1, "--gpu", "h100")
    speed, mfu = re.search(r"([\d,]+) tokens/s per GPU, MFU (\d+)%", output).groups()
    token = 3 * (8 * (2 * 12 * 1024**2 + 4 * 512 * 1024) + 2 * 1000 * 1024)
    assert int(mfu) == pytest.approx(100 * int(speed.replace(",", "")) * token / 989e12, abs=1)
