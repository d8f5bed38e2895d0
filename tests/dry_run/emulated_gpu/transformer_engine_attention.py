"""Values for Transformer Engine's calls of cuDNN's attention. transformer_engine_calls.py says how they are used."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tests.dry_run.emulated_gpu import device
from tests.dry_run.emulated_gpu.attention import Attention
from tests.dry_run.emulated_gpu.transformer_engine_tensors import Kernel

_MASKS = {"BSHD": ("NVTE_CAUSAL_MASK", "NVTE_CAUSAL_BOTTOM_RIGHT_MASK"), "THD": ("NVTE_PADDING_CAUSAL_MASK",)}


def _has_strides_of(layout, tensor):
    """A layout such as BS3HD names the axes of a dense tensor. A digit is an axis along which several are packed."""
    axes, dense = list(zip(tensor.shape, tensor.stride(), strict=True)), 1
    for letter in reversed(layout):
        size, stride = (int(letter), dense) if letter.isdigit() else axes.pop()
        if size > 1 and stride != dense:
            return False
        dense *= size
    return True


@dataclass
class _Call:
    """What the forward and the backward call are both given."""

    kernel: Kernel
    layout: Any
    longest: int
    scale: float
    dropout: float
    # The kinds of bias, mask and softmax, the window, and whether the diagonal ends in the bottom right corner.
    settings: tuple
    # Where the documents of the queries and of the keys start, and the same with padding between them.
    starts: tuple
    inputs: tuple[Tensor, Tensor, Tensor]

    def __post_init__(self):
        bias, mask, softmax, (self.window, ahead), self.is_bottom_right = self.settings
        layouts = self.layout.name.split("_")[1:]
        form = "".join(filter(str.isalpha, layouts[0]))
        kinds = bias.name, softmax.name, ahead
        is_known = mask.name in _MASKS.get(form, ()) and kinds == ("NVTE_NO_BIAS", "NVTE_VANILLA_SOFTMAX", 0)
        self.kernel.require(is_known, f"for {self.layout.name} with {mask.name} and {kinds}")
        self.kernel.require(not hasattr(self.inputs[0], "_quantizer"), "in FP8")
        # cuDNN takes the strides from the layout, which Transformer Engine guesses from only some of them.
        for layout, tensor in zip(layouts + layouts[-1:] * 2, self.inputs, strict=False):
            if not _has_strides_of(layout, tensor):
                device.fail(f"{self.kernel.name} would misread a tensor with the strides {tensor.stride()} as {layout}")
        self.is_packed = form == "THD"

    def heads_first(self, x):
        """Packed documents count as one sample."""
        return (x[None] if self.is_packed else x).transpose(1, 2)

    def read(self, tensor):
        return self.heads_first(self.kernel.read(tensor))

    def write(self, tensor, values):
        self.kernel.write(tensor, values.transpose(1, 2))

    def parts(self, seed):
        """Each document's attention, and the index of its tokens. Without documents, one for all samples."""
        inputs = [self.read(x) for x in self.inputs]
        for number, tokens in enumerate(self._documents() if self.is_packed else [slice(None)]):
            query, key, value = (x[:, :, tokens] for x in inputs)
            diagonal, bias = key.shape[2] - query.shape[2] if self.is_bottom_right else 0, None
            if self.window >= 0:
                bias = torch.full((query.shape[2], key.shape[2]), -torch.inf).tril(diagonal - self.window - 1)
            yield Attention(query, key, value, self.scale, diagonal, bias, self.dropout, seed + number), tokens

    def _documents(self):
        starts, *others = (self.kernel.read_dense(one).tolist() for one in self.starts if one is not None)
        self.kernel.require(all(other == starts for other in others), "unless all its cu_seqlens are equal")
        lengths = [end - start for start, end in pairwise(starts)]
        if starts[0] or starts[-1] > len(self.inputs[0]) or not all(0 <= one <= self.longest for one in lengths):
            sizes = f"{len(self.inputs[0])} tokens and a max_seqlen of {self.longest}"
            device.fail(f"{self.kernel.name} has the cu_seqlens {starts} for {sizes}")
        return [slice(start, end) for start, end in pairwise(starts) if start < end]


def _saved_sums(kernel, tensor, like, writes):
    """Only the backward call reads these, so they need not be in cuDNN's order, which differs between cards."""
    shape = like.shape[:3]
    return device.on_host(tensor, writes, kernel.name).flatten()[: shape.numel()].view(shape)


def fused_attn_fwd(kernel, results, longest, longest_keys, trains, scale, dropout, fills_zeros, layout, *rest):
    settings, starts, inputs, generator = rest[2:7], rest[7:9] + rest[13:15], rest[9:12], rest[21]
    kernel.require(len(results) == 3, "for the largest logit")
    call = _Call(kernel, layout, min(longest, longest_keys), scale, dropout * trains, settings, starts, inputs)
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    seed = torch.tensor(hash((generator.initial_seed(), generator.get_offset())) % 2**31)
    # The binding gives zeros to the tokens after the last document.
    output = call.heads_first(torch.zeros(results[0].shape))
    log_sums = _saved_sums(kernel, results[1], output, writes=True)
    for attention, tokens in call.parts(seed):
        output[:, :, tokens], log_sums[:, :, tokens] = attention.forward()
    call.write(results[0], output)
    kernel.write(results[2], seed.repeat(2))


def fused_attn_bwd(kernel, results, longest, longest_keys, scale, dropout, fills_zeros, layout, *rest):
    settings, starts, inputs, (log_sums, seeds) = rest[5:10], rest[11:13] + rest[20:22], rest[13:16], rest[19]
    call = _Call(kernel, layout, min(longest, longest_keys), scale, dropout, settings, starts, inputs)
    output, grad = (call.heads_first(kernel.read_dense(x).view(*inputs[0].shape[:-1], -1)) for x in rest[16:18])
    log_sums = _saved_sums(kernel, log_sums, output, writes=False)
    gradients = [call.heads_first(torch.zeros(x.shape)) for x in inputs]
    for attention, tokens in call.parts(kernel.read(seeds)[0]):
        parts = attention.backward(grad[:, :, tokens], output[:, :, tokens], log_sums[:, :, tokens])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[:, :, tokens] = part
    for result, gradient in zip(results[:3], gradients, strict=True):
        call.write(result, gradient)
