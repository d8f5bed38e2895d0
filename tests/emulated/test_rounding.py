"""What a whole run cannot show closely: FP8, long sums and routes in 16 bits, and dropout."""

import pytest
import torch

from benchmarks import commands, fp8_matmuls
from benchmarks.fp8_matmuls import Products
from megatron_ext.backends.interface import ExpertRows
from megatron_ext.backends.local.linear import LinearForm, linear
from megatron_ext.checkpoint import gradients
from megatron_ext.config.resolve import resolve
from megatron_ext.nn import alone
from megatron_ext.nn.feed_forward.experts import GroupedLinear
from megatron_ext.nn.feed_forward.router import Routing
from megatron_ext.parallel.groups import name_of
from megatron_ext.runtime.launcher import launch
from tests.dry_run.models import BF16, COMPILED, TE
from tests.emulated.models import EXPERTS, GPT
from tests.emulated.runs import on_cpu, on_gpu
from tests.harness import DROPOUT, layout
from tests.processes import Process


@pytest.mark.parametrize("overlaps", [False, True], ids=["", "overlap"])
@pytest.mark.parametrize("splits_inputs", [False, True], ids=["column", "row"])
def test_under_tp_each_fp8_matmul_is_held_to_its_own_rounding(tmp_path, splits_inputs, overlaps):
    def work(ranks):
        torch.cuda.set_device(ranks.rank)
        torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=ranks.rank, world_size=2)
        group = name_of(torch.distributed.group.WORLD, "tp")
        # The axis along which a rank has its half of the input, of the weight, and of the output.
        of_x, of_weight, of_output = (1, 1, 0) if splits_inputs else (0, 0, 1)

        def own(tensors, axes):
            return [x.chunk(2, axis)[ranks.rank].contiguous() for x, axis in zip(tensors, axes, strict=True)]

        x, weight, grad = own(fp8_matmuls.operands("cuda"), (of_x, of_weight, of_output))
        form = LinearForm(2, splits_inputs, sequence_parallel=True, group=group, overlaps=overlaps, fp8="hybrid")
        output = linear(x.requires_grad_(), weight.requires_grad_(), None, form)
        products = Products(output, *torch.autograd.grad(output, (x, weight), grad))
        errors = fp8_matmuls.errors(products, own(fp8_matmuls.expected(), (of_output, of_x, of_weight)))
        print(errors)
        return int(max(errors.values()) > fp8_matmuls.TOLERANCE)

    print(Process(lambda: launch(2, work, fork=True)).wait().output)


def test_an_experts_bias_gets_its_gradient_summed_in_fp32():
    """Summed in bf16, it would stop growing at 256 rows."""

    def sum_rows():
        backend = alone.backend(resolve(GPT, vocab=251), 1, torch.device("cuda"))
        layer, rows = GroupedLinear(2, 8, 8, True, backend).cuda().bfloat16(), torch.zeros(4096, 8).cuda().bfloat16()
        layer(rows, ExpertRows(torch.tensor([1024, 3072]).cuda())).sum().backward()
        assert layer.bias.grad.tolist() == [1024] * 8 + [3072] * 8

    Process(sum_rows).wait()


def test_experts_in_bf16_differ_from_fp32_only_by_the_tokens_that_take_another_route(tmp_path):
    """The routers compute as always, but the run in bf16 is given the choices that the one in fp32 made."""
    choose, file = Routing._choose, tmp_path / "choices"

    def record():
        choices = []

        def recording(routing, scores):
            experts, ties = choose(routing, scores)
            choices.append(experts.cpu())
            torch.save(choices, file)
            return experts, ties

        Routing._choose = recording

    def replay():
        choices = iter(torch.load(file))
        Routing._choose = lambda routing, scores: (next(choices).cuda(), choose(routing, scores)[1])

    flags = EXPERTS | {"train_iters": 1, "eval_iters": 0}
    on_gpu(flags, record)
    free, replayed = (
        gradients.worst_error(on_gpu(flags | BF16, before).gradients, on_cpu(flags).gradients)[1]
        for before in (None, replay)
    )
    print(f"free {free:.1e}, replayed {replayed:.1e}")
    assert replayed < 5e-2 < free


@pytest.mark.parametrize(
    "flags",
    [BF16 | layout(tp=2), layout(tp=2, sp=True), BF16 | TE, BF16 | COMPILED | {"eval_iters": 0}],
    ids=["bf16-tp2", "fp32-tp2sp", "te", "compiled"],
)
def test_recomputation_draws_the_same_dropout(flags):
    """A CPU draws other numbers, so here the GPU is compared with itself."""
    plain, recomputed = (on_gpu(GPT | DROPOUT | flags | more) for more in ({}, {"recompute_granularity": "full"}))
    assert commands.values(recomputed.records, "loss") == commands.values(plain.records, "loss")
    assert gradients.worst_error(recomputed.gradients, plain.gradients)[1] == 0
    assert gradients.worst_error(plain.gradients, on_cpu(GPT).gradients)[1] > 0.2
