"""What the patches in `mcore/` do. A test named "still" fails once its patch can go."""

import re
import runpy

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import schedules

from megatron_ext.backends import megatron
from megatron_ext.common.errors import RunError
from megatron_ext.mcore import buffers, cpu_shim, patches
from tests.harness import GPT, MEGATRON, ROOT, layout, on_ranks, train


def test_a_patch_whose_target_has_moved_fails_by_its_name(monkeypatch):
    monkeypatch.delattr(DistributedDataParallel, "_make_backward_post_hook")
    with pytest.raises(RunError, match=r"relies on DistributedDataParallel._make_backward_post_hook.*pip install"):
        runpy.run_path(buffers.__file__)
    monkeypatch.delattr(schedules, "torch")
    with pytest.raises(RunError, match=r"schedules\.torch"):
        cpu_shim.redirect(schedules)


@pytest.mark.parametrize("mark", ["allreduce", "shared_embedding"])
def test_a_mark_that_megatron_core_no_longer_reads_fails_by_its_name(mark):
    def hide_it():
        real = DistributedDataParallel.__init__

        def init(self, config, settings, module, **options):
            marks = {parameter: vars(parameter).pop(mark) for parameter in module.parameters()}
            real(self, config, settings, module, **options)
            for parameter, value in marks.items():
                setattr(parameter, mark, value)

        DistributedDataParallel.__init__ = init

    flags = GPT | layout(pp=2, zero=1, num_experts=2)
    assert f"relies on a parameter's mark `{mark}`" in train(flags, status=1, before=hide_it).output


def test_the_advice_names_the_releases_that_installing_takes():
    assert f'"megatron-core{patches.SUPPORTED}"' in (ROOT / "pyproject.toml").read_text()


def test_kinds_of_group_with_the_same_members_share_one():
    """Each costs every rank some time at the start. These are all ranks twice, this rank alone, and DP."""
    assert on_ranks(GPT | layout(dp=2), lambda job, trainer: len(dist.distributed_c10d._world.pg_map)) == [4, 4]


def test_no_global_groups_are_made():
    assert not any(on_ranks(GPT | layout(tp=2), lambda job, trainer: parallel_state.is_initialized()))


def test_column_parallel_layers_still_need_the_global_buffer():
    flags, without = GPT | MEGATRON | layout(tp=2, sp=True), lambda: setattr(megatron, "provide_gather_buffer", bool)
    assert "global memory buffer is not initialized" in train(flags, status=1, before=without).output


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
