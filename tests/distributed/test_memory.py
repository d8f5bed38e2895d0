"""What ZeRO stages, bf16 moments and recomputation save, and what they leave as it was."""

import resource

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.activations import peak_saved_bytes
from megatron_ext.architecture import architecture_of
from megatron_ext.job import prepare
from megatron_ext.optim import adamw
from megatron_ext.parallel.zero.interface import storage_bytes
from megatron_ext.training.trainer import Trainer
from tests.harness import (
    BF16_MOMENTS,
    DROPOUT,
    FULL,
    GPT,
    SELECTIVE,
    argv_of,
    assert_same_run,
    batches,
    layout,
    model_of,
    on_ranks,
    one_process,
    step,
    train,
)


@pytest.mark.slow
def test_bf16_moments_stay_close_whatever_the_batching():
    flags = GPT | BF16_MOMENTS | {"adam_beta2": 0.95}
    reference = one_process(flags)
    assert "too close to 1" not in reference.output
    assert reference.values("loss") != one_process(GPT | {"adam_beta2": 0.95}).values("loss")
    assert_same_run(reference, one_process(GPT | {"adam_beta2": 0.95}), loss=5e-4, norm=1e-2)
    assert_same_run(train(flags | layout(dp=2, zero=3)), reference, loss=1e-4, norm=2e-3)
    assert_same_run(train(flags, before=lambda: setattr(adamw, "_WIDENED", 1024)), reference)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "parallel",
    [
        layout(tp=2),
        {},
        layout(tp=2, pp=2, sp=True),
        layout(dp=2, zero=3),
    ],
    ids=["tp", "alone", "sp-pp", "zero3"],
)
def test_recomputation_changes_nothing_with_dropout(parallel):
    flags = GPT | DROPOUT | parallel | {"train_iters": 3, "eval_iters": 0, "micro_batch_size": 6}
    reference = train(flags)
    assert reference.values("loss") != one_process(model_of(flags) | {"attention_dropout": 0}).values("loss")
    for recompute in (SELECTIVE, FULL | {"recompute_num_layers": 3}, FULL | {"recompute_method": "block"}):
        assert_same_run(train(flags | recompute), reference, loss=1e-6, norm=1e-6)


DEEP = GPT | {"num_layers": 12, "hidden_size": 96, "train_iters": 1, "eval_iters": 0, "micro_batch_size": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "options", "bytes_per_parameter"),
    [
        (0, {}, 16),
        (0, {"bf16": True}, 18),
        (1, {}, 8 + 8 / 4),
        (1, {"bf16": True}, 6 + 12 / 4),
        (2, {}, 4 + 16 / 4),
        (2, {"bf16": True}, 2 + 16 / 4),
        (3, {}, 16 / 4),
        (3, {"bf16": True}, 16 / 4),
        (3, {"bf16": True, **BF16_MOMENTS}, 12 / 4),
    ],
)
def test_state_bytes(stage, options, bytes_per_parameter):
    flags = DEEP | options | layout(dp=4, zero=stage, global_batch_size=8)
    config = prepare(argv_of(flags)).config
    (held,) = train(flags).values("state_bytes")
    # One layer's weights and gradients are whole while it works; at stage 2 the weights are counted already.
    working = (
        sum(weight.size for weight in architecture_of(config).blocks[0].weights)
        * (2 if options else 4)
        * max(0, stage - 1)
    )
    assert held - working == pytest.approx(bytes_per_parameter * architecture_of(config).parameters, rel=0.05)


def test_offload_on_a_cpu_is_said_to_save_nothing():
    assert "saves nothing without a GPU" in train(GPT | {"cpu_offload": True, "train_iters": 1, "eval_iters": 0}).output


def saved_bytes(job, trainer):
    (rows,) = batches(job, trainer, 1)
    return peak_saved_bytes(lambda: step(trainer, rows), [unit for chunk in trainer.stages for unit in chunk.units()])


@pytest.mark.slow
def test_recomputation_cuts_saved_activations():
    ways = ({}, SELECTIVE, FULL, FULL | {"recompute_method": "block", "recompute_num_layers": 6})
    none, selective, full, half = (on_ranks(DEEP | way, saved_bytes)[0] for way in ways)
    assert none / full >= 10
    assert selective / none == pytest.approx(0.75, abs=0.03)
    assert half / none == pytest.approx(0.53, abs=0.03)


@pytest.mark.slow
def test_no_rank_ever_holds_the_whole_model():
    class KeepAll(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.made = []

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.made += [result] if type(result) is torch.Tensor else []
            return result

    def build(job, first):
        with KeepAll() as mode:
            trainer = Trainer(job.config, first.world)
        with KeepAll() as drawing:
            trainer.initialize()
        device = trainer.world.device
        return storage_bytes(mode.made, device), max(storage_bytes([t], device) for t in drawing.made)

    flags = DEEP | {"vocab_size": 20_000} | layout(dp=4, zero=3)
    config = prepare(argv_of(flags)).config
    for built, largest in on_ranks(flags, build):
        # A quarter each of the weights and of the two moments.
        assert built == pytest.approx(3 * architecture_of(config).parameters, rel=0.02)
        assert largest <= config.padded_vocab * config.model.hidden_size


def test_running_out_of_memory_ends_with_advice():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 3 * 2**30,) * 2)

    flags = GPT | layout(dp=2) | {"hidden_size": 6144, "num_layers": 8}
    output = train(flags, status=1, before=cap).output
    assert output.count("ran out of memory") == 1
    assert "Traceback" not in output
    assert output.index("optimizer 2") < output.index("--zero-stage 1") < output.index("--zero-stage 3")
