"""The coordinate check's measurement: how large each activation of a model is, in one process."""

from functools import partial
from typing import Any

from torch import Tensor

from megatron_ext.architecture import Experts
from megatron_ext.data.loader import Rows, load
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.job import Job
from megatron_ext.parallel.world import join
from megatron_ext.runtime import device
from megatron_ext.runtime.meeting import connect
from megatron_ext.runtime.ranks import Ranks
from megatron_ext.training.trainer import Trainer


def sizes_after(job: Job, steps: int, rate: float) -> dict[str, tuple[float, float]]:
    """On a batch that it has not learned: the root mean square of each activation, and of its change by the steps."""
    config, ranks, samples = job.config, Ranks(), job.config.batch.global_batch_size
    sampler = Sampler(job.datasets["train"], Position.first(config))
    *batches, unseen = (rows for _, rows in load(sampler, [samples] * (steps + 1), config.data, 0, 1))
    with join(config, ranks, device.HOST, connect(config, ranks)) as world:
        trainer = Trainer(config, world)
        trainer.clear()
        trainer.initialize()
        trainer.weights.sync_parameters()
        before = _activations(trainer, unseen)
        for number, rows in enumerate(batches, 1):
            trainer.update(trainer.compute_gradients(rows, samples, number), number, rate, rate)
        return {name: (_size(x), _size(x - before[name])) for name, x in _activations(trainer, unseen).items()}


def _size(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def _activations(trainer: Trainer, rows: Rows | None) -> dict[str, Tensor]:
    """Of the last microbatch: each part's output, each layer's, each router's logits, and the model's."""
    (stage,), found = trainer.stages, {}

    def output(name: str, module: Any, inputs: Any, result: Tensor) -> None:
        found[name] = result.clone()

    def router(name: str, module: Any, inputs: Any) -> None:
        found[name] = inputs[0] @ module.router.weight.T

    def logits(head: Any, inputs: Any) -> None:
        _, hidden, tied, _ = inputs
        found["logits"] = hidden @ (head.weight if tied is None else tied)[: trainer.config.vocab].T

    assert stage.head
    hooks = [stage.head.register_forward_pre_hook(logits)]
    for number, layer in stage.layers.items():
        hooks.append(layer.register_forward_hook(partial(output, f"layer {number}")))
        for branch in stage.architecture.layers[number].branches:
            name, module = f"layer {number} {type(branch.part).__name__}", layer.get_submodule(branch.name)
            hooks.append(module.register_forward_hook(partial(output, name)))
            if isinstance(branch.part, Experts):
                hooks.append(module.register_forward_pre_hook(partial(router, f"layer {number} router")))
    trainer.score(rows)
    for hook in hooks:
        hook.remove()
    return found
