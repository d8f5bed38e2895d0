"""This rank's share of the model: its stages, with the compiler and recomputation applied to them from outside."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_ext.architecture import architecture_of
from megatron_ext.architecture.terms import loss_terms, prediction_terms, recorded_by_parts
from megatron_ext.backends.choice import backend_of
from megatron_ext.config.layout import stage_layers
from megatron_ext.config.layout_flags import Memory
from megatron_ext.config.schema import Config
from megatron_ext.mcore.config import core_config
from megatron_ext.nn.context import ForwardContext
from megatron_ext.nn.feed_forward.balance import Balance
from megatron_ext.nn.feed_forward.experts import ExpertsModule
from megatron_ext.nn.head import sum_name
from megatron_ext.nn.max_logits import MaxLogits
from megatron_ext.nn.means import Means
from megatron_ext.nn.stage import RunBlocks, Stage, Sums
from megatron_ext.nn.state import PartState
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.step_metrics import StepMetrics, Totals


class LocalModel:
    def __init__(self, config: Config, groups: Groups, device: torch.device, metrics: StepMetrics) -> None:
        self.backend = backend_of(config, groups, device)
        self.core = core_config(config, self.backend.on_gpu)
        pp, chunks = groups.pp, (stage_layers(config.model.num_layers, config.parallel) or [])[groups.pp.rank()]
        self.stages: list[Stage] = []
        for index, numbers in enumerate(chunks):
            is_first, is_last = pp.rank() == index == 0, pp.rank() == pp.size() - 1 and index == len(chunks) - 1
            self.stages.append(stage := Stage(numbers, is_first, is_last, self.backend, self.core, metrics))
            for block in stage.layers.values():
                self.backend.prepare(block)
            if config.memory.recompute_granularity == "full":
                stage.run_blocks = partial(_recomputing, config.memory, stage.run_blocks)
        self._terms = [term.name for term in loss_terms(config)]
        for name in self._terms:
            metrics.declare(sum_name(name))
        self.states: list[PartState] = [Means(prediction_terms(config) + recorded_by_parts(config), metrics)]
        if config.optimizer.qk_clip:
            self.states.append(MaxLogits(config, metrics))
        if architecture_of(config).expert_layers:
            routers = {
                number: module.routing
                for stage in self.stages
                for number, block in stage.layers.items()
                for module in block.modules()
                if isinstance(module, ExpertsModule)
            }
            self.states.append(Balance(routers, self.backend, metrics))

    @property
    def terms(self) -> list[str]:
        """The fields that this model adds to each record."""
        return self._terms + [name for state in self.states for name in state.names]

    def start_step(self, loss_scale: float) -> None:
        self.backend.start_step()
        for state in self.states:
            state.start(loss_scale)

    def measures(self, totals: Totals, tokens: float) -> dict[str, float]:
        found = {name: totals[sum_name(name)] / tokens for name in self._terms}
        return found | {name: value for state in self.states for name, value in state.measures(totals).items()}

    def train(self, mode: bool) -> None:
        for stage in self.stages:
            stage.train(mode)


def _groups(memory: Memory, numbers: Sequence[int]) -> Iterator[tuple[Sequence[int], bool]]:
    """The layers in groups, and whether each group keeps only its input."""
    size = memory.recompute_num_layers
    if memory.recompute_method == "block":
        return (([number], index < size) for index, number in enumerate(numbers))
    return ((numbers[start : start + size], True) for start in range(0, len(numbers), size))


def _recomputing(
    memory: Memory, run: RunBlocks, numbers: Sequence[int], hidden: Tensor, context: ForwardContext
) -> tuple[Tensor, Sums]:
    if not context.training:
        return run(numbers, hidden, context)
    sums: Sums = {}
    for group, recomputes in _groups(memory, numbers):
        hidden, more = (partial(checkpoint, run, use_reentrant=False) if recomputes else run)(group, hidden, context)
        sums |= more
    return hidden, sums
