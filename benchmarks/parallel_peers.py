"""PyTorch's own data, tensor and pipeline parallelism, on the plain GPT."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

from benchmarks.contenders import pytorch_step, samples
from benchmarks.plain import PlainGPT, adamw, loss_of
from benchmarks.turns import Step
from megatron_ext.config.layout import stage_layers
from megatron_ext.job import Job


def _model(job: Job, world: Any, layers: range | None = None) -> PlainGPT:
    model = PlainGPT(job.config, layers).to(world.device)
    for block in model.blocks if job.config.kernels.compile else ():
        block.compile()
    return model


def ddp(job: Job, world: Any) -> Iterator[Step]:
    model = nn.parallel.DistributedDataParallel(_model(job, world), gradient_as_bucket_view=True)
    yield pytorch_step(job.config, world.device, model, lambda x, labels: loss_of(model(x), labels), model.no_sync)


def fsdp(job: Job, world: Any) -> Iterator[Step]:
    model: Any = _model(job, world)
    policy = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32) if job.config.precision.bf16 else MixedPrecisionPolicy()
    )
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=DeviceMesh.from_group(world.groups.dp, world.device.type), mp_policy=policy)
    yield pytorch_step(job.config, world.device, model, lambda x, labels: loss_of(model(x), labels))


def _update(parameters: list[Any], job: Job, optimizers: list[torch.optim.Optimizer]) -> float:
    """With the norm taken over all ranks, as clipping needs."""
    grads = [p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad for p in parameters]
    square = torch.nn.utils.get_total_norm(grads, foreach=True).square()
    dist.all_reduce(square)
    torch._foreach_mul_(grads, (job.config.optimizer.clip_grad / (square.sqrt() + 1e-6)).clamp(max=1))
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return square.item()


@contextmanager
def _precision(job: Job, world: Any) -> Iterator[None]:
    with torch.autocast(world.device.type, torch.bfloat16, enabled=job.config.precision.bf16):
        yield


def tensor_parallel(job: Job, world: Any) -> Iterator[Step]:
    model, data = _model(job, world), samples(job.config, world.device)
    plan = {"blocks.*.qkv": ColwiseParallel(), "blocks.*.up": ColwiseParallel()}
    plan |= {"head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}
    rows = {
        "blocks.*.mix": RowwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "words": RowwiseParallel(input_layouts=Replicate()),
    }
    parallelize_module(model, DeviceMesh.from_group(world.groups.tp, world.device.type), {**plan, **rows})
    parameters = list(model.parameters())
    optimizers: list[Any] = [
        adamw([p for p in parameters if isinstance(p, DTensor) == split], job.config) for split in (True, False)
    ]

    def step() -> float:
        for batch in data:
            with loss_parallel():
                with _precision(job, world):
                    loss = loss_of(model(batch[:, :-1].contiguous()), batch[:, 1:])
                (loss / len(data)).backward()
        return _update(parameters, job, optimizers)

    yield step


def pipeline(job: Job, world: Any) -> Iterator[Step]:
    config = job.config
    chunks = (stage_layers(config.model.num_layers, config.parallel) or [])[world.rank]
    models, data = [_model(job, world, layers) for layers in chunks], samples(config, world.device).flatten(0, 1)
    count = len(models) * world.size
    stages: list[Any] = [
        PipelineStage(m, i * world.size + world.rank, count, world.device) for i, m in enumerate(models)
    ]
    schedule = ScheduleInterleaved1F1B(stages, config.microbatches, loss_of)
    parameters = [parameter for model in models for parameter in model.parameters()]
    optimizer = adamw(parameters, config)

    def step() -> float:
        with _precision(job, world):
            inputs = [data[:, :-1].contiguous()] * (world.rank == 0)
            schedule.step(
                *inputs, target=data[:, 1:].contiguous() if world.rank == world.size - 1 else None, return_outputs=False
            )
        return _update(parameters, job, [optimizer])

    yield step
