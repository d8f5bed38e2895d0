"""megatron-core's DDP, with our own way of getting each microbatch's gradients into its buffers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor


class Buckets(DistributedDataParallel):
    """A gradient that its matmul has added arrives as None. Those of norms and biases are added all at once."""

    def __init__(self, *arguments: Any) -> None:
        self._waiting: dict[Any, Tensor] = {}
        super().__init__(*arguments)

    def _make_backward_post_hook(self, param: Tensor) -> Callable[..., None]:
        return partial(self._take_gradient, param)

    def _take_gradient(self, parameter: Any, *_: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        buckets = self.param_to_bucket_group[parameter]
        is_due = self.ddp_config.overlap_grad_reduce and buckets.is_last_microbatch
        if parameter in self._waiting:
            self._add_waiting()
        # Transformer Engine marks a gradient that it has added, and returns a dummy.
        if gradient is not None and not parameter.grad_added_to_main_grad:
            if gradient.dim() == 1 and not is_due:
                self._waiting[parameter] = gradient
            else:
                parameter.main_grad.add_(gradient)
        if is_due:
            buckets.register_grad_ready(parameter, self.force_all_reduce)

    def _add_waiting(self) -> None:
        if self._waiting:
            buffers = [parameter.main_grad for parameter in self._waiting]
            joined = torch.cat(list(self._waiting.values())).to(buffers[0].dtype)
            torch._foreach_add_(buffers, joined.split([len(buffer) for buffer in buffers]))
            self._waiting.clear()

    def finish_grad_sync(self, *arguments: Any, **options: Any) -> None:
        self._add_waiting()
        super().finish_grad_sync(*arguments, **options)
