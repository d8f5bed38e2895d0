"""The `megatron` backend really runs megatron-core's layers. On layouts, it is in the cover."""

import os

import pytest
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from tests.distributed.comparison import assert_same, measure
from tests.harness import GPT, LLAMA, MEGATRON, argv_of, assert_same_run, command, layout, one_process, refusal, train

SEQUENCE_PARALLEL = GPT | layout(tp=2, sp=True, global_batch_size=6)


def test_its_linear_layers_are_megatron_cores_and_equal_ours_tensor_by_tensor(tmp_path):
    def count_calls():
        for kind in (ColumnParallelLinear, RowParallelLinear):

            def forward(layer, x, real=kind.forward, name=kind.__name__):
                with open(tmp_path / f"{name}-{os.getpid()}", "a") as file:
                    file.write(".")
                return real(layer, x)

            kind.forward = forward

    theirs = measure(SEQUENCE_PARALLEL | MEGATRON | {"eval_iters": 0}, count_calls)
    assert_same(theirs, measure(SEQUENCE_PARALLEL | {"eval_iters": 0}, count_calls))
    assert "megatron-core layers" in theirs.run.output
    # On each rank, two of each kind in 4 layers, 2 microbatches and 3 iterations. Ours call neither.
    assert [len(path.read_text()) for path in tmp_path.iterdir()] == [2 * 4 * 2 * 3] * 4


def scale_rows():
    real = RowParallelLinear.forward
    RowParallelLinear.forward = lambda layer, x: real(layer, 1.01 * x)


def test_a_row_parallel_layer_that_is_off_would_be_noticed():
    with pytest.raises(AssertionError, match="the gradient of"):
        assert_same(measure(SEQUENCE_PARALLEL | MEGATRON, scale_rows), measure(SEQUENCE_PARALLEL))


def test_verify_compares_it_with_ours():
    assert "the gradient of" in command("verify", *argv_of(SEQUENCE_PARALLEL | MEGATRON), status=1, before=scale_rows)
    command("verify", *argv_of(SEQUENCE_PARALLEL | MEGATRON))


def test_a_run_changes_its_backend_at_each_resume(tmp_path):
    flags = LLAMA | {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": tmp_path / "m", "exit_interval": 4}
    train(flags)
    assert "megatron-core layers" in train(flags | layout(tp=2) | MEGATRON).output
    last = train(flags | {"transformer_impl": "local"})
    assert "PyTorch layers" in last.output
    assert_same_run(last, one_process(LLAMA))


def test_what_it_lacks_is_refused_or_said():
    assert "--fp8-format needs --transformer-impl local or transformer_engine" in refusal(
        GPT | MEGATRON | {"bf16": True, "fp8_format": "hybrid"}
    )
    run = train(SEQUENCE_PARALLEL | MEGATRON | {"tp_comm_overlap": True, "train_iters": 1, "eval_iters": 0})
    assert "no effect with --transformer-impl megatron: --tp-comm-overlap" in run.output
