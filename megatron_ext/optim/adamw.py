"""AdamW over flat shards, in PyTorch's fused kernel."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from megatron_ext.architecture.update import Rule, rule_of
from megatron_ext.config.schema import Config
from megatron_ext.parallel.zero.interface import Observer, Shard
from megatron_ext.runtime.device import DTYPES

# Elements widened to fp32 at once, where moments or gradients are stored in bf16.
_WIDENED = 2**24
_SMALLEST_FACTOR = torch.finfo(torch.float32).tiny


@dataclass
class _Group:
    """Shards with one rule."""

    indices: list[int] = field(default_factory=list)
    masters: list[Tensor] = field(default_factory=list)
    first: list[Tensor] = field(default_factory=list)
    second: list[Tensor] = field(default_factory=list)


class AdamW:
    def __init__(self, shards: list[Shard], config: Config) -> None:
        self._config, self._shards = config.optimizer, shards
        # Under muP, the gradients' elements shrink as the width grows.
        self._epsilon = config.optimizer.adam_eps / config.model.width_mult
        self._moments: dict[str, list[Tensor]] = defaultdict(list)
        self._groups: dict[Rule, _Group] = defaultdict(_Group)
        for index, shard in enumerate(shards):
            rule = rule_of(shard.placement.stored.weight, config)
            for name, precision in rule.state:
                self._moments[name].append(torch.zeros_like(shard.master, dtype=DTYPES[precision]))
            group = self._groups[rule]
            group.indices.append(index)
            group.masters.append(shard.master)
            group.first.append(self._moments["exp_avg"][-1])
            group.second.append(self._moments["exp_avg_sq"][-1])

    def state(self) -> Iterator[tuple[str, Shard, Tensor]]:
        for name, tensors in self._moments.items():
            yield from ((name, shard, tensor) for shard, tensor in zip(self._shards, tensors, strict=True))

    def step(
        self,
        gradients: list[Tensor],
        factor: float,
        number: int,
        lr: float,
        vocabulary_lr: float,
        observe: Observer | None,
    ) -> None:
        """Update number `number`, from 1. The kernel multiplies each gradient by `factor` as it reads it."""
        for rule, group in self._groups.items():
            device = group.masters[0].device
            step = torch.full((), float(number), device=device)
            divisor = torch.full((), 1 / max(factor, _SMALLEST_FACTOR), device=device)
            rate = (vocabulary_lr if rule.is_vocabulary else lr) * rule.lr_factor
            kernel = partial(self._kernel, step, divisor, rate, rule.weight_decay)
            lists = [group.masters, [gradients[index] for index in group.indices], group.first, group.second]
            if not observe:
                kernel(lists)
                continue
            # A part at a time, so that the copy of the weights as they were stays small.
            for index, *tensors in zip(group.indices, *lists, strict=True):
                for parts in zip(*(tensor.split(_WIDENED) for tensor in tensors), strict=True):
                    before = parts[0].clone()
                    kernel([[part] for part in parts])
                    observe(self._shards[index], before.sub_(parts[0]))

    def _kernel(self, step: Tensor, divisor: Tensor, lr: float, weight_decay: float, lists: list[list[Tensor]]) -> None:
        """The public `adamw(fused=True)` calls this same kernel, but first adds one to a step counter for each tensor.

        That is a further launch in each call, and with its checks it takes seven times as long on the host.
        """
        for masters, grads, first, second in _in_fp32(lists):
            torch._fused_adamw_(
                masters,
                grads,
                first,
                second,
                [],
                [step] * len(masters),
                lr=lr,
                beta1=self._config.adam_beta1,
                beta2=self._config.adam_beta2,
                weight_decay=weight_decay,
                eps=self._epsilon,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
            )


def _in_fp32(lists: list[list[Tensor]]) -> Iterator[list[list[Tensor]]]:
    """Masters, gradients and moments in fp32. Narrower ones are widened a batch at a time, and stored back after."""
    if all(tensors[0].dtype == torch.float32 for tensors in lists):
        yield lists
        return
    parts = [[part for tensor in tensors for part in tensor.split(_WIDENED)] for tensors in lists]
    start = elements = 0
    for stop, master in enumerate(parts[0], 1):
        elements += len(master)
        if elements >= _WIDENED or stop == len(parts[0]):
            stored = [tensors[start:stop] for tensors in parts]
            sizes = [len(tensor) for tensor in stored[0]]
            wide = [t if t[0].dtype == torch.float32 else list(torch.cat(t).float().split(sizes)) for t in stored]
            yield wide
            for narrow, updated in zip(stored[2:], wide[2:], strict=True):
                if narrow is not updated:
                    torch._foreach_copy_(narrow, updated)
            start, elements = stop, 0
