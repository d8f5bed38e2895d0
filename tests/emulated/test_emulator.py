"""The emulated GPU's own rules, on a few tensors."""

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from megatron_ext.runtime.launcher import launch
from tests.processes import Process


def passes(function):
    Process(function).wait()


def failure_of(function):
    return Process(function).wait(status=1).output


def test_new_memory_is_nan_whatever_it_held():
    def allocate():
        address = torch.ones(100, device="cuda").data_ptr()
        again = torch.empty(100, device="cuda")
        assert again.data_ptr() == address and again.isnan().all()

    passes(allocate)


def test_an_operator_with_no_values_is_named_with_the_line_that_called_it():
    def use_it():
        torch.ops.aten._thnn_fused_gru_cell(*(torch.ones(2, width, device="cuda") for width in (12, 12, 4)))

    output = failure_of(use_it)
    assert "the operator aten::_thnn_fused_gru_cell has no values" in output and "in use_it" in output


def test_a_kernel_with_no_values_is_named():
    def use_it():
        import transformer_engine_torch

        transformer_engine_torch.gelu(torch.ones(32, 32, device="cuda"), None)

    output = failure_of(use_it)
    assert "the kernel _ZN18transformer_engine" in output and "has no values" in output


@pytest.mark.parametrize("wait", ["stream", "host", "other half", None])
def test_two_streams_race_unless_one_waits_or_they_keep_apart(wait):
    def share():
        x, side = torch.zeros(2, 64, device="cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        x[0].add_(1)
        if wait == "stream":
            side.wait_stream(torch.cuda.current_stream())
        if wait == "host":
            x[1, 0].item()
        with torch.cuda.stream(side):
            assert x[int(wait == "other half")].sum().item() == (0 if wait == "other half" else 64)

    if wait:
        passes(share)
    else:
        assert "there is a race: aten::sum reads what aten::add_ writes on another stream" in failure_of(share)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_block_that_another_stream_still_reads_must_not_be_used_again(recorded):
    def reuse():
        x, side = torch.ones(64, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if recorded:
            x.record_stream(side)
        del x
        torch.zeros(64, device="cuda")

    if recorded:
        passes(reuse)
    else:
        assert "writes what aten::sum reads" in failure_of(reuse)


def test_a_small_copy_to_the_host_is_nan_until_the_host_waits():
    def copy():
        target = torch.zeros(8).pin_memory().copy_(torch.ones(8, device="cuda"), non_blocking=True)
        assert target.isnan().all()
        torch.cuda.synchronize()
        assert target.tolist() == [1] * 8

    passes(copy)


def test_the_host_must_leave_the_source_of_a_copy_alone():
    def overwrite():
        source = torch.ones(8).pin_memory()
        source.to("cuda", non_blocking=True)
        source.zero_()
        torch.cuda.synchronize()

    assert "the host has written what a copy to the device reads" in failure_of(overwrite)


@triton.jit
def scaled_copy(source, target, count, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    values = tl.load(source + places, places < count)
    tl.store(target + places, values * values + values, places < count)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_triton_kernel_rounds_as_torch_does(dtype):
    def run():
        x = torch.randn(200, generator=torch.Generator().manual_seed(0)).to(dtype)
        scaled_copy[(1,)](x.cuda(), result := torch.empty_like(x, device="cuda"), len(x), 256)
        assert torch.equal(result.cpu(), x * x + x)

    passes(run)


@pytest.mark.parametrize("as_operator", [False, True], ids=["bare", "operator"])
def test_a_users_triton_kernel_runs_within_compiled_code(as_operator):
    def launch_it(x: torch.Tensor) -> torch.Tensor:
        kernel = torch.library.wrap_triton(scaled_copy) if as_operator else scaled_copy
        kernel[(1,)](x, result := torch.empty_like(x), len(x), 256)
        return result

    def run():
        function = torch.library.triton_op("test::launch_it", launch_it, mutates_args=()) if as_operator else launch_it
        assert torch.compile(lambda x: function(x + 1) * 2)(torch.ones(3, device="cuda")).tolist() == [12] * 3

    passes(run)


def test_a_triton_kernel_is_held_to_its_tensors():
    def overrun():
        scaled_copy[(1,)](torch.ones(256, device="cuda"), torch.ones(200, device="cuda"), 201, 256)

    assert "the kernel scaled_copy writes out of bounds" in failure_of(overrun)


def on_three_ranks(function, folder):
    def work(ranks):
        torch.cuda.set_device(ranks.rank)
        dist.init_process_group("nccl", f"file://{folder}/store", rank=ranks.rank, world_size=3)
        function(ranks.rank)
        return 0

    return lambda: launch(3, work, fork=True)


def test_nccl_moves_and_reduces_values(tmp_path):
    def exchange(rank):
        table = torch.arange(18.0).view(3, 3, 2)
        own = table[rank].cuda()
        for reduction, expected in (("SUM", table.sum(0)), ("MAX", table[2]), ("AVG", table[1])):
            dist.all_reduce(result := own.clone(), getattr(dist.ReduceOp, reduction))
            assert torch.equal(result.cpu(), expected)
        dist.reduce_scatter_tensor(result := own.new_empty(1, 2), own)
        assert torch.equal(result[0].cpu(), table.sum(0)[rank])
        dist.all_gather_into_tensor(result := own.new_empty(9, 2), own)
        assert torch.equal(result.cpu(), table.flatten(0, 1))
        dist.all_to_all_single(result := torch.empty_like(own), own)
        assert torch.equal(result.cpu(), table[:, rank])
        dist.broadcast(own, 1)
        assert torch.equal(own.cpu(), table[1])

    passes(on_three_ranks(exchange, tmp_path))


def test_ranks_that_disagree_on_a_collective_are_stopped(tmp_path):
    def disagree(rank):
        dist.all_reduce(x := torch.ones(5 if rank else 4, device="cuda"))
        x.tolist()

    assert "meets another rank's all-reduce of" in failure_of(on_three_ranks(disagree, tmp_path))
