"""Triton's kernels, Inductor's among them, run by Triton's own interpreter on the device's values."""

import ast
import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves
from triton.runtime import autotuner, interpreter
from triton.runtime.interpreter import TensorHandle

from tests.dry_run.emulated_gpu import device, triton_arithmetic
from tests.dry_run.null_device.tuning import tune_no_kernel


class Builder(triton_arithmetic.Builder):
    """Each load and store is held to the kernel's arguments, checked for races, and sent on to the values."""

    launch: "Launch"

    def create_masked_load(self, pointers, mask, *rest):
        return super().create_masked_load(self.launch.reach(pointers, mask.data, writes=False), mask, *rest)

    def create_masked_store(self, pointers, value, mask, *rest):
        return super().create_masked_store(self.launch.reach(pointers, mask.data, writes=True), value, mask, *rest)

    def create_atomic_cas(self, pointers, *rest):
        return super().create_atomic_cas(self.launch.reach(pointers, True, writes=True), *rest)

    def create_atomic_rmw(self, operation, pointers, value, mask, *rest):
        pointers = self.launch.reach(pointers, mask.data, writes=True)
        if value.dtype.scalar != tl.bfloat16:
            return super().create_atomic_rmw(operation, pointers, value, mask, *rest)
        device.fail(f"the atomic add in bf16 of {self.launch.name} has no values, so sum in fp32")


class Launch(interpreter.GridExecutor):
    def __call__(self, *arguments, **options):
        tensors = [one for one in tree_leaves((arguments, options)) if isinstance(one, torch.Tensor)]
        if any(map(is_fake, tensors)):  # the compiler asks an operator for its shapes
            return
        self.name, self.stream = self.fn.__name__, torch.cuda.current_stream()
        device.trace_launch(self.name)
        # PyTorch has written some of its operators in Triton, and those get their values as its others do.
        if device.is_muted():
            return
        if not all(tensor.is_cuda or tensor.is_pinned() for tensor in tensors):
            device.fail(f"the kernel {self.name} is given a tensor on the host")
        storages = [tensor.untyped_storage() for tensor in tensors]
        self.bounds = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        interpreter.interpreter_builder.launch = self
        # Elements that a mask drops may overflow, or be divided by zero.
        with np.errstate(all="ignore"):
            super().__call__(*arguments, **options)

    def reach(self, pointers, mask, writes):
        """The addresses of the values."""
        used = pointers.data if np.all(mask) else pointers.data[np.broadcast_to(mask, pointers.data.shape)]
        if not used.size:
            return pointers
        start = int(used.min())
        end = int(used.max()) + -(-pointers.get_element_ty().primitive_bitwidth // 8)
        if not any(first <= start and end <= last for first, last in self.bounds):
            device.fail(f"the kernel {self.name} {'writes' if writes else 'reads'} out of bounds")
        device.access(start, end, writes, self.stream, self.name)
        return TensorHandle(pointers.data + np.uint64(device.values_at(start) - start), pointers.dtype)

    # The interpreter would copy each argument to the host and back.

    def _init_args_hst(self, arguments, options):
        return arguments, options

    def _restore_args_dev(self, *_):
        pass


class Rewriter(interpreter.ASTTransformer):
    def visit_For(self, loop):
        """In compiled code a loop's variable is a tensor, unless the loop is unrolled."""
        self.generic_visit(loop)
        if isinstance(loop.target, ast.Name) and "static_range" not in ast.unparse(loop.iter):
            name = loop.target.id
            loop.body[:0] = ast.parse(f"{name} = interpreter_semantic.to_tensor({name})").body
        return loop


def _patch_language_once():
    """The interpreter wraps all of the language again for each kernel and each call in it. Here nothing is compiled."""
    patch = functools.cache(
        functools.partial(interpreter._patch_lang, SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    )

    def patch_once(_):
        patch()
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def install(_):
    builder = interpreter.interpreter_builder
    builder.__class__ = Builder
    # Every matmul is in fp32 here, whichever way of splitting it a kernel asks for.
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    builder.options = replace(builder.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions)
    interpreter.GridExecutor = Launch
    # Dynamo can put a user's kernel into a graph only if it is compiled. Here the graph breaks around it.
    interpreter.InterpretedFunction.run = torch._disable_dynamo(interpreter.InterpretedFunction.run)
    interpreter.FunctionRewriter.ast_transformer = Rewriter()
    _patch_language_once()
    tune_no_kernel(autotuner)
    triton_arithmetic.install()
