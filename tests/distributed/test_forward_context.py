"""A plugin's parts that look along a sample through their context, that wrap one of ours, or that stand alone."""

import numpy as np
import pytest
import torch

from megatron_ext.architecture import architecture_of
from megatron_ext.backends.boundaries import Boundaries
from megatron_ext.config.resolve import resolve
from megatron_ext.data.loader import make_rows
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.inputs import microbatches
from megatron_ext.parallel.context import GatheringKeys, Sequences
from tests.distributed.comparison import assert_equals_one_process, assert_same, measure, reference_of
from tests.harness import (
    DOCUMENTS,
    EXPERTS,
    FULL,
    LLAMA,
    MEGATRON,
    OVERLAPS,
    ROOT,
    argv_of,
    batches,
    command,
    layout,
    on_ranks,
    step,
    train,
)

CONVOLUTION, SCAN = ROOT / "examples/convolution.py", ROOT / "tests/plugins/scan.py"
# With so few tokens, many of the random ones end a document.
MODEL = LLAMA | DOCUMENTS | {"plugin": (CONVOLUTION, SCAN), "vocab_size": 6, "global_batch_size": 6, "lr": 3e-4}
ZIGZAG = {"cp_comm_type": "allgather"}
LAYOUTS = {
    "tp2sp-cp2": layout(tp=2, sp=True, cp=2, zero=1, **OVERLAPS),
    "tp2-cp2-zigzag-megatron": layout(tp=2, cp=2) | ZIGZAG | MEGATRON,
    "cp3-heads-do-not-divide": layout(cp=3, zero=3) | ZIGZAG,
    "experts-pp2-ep2-zero3": EXPERTS | FULL | layout(pp=2, cp=2, ep=2, zero=3),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_they_equal_one_process(name):
    """The comparison includes what the scan records."""
    assert "scan_input" in assert_equals_one_process(MODEL | LAYOUTS[name]).run.events("start")[0]["terms"]


def test_a_recorded_value_is_the_mean_over_the_steps_tokens():
    def both(job, trainer):
        seen = []
        trainer.stages[0].blocks["2"].self_attention.up.register_forward_hook(lambda *call: seen.append(call[2]))
        trainer.score(rows := batches(job, trainer, 1)[0])
        seen.clear()
        return step(trainer, rows).terms["scan_input"], torch.cat(seen).square().mean().item()

    ((recorded, expected),) = on_ranks(MODEL, both)
    assert recorded == pytest.approx(expected, rel=1e-6)


INNER, PLACED = "        return weights.inner", "attention=Convolved(block.attention, flags.hidden_size, flags.taps)"
# What is replaced in the example, by what, the exit status, and the message.
SLIPS = {
    "one-key-twice": ("(block.attention,", "(Convolved(block.attention, 48, 2),", 2, "saved as self_attention.taps"),
    "unlisted-record": (INNER, f"        context.record('x', hidden)\n{INNER}", 1, "list that name"),
    "taken-name": ("    taps: int\n", "    taps: int\n    records = ('loss',)\n", 2, "'loss', which is a field"),
    "no-branch": (PLACED, "attention=None, feed_forward=None", 2, "neither attention nor feed_forward"),
    "nothing-to-wrap": ("(block.attention,", "(None,", 2, "must wrap a Part"),
    "weights-overridden": ("def own_weights", "def weights", 2, "lists its weights in own_weights"),
    "inner-called-directly": ("weights.inner(", "self.inner.forward(weights, ", 1, "by weights.inner("),
    "broadcast-result": ("]), context)", "]), context)[..., :1]", 1, "Convolved gives [36, 1, 1]"),
    "tokens-lost": ("return total", "return total[:, 1:]", 1, "a function in over_samples gives [3, 11, 48]"),
    "weight-as-input": ("weights=[weights.taps]", "weights.taps", 1, "as an input of over_samples"),
    "bare-weight": ("[weights.taps]", "weights.taps", 1, "give a list"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_gets_one_message(tmp_path, name):
    old, new, status, message = SLIPS[name]
    (plugin := tmp_path / "slip.py").write_text(CONVOLUTION.read_text().replace(old, new))
    output = train(LLAMA | {"plugin": plugin}, status).output
    assert message in output and "Traceback" not in output


def test_tokens_left_in_the_order_of_the_ranks_would_be_noticed():
    def unordered():
        GatheringKeys._by_rank = Sequences._by_rank

    with pytest.raises(AssertionError, match="the gradient of"):
        assert_equals_one_process(MODEL | layout(cp=2) | ZIGZAG, unordered)


def test_the_convolution_and_the_scan_equal_plain_ones_on_each_document_alone():
    tokens = np.random.RandomState(0).randint(0, 7, (3, 13))

    def compare(job, trainer):
        (stage,), rows = trainer.stages, make_rows(tokens, 6, job.config.data)
        (batch,), hidden = microbatches(rows, 1, job.config, trainer.world.device), torch.randn(36, 1, 48)
        context = stage.contexts.of(batch, training=False).for_block(stage.architecture.blocks[2])
        convolved, scan = stage.blocks["0"].self_attention, stage.blocks["2"].self_attention
        convolved.inner.forward = lambda x, context: x
        expected = [], []
        for text in hidden[:, 0].split(rows.attended_lengths()):
            kernel = convolved.taps.flip(1)[:, None]
            expected[0].append(text + torch.conv1d(text.T, kernel, padding=2, groups=48)[:, : len(text)].T)
            state = 0
            for value in (text @ scan.up.weight.T).view(len(text), 4, -1):
                state = state * (-scan.rate).exp()[:, None] + value
                expected[1].append(scan.down.weight @ state.flatten()[:, None])
        assert len(expected[0]) > 5
        torch.testing.assert_close(convolved(hidden, context)[:, 0], torch.cat(expected[0]))
        torch.testing.assert_close(scan(hidden, context)[:, 0], torch.cat(expected[1], dim=1).T)
        return True

    assert all(on_ranks(MODEL, compare))


def test_a_part_is_told_positions_texts_and_the_loss_mask_on_a_middle_stage_too():
    def told(job, trainer):
        seen, real = [], ForwardContext.for_block
        ForwardContext.for_block = lambda context, block: (seen.append(context), real(context, block))[1]
        trainer.score(make_rows(np.tile(np.arange(13) % 7, (3, 1)), 6, job.config.data) if trainer.reads_data else None)
        return [getattr(seen[-1], name).tolist() for name in ("positions", "loss_mask", "cu_seqlens", "offsets")]

    flags = LLAMA | {"plugin": CONVOLUTION, "eod_mask_loss": True, "num_layers": 3, "global_batch_size": 3}
    places, mask = [list(range(12))] * 3, [[1] * 6 + [0] + [1] * 5] * 3
    assert on_ranks(flags | layout(pp=3), told) == [[places, mask, [0, 12, 24, 36], places]] * 3


def test_a_wrapper_that_adds_nothing_changes_no_key_no_cost_and_no_value():
    plain = LLAMA | EXPERTS | {"global_batch_size": 6}
    wrapped = plain | {"plugin": SCAN, "scan_heads": 0}
    assert_same(measure(wrapped), reference_of(plain))
    first, second = (
        architecture_of(resolve(flags, vocab=203)) for flags in (plain, wrapped | {"plugin": (str(SCAN),)})
    )
    assert second.has_plugin_parts
    assert (first.shapes, first.flops_per_token) == (second.shapes, second.flops_per_token)


@pytest.mark.slow
def test_plan_and_verify_know_them():
    flags = argv_of(MODEL | EXPERTS | {"plugin": CONVOLUTION})
    assert "layouts fit" in command("plan", *flags, "--gpus", 2, "--gpu", "h100")
    command("verify", *argv_of(MODEL | EXPERTS | layout(tp=2, sp=True, cp=2)))

    def offsets_in_the_sample():
        Boundaries.offsets = property(lambda self: torch.arange(self.length).expand(self.samples, -1))

    assert "lets a token see earlier documents" in command("verify", *flags, status=1, before=offsets_in_the_sample)
