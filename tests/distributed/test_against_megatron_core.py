"""Where a part of ours takes the place of one of megatron-core's, the two give the same."""

import pytest
import torch
from megatron.core import optimizer, parallel_state, utils
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from benchmarks.stock import make_global_groups
from megatron_ext.mcore import cpu_shim
from megatron_ext.mcore.layers import provide_gather_buffer
from tests.harness import GPT, batches, layout, on_ranks


@pytest.mark.parametrize(("sp", "overlap"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", ["linear_fc1", "linear_fc2"])
def test_linear_equals_its_column_and_row_parallel_layers(name, sp, overlap):
    def compare(job, trainer):
        core, ours = trainer.stages[0].config, getattr(trainer.stages[0].blocks["0"].mlp, name)
        options = {"config": core, "init_method": core.init_method, "bias": True, "skip_bias_add": False}
        options["tp_group"] = trainer.world.groups.tp
        provide_gather_buffer()
        if name == "linear_fc1":
            theirs = ColumnParallelLinear(48, 192, **options)
        else:
            theirs = RowParallelLinear(192, 48, input_is_parallel=True, **options)
        ours.bias.data.normal_(generator=torch.Generator().manual_seed(0))
        theirs.weight.data, theirs.bias.data = ours.weight.detach().clone(), ours.bias.detach().clone()
        x = torch.randn(8, 1, ours.weight.shape[1], requires_grad=True)
        trainer.weights.zero_gradients()
        output, expected = ours(x), theirs(x)[0]
        of_input, of_bias = torch.autograd.grad(output.square().sum(), (x, ours.bias))
        wanted = torch.autograd.grad(expected.square().sum(), (x, theirs.weight, theirs.bias))
        torch.testing.assert_close((output, of_input, ours.weight.main_grad, of_bias), (expected, *wanted))
        return True

    assert all(on_ranks(GPT | layout(tp=2, sp=sp, tp_comm_overlap=overlap), compare))


def test_the_update_equals_its_distributed_optimizers_step():
    def compare(job, trainer):
        make_global_groups(job.config)
        cpu_shim.redirect(optimizer.clip_grads, utils)
        (chunk,), settings = trainer.stages, job.config.optimizer
        weights = torch.nn.ParameterList(weight.detach().clone() for weight in chunk.parameters())
        ddp = DistributedDataParallel(
            chunk.config, DistributedDataParallelConfig(use_distributed_optimizer=True), weights
        )
        config = optimizer.OptimizerConfig(
            lr=2e-3, weight_decay=settings.weight_decay, clip_grad=0.3, use_distributed_optimizer=True
        )
        theirs = optimizer.get_megatron_optimizer(config, [ddp], use_gloo_process_groups=False)
        for group in theirs.param_groups:
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
        for number, rows in enumerate(batches(job, trainer, 3), 1):
            measures = trainer.compute_gradients(rows, 12, number)
            for twin, weight in zip(weights, chunk.parameters(), strict=True):
                twin.main_grad.copy_(weight.main_grad * measures.unscale)
            assert theirs.step()[1] == pytest.approx(measures.grad_norm, rel=1e-5)
            trainer.update(measures, number, 2e-3, 2e-3)
        torch.testing.assert_close(list(weights), list(chunk.parameters()))
        return True

    assert all(on_ranks(GPT | layout(dp=2), compare))


@pytest.mark.parametrize("parallel", [layout(tp=2, cp=2, pp=2, ep=2), layout(tp=2, dp=3, ep=3)], ids=["cp-pp", "dp"])
def test_the_groups_are_megatron_cores(parallel):
    def compare(job, trainer):
        make_global_groups(job.config)
        world, groups, ranks_of = trainer.world, trainer.world.groups, torch.distributed.get_process_group_ranks
        theirs = {
            "tp": parallel_state.get_tensor_model_parallel_group(),
            "cp": parallel_state.get_context_parallel_group(),
            "tp_cp": parallel_state.get_tensor_and_context_parallel_group(),
            "ep": parallel_state.get_expert_model_parallel_group(),
            "pp": parallel_state.get_pipeline_model_parallel_group(),
            "dp": parallel_state.get_data_parallel_group(with_context_parallel=True),
            "expert_dp": parallel_state.get_expert_data_parallel_group(),
        }
        assert {name: ranks_of(getattr(groups, name)) for name in theirs} == {n: ranks_of(g) for n, g in theirs.items()}
        assert (world.place.tp, world.place.pp) == (groups.tp.rank(), groups.pp.rank())
        assert list(world.grid.sharing_weights(world.rank)) == ranks_of(groups.dp)
        return world.place.dp == parallel_state.get_data_parallel_rank()

    assert all(on_ranks(GPT | parallel | {"num_experts": 6, "micro_batch_size": 2, "sequence_parallel": True}, compare))
