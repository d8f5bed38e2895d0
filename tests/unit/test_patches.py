"""What `runtime/patches.py` and `runtime/cpu_shim.py` do. A test named "still" fails once its patch can go."""

import re
from contextlib import nullcontext

import torch
import torch.distributed as dist
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import schedules

from megatron_ext.mcore import patches
from tests.harness import GPT, layout, on_ranks, train


def test_megatron_core_still_makes_many_more_groups_than_it_needs():
    def count(job, trainer):
        return len(dist.distributed_c10d._world.pg_map)

    patched = on_ranks(GPT | layout(dp=2), count)
    unpatched = on_ranks(GPT | layout(dp=2), count, lambda: setattr(patches, "only_needed_groups", nullcontext))
    assert max(patched) <= 4 < 15 < min(unpatched)


def test_the_distributed_optimizer_still_hides_its_ranges():
    assert [name for name in dir(DistributedOptimizer) if "range" in name and not name.startswith("_")] == []


def test_megatron_cores_schedules_still_ask_for_cuda():
    output = train(GPT, status=1, before=lambda: setattr(schedules, "torch", torch)).output
    assert re.search(r'schedules.py", line .*\n.*device="cuda"', output)


def test_the_distributed_optimizer_still_takes_only_cuda_tensors():
    undo = lambda: setattr(torch.Tensor, "type", torch._C.TensorBase.type)  # noqa: E731
    assert "Wrapped parameters must be one of torch.cuda" in train(GPT | layout(zero=1), status=1, before=undo).output


def test_the_shim_leaves_torchs_device_context_working():
    with torch.device("meta"):
        assert torch.tensor([]).is_meta
        assert torch.zeros(1).is_meta


def test_each_gloo_group_has_one_worker_and_keeps_its_timeout():
    """With two workers, megatron-core's overlapped collectives corrupt the heap, but too seldom for a test to see."""

    def settings(job, trainer):
        shared = [group for group in dist.distributed_c10d._world.pg_map if group.size() > 1]
        backends = [group._get_backend(torch.device("cpu")) for group in shared]
        return {(backend.options._threads, backend.options._timeout.seconds) for backend in backends}

    assert on_ranks(GPT | layout(dp=2, distributed_timeout_minutes=7), settings) == [{(1, 8 * 60)}] * 2


def test_a_gloo_group_made_with_its_own_options_keeps_them():
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 3
    assert gloo(dist.HashStore(), 0, 1, options).options._threads == 3
    assert gloo(dist.HashStore(), 0, 1, options=options).options._threads == 3
